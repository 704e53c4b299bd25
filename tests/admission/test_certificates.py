from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from moorage.admission.certificates import bundle, issue, renew, signer
from moorage.admission.registration import Endpoint
from moorage.cli import main


def test_through_years_of_rotation_a_replica_that_lags_a_week_is_trusted_and_trusts():
    now = datetime(2030, 1, 1, tzinfo=UTC)
    host = Endpoint("ns", "webhook").host
    assert host == "webhook.ns.svc"
    authorities = renew({}, now)
    served, signers = issue(signer(authorities, now), [host], now), set()
    for _ in range(160):
        now += timedelta(days=7)
        old_bundle, old_served = bundle(authorities), served
        authorities = renew({name: each.pem for name, each in authorities.items()}, now)
        served = issue(signer(authorities, now), [host], now)
        signers.add(signer(authorities, now).pem)
        for trusted, shown in ((old_bundle, served), (bundle(authorities), old_served)):
            policy = (
                PolicyBuilder().store(Store(x509.load_pem_x509_certificates(trusted))).time(now)
            )
            verifier = policy.build_server_verifier(x509.DNSName(host))
            assert verifier.verify(x509.load_pem_x509_certificate(shown), [])
    assert 6 <= len(signers) <= 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give one of --service or --url"),
        (["--url", "http://127.0.0.1"], "must be like https://"),
        (["--service", "a.b"], "without dots"),
        (["--tls-cert-file", "absent.pem"], "cannot serve TLS"),
    ],
)
def test_flags_that_cannot_give_a_certificate_are_refused(flags, message, capsys, monkeypatch):
    monkeypatch.setattr("moorage.cli.admission.start_logging", lambda *_: None)
    with pytest.raises(SystemExit, match="2"):
        main(["admission", "--kubeconfig", "absent", *flags])
    assert message in capsys.readouterr().err
