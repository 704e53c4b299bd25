"""Servers judged by their answers, on virtual time."""

import pytest

from moorage.routing.gauges import Reading
from tests.support.routing import Rig, text


def pool(*, resendable=True, config="default"):
    rig = Rig(config, count=4, models=[{"m": None}] * 4)
    rig.resendable = resendable
    return rig


def run(rig, prompts, fails, *, seconds=0.01, **fields):
    """Each request is answered at once, with the status that `fails` gives, if any."""
    lost, sent = 0, []
    for prompt in prompts:
        sent.append(request := rig.send(prompt, **fields))
        while not request.ticket.ended:
            if status := fails(request.to, prompt):
                lost += request.fail(status)
            else:
                request.finish()
        rig.wait(seconds)
    assert rig.idle
    return lost, "".join(each.tried for each in sent)


def distinct(count, start=""):
    return [f"{start}{number}.{text(100)}" for number in range(count)]


@pytest.mark.parametrize("status", [401, 404, 408, 429, 500, 503])
@pytest.mark.parametrize("config", ["default", "upstream", "least-load"])
def test_a_server_that_fails_fast_loses_its_traffic_and_no_request(status, config):
    rig = pool(config=config)
    lost, tried = run(rig, distinct(160), lambda name, _: name == "a" and status)
    assert (lost, tried.count("a"), rig.ejected) == (0, 3, "a")


@pytest.mark.parametrize("status", [404, 429, 503])
def test_behind_a_gateway_it_costs_two(status):
    lost, _ = run(pool(resendable=False), distinct(160), lambda name, _: name == "a" and status)
    assert lost == 2


def test_so_does_one_that_calls_every_request_bad():
    rig = pool()
    lost, _ = run(rig, distinct(160), lambda name, _: name == "a" and 400)
    assert (lost, rig.ejected) == (2, "a")


def test_behind_a_gateway_it_is_ejected_for_failing_several_tenants():
    rig = pool(resendable=False)
    for tenant in "xyz":
        headers = {"authorization": tenant}
        run(rig, distinct(20), lambda name, _: name == "a" and 503, headers=headers)
    assert rig.ejected == "a"


def test_two_bad_servers_are_both_found():
    rig = pool()
    lost, _ = run(rig, distinct(100), lambda name, _: name in "ab" and 429)
    assert (lost, rig.ejected) == (0, "ab")


@pytest.mark.parametrize("resendable", [True, False])
@pytest.mark.parametrize("status", [400, 404, 429, 500])
@pytest.mark.parametrize("good_between", [0, 1, 5])
def test_one_clients_bad_requests_eject_nobody(resendable, status, good_between):
    rig, good = pool(resendable=resendable), iter(distinct(999, "good"))
    for bad in ["bad"] * 10 + distinct(40, "bad"):
        prompts = [bad, *[next(good) for _ in range(good_between)]]
        run(rig, prompts, lambda _, prompt: prompt.startswith("bad") and status)
        assert not rig.ejected
    assert set(run(rig, distinct(60, "later"), lambda *_: 0)[1]) == set("abcd")


def test_a_server_that_fails_now_and_then_keeps_its_traffic():
    rig, turns = pool(), iter(range(10**6))
    lost, tried = run(
        rig, distinct(400), lambda name, _: name == "a" and next(turns) % 9 == 0 and 500
    )
    assert lost == 0 and tried.count("a") > 70 and not rig["a"].health.ejected_until


@pytest.mark.parametrize("resendable", [True, False])
def test_a_conversation_is_not_sent_back_to_the_server_that_failed_it(resendable):
    rig = pool(resendable=resendable)
    home = rig.send(text(4000)).finish().to
    run(rig, [text(4100)], lambda name, _: name == home and 500)
    assert home not in rig.send(text(4100)).survivors + rig.send(text(4200)).survivors
    assert home in rig.send(text(4000) + "another").survivors


def test_an_ejected_server_is_probed_with_one_request_and_then_more():
    rig = pool(config="least-load")
    run(rig, distinct(50), lambda name, _: name == "a" and 503)
    for seconds in (2, 4, 8):
        rig.wait(seconds - 0.6)
        assert rig.ejected == "a"
        rig.wait(0.6)
        assert (
            run(rig, distinct(50, seconds), lambda name, _: name == "a" and 503)[1].count("a") == 1
        )
    rig.wait(16)
    shares = []
    for wave in range(3):
        burst = [rig.send(prompt) for prompt in distinct(200, f"wave {wave}")]
        shares.append(sum(each.finish().to == "a" for each in burst))
    assert shares == [1, 2, 8]


def test_if_all_are_ejected_all_are_tried():
    rig = Rig(count=2)
    rig["a"].health.lose("refused", rig.now)
    assert rig.send().survivors == "b"
    rig["b"].health.lose("refused", rig.now)
    assert rig.send().survivors == "ab"


def test_the_only_server_that_the_filters_allow_is_tried_though_doubted():
    roles = [{"llm-d.ai/role": role} for role in ("decode", "prefill")]
    rig = Rig(["decode-filter"], labels=roles)
    assert rig.send().fail(500) and rig.send().to == "a"


def working(config="default", **reading):
    """Every server has answered, and then reported so."""
    rig = pool(config=config)
    for server in rig.pool.servers:
        rig.send(only=server.name).finish()
        server.observe(Reading(waiting=0, **reading), rig.now)
    return rig


def send_to_a(rig, prompt="hi", **fields):
    sent = rig.send(prompt, only="a", **fields)
    sent.ticket.subset = None
    return sent


@pytest.mark.parametrize(
    ("reading", "fields", "count"),
    [
        ({"running": 1, "tokens": 5}, {}, 1),
        ({"running": 1}, {"stream": True}, 1),
        ({"running": 0}, {}, 1),
        ({"running": 2}, {}, 2),
    ],
    ids=["its count of tokens stands still", "a stream", "it claims to be idle", "several"],
)
def test_a_hung_servers_requests_go_elsewhere_and_it_is_ejected(reading, fields, count):
    rig = working(**reading)
    stuck = [send_to_a(rig, prompt, **fields) for prompt in distinct(count)]
    rig.wait(1.5)
    assert {each.tried for each in stuck} == {"a"}
    rig.wait(1)
    assert all(each.to != "a" for each in stuck) and not rig.ejected
    stuck[0].finish()
    assert rig.ejected == "a"


def test_a_long_reply_is_left_alone_while_its_server_may_be_at_work():
    for progress in (lambda n: {"tokens": n}, lambda n: {"kv_usage": n / 1000}, lambda n: {}):
        rig = working(running=1)
        sent = send_to_a(rig)
        for number in range(120):
            rig["a"].observe(Reading(running=1, **progress(number)), rig.now)
            rig.wait(1)
        assert sent.tried == "a"


def test_a_request_that_is_slow_everywhere_moves_once_ejects_nobody_and_is_learnt_from():
    rig = working(running=0)
    for expected in (2, 1):
        sent = send_to_a(rig, f"slow {expected}")
        for _ in range(20):
            rig.wait(0.5)
        assert len(sent.finish().tried) == expected and not rig.ejected
        rig.wait(0.5)


def test_what_is_not_safe_to_repeat_stays_on_a_hung_server():
    rig = working(running=1, tokens=5)
    sent = send_to_a(rig, path="/v1/responses", background=True)
    rig.wait(60)
    assert sent.tried == "a"


def test_a_client_that_gives_up_on_a_hung_server_is_sent_to_another():
    rig = working(running=1, tokens=5)
    rig.resendable = False
    rig.send(text(400), only="a").finish()
    first = rig.send(text(500))
    rig.wait(1.5)
    rig.dispatcher.end(first.ticket, rig.now, error="Cancelled")
    assert first.to == "a" and rig.send(text(500)).finish().to != "a" and rig.ejected == "a"
