"""What `moorage run` was asked to do. Flags beat the configuration file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from moorage.framework.settings import Settings, election_problems
from moorage.objects.errors import InputError

DEFAULT_NAME = "moorage"


@dataclass(frozen=True)
class SecureServing:
    """kube-scheduler's flags for its HTTPS port."""

    secure_port: int = 10259
    bind_address: str = "127.0.0.1"
    tls_cert_file: Path | None = None
    tls_private_key_file: Path | None = None
    tls_min_version: str = "VersionTLS12"
    cert_dir: Path | None = None
    client_ca_file: Path | None = None
    authentication_kubeconfig: Path | None = None
    authorization_kubeconfig: Path | None = None
    authorization_always_allow_paths: str = "/healthz,/readyz,/livez"


@dataclass(frozen=True)
class Options:
    """Most fields are the flags of the same names."""

    kubeconfig: Path | None = None
    master: str = ""
    scheduler_name: Sequence[str] = ()
    namespace: str = ""
    config: Path | None = None
    queues: Path | None = None
    queue_source: str = ""
    config_maps: bool = True
    plugin: Sequence[Path] = ()
    seed: int = 0
    shadow: bool = False
    history: str = field(default="", repr=False)
    history_retention: str = "400d"
    listen: str = "127.0.0.1:9080"
    token_file: Path | None = None
    cors_origin: Sequence[str] = ()
    allow_host: Sequence[str] = ()
    secure: SecureServing | None = None
    election: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `leaderElection` that flags have set."""
    connection: Mapping[str, Any] = field(default_factory=dict)
    """Likewise for `clientConnection`."""

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "Options":
        """`flags` are in snake_case, and None where not given. Any HTTPS flag opens that port."""
        given = {name: value for name, value in flags.items() if value is not None}

        def fields_of(kind: Any) -> dict[str, Any]:
            return {each.name: given[each.name] for each in fields(kind) if each.name in given}

        def after(prefix: str) -> dict[str, Any]:
            return {k.removeprefix(prefix): v for k, v in given.items() if k.startswith(prefix)}

        secure = fields_of(SecureServing)
        election = after("leader_elect_")
        if "leader_elect" in given:
            election["leader_elect"] = given["leader_elect"]
        return cls(
            **fields_of(cls),
            secure=SecureServing(**secure) if secure and secure.get("secure_port") != 0 else None,
            election=election,
            connection=after("kube_api_"),
        )

    def names(self, settings: Settings) -> list[str]:
        names = self.scheduler_name or settings.scheduler_names or [DEFAULT_NAME]
        return list(dict.fromkeys(names))

    def override(self, settings: Settings) -> Settings:
        election = replace(settings.leader_election, **self.election)
        if election.leader_elect is None:
            election = replace(election, leader_elect=True)
        if problems := list(election_problems(election)):
            raise InputError(*problems)
        connection = replace(settings.client_connection, **self.connection)
        if self.kubeconfig is not None:
            connection = replace(connection, kubeconfig=str(self.kubeconfig))
        return replace(settings, leader_election=election, client_connection=connection)
