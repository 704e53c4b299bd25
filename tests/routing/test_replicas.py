"""Several routers on one pool, with no I/O between them."""

import msgspec
import pytest

from moorage.routing.sharing import Sharing
from tests.support.routing import Rig, text

SYSTEM = {"role": "system", "content": text(3000, "s")}


def turns(topic, count, question_tokens):
    messages = [SYSTEM]
    for turn in range(count):
        messages += [{"role": "assistant", "content": text(200, "a")}] if turn else []
        messages += [{"role": "user", "content": f"{topic} {turn} {text(question_tokens, 'q')}"}]
    return {"prompt": None, "messages": messages}


def test_an_unseen_prompt_has_one_home_whatever_the_order_of_the_pool():
    first, second = Rig(count=8), Rig(count=8)
    second.pool.servers.reverse()
    prompts = [f"{number}{text(500)}" for number in range(80)]
    homes = [first.send(each).finish().to for each in prompts]
    assert [second.send(each).finish().to for each in reversed(prompts)] == homes[::-1]
    assert len(set(homes)) == 8


@pytest.mark.parametrize("question_tokens", [5, 300])
def test_a_next_turn_finds_its_server_past_a_system_prompt_that_all_share(question_tokens):
    first, second = Rig(count=4), Rig(count=4)
    for number in range(20):
        for name, rig in (("first", first), ("second", second)):
            rig.send(**turns(f"{number} at the {name}", 1, 300)).finish()
    homes = [first.send(**turns(topic, 1, question_tokens)).finish().to for topic in range(40)]
    later = [second.send(**turns(topic, 2, question_tokens)).finish().to for topic in range(40)]
    assert later == homes and len(set(homes)) == 4


def test_a_prefix_that_only_some_share_stays_where_it_is():
    rig = Rig(count=4)
    places = {
        (group, rig.send(f"{text(3000, group)}{number}{text(300)}").finish().to)
        for number in range(20)
        for group in "wxyz"
    }
    assert len(places) == 4


def test_a_busy_home_is_passed_over():
    home = Rig().send(text(500)).to
    rig = Rig()
    vars(rig[home]).update(waiting=5, running=20, in_flight_tokens=50_000)
    assert rig.send(text(500)).to != home


def joined():
    rigs = Rig(count=4), Rig(count=4)
    sharings = [Sharing(rig.dispatcher) for rig in rigs]
    rigs[0].dispatcher.observers.append(sharings[0])

    def tell():
        for message in (*sharings[0].unsent, sharings[0].own_load()):
            assert b"xxxx" not in message
            sharings[1].hear(b"first", message, 0)

    return *rigs, tell, sharings[1]


def test_routers_that_share_see_each_others_prefixes_and_load_until_one_falls_silent():
    first, second, tell, hearing = joined()
    first.send(text(640), only="c")
    tell()
    assert (second["c"].in_flight, second["c"].in_flight_tokens) == (1, 640)
    assert second["c"].own_load().requests == 0
    assert second.send(text(640)).finish().request.cached_tokens[second["c"]] == 640
    hearing.count_loads(3)
    assert second.idle


@pytest.mark.parametrize(
    "message",
    [
        [9],
        [1, "10.0.0.1:8000", "x", 0, b""],
        [1, "10.0.0.1:8000", "x", 1, b"odd"],
        [3, {"a": [-1]}],
    ],
)
def test_a_malformed_message_is_refused(message):
    with pytest.raises(ValueError, match=r"."):
        joined()[3].hear(b"other", msgspec.msgpack.encode(message), 0)
