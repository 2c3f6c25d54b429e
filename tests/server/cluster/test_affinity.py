import json
from collections import Counter

import pytest

from forerun.server.cluster import affinity
from forerun.server.cluster.affinity import Conversations, Homes

SYSTEM = "Be brief. " * 100
ANSWER = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
CALL = [{"type": "function_call", "name": "read"}, {"type": "function_call_output", "output": "x"}]


def user(text, **marks):
    return {"role": "user", "content": [{"type": "text", "text": text, **marks}] if marks else text}


def billed(nonce):
    return [{"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"}, {"text": SYSTEM}]


TURNS = {
    "chat": lambda text: [
        {"messages": [{"role": "system", "content": SYSTEM}, user("Notes"), user(text), *more]}
        for more in ([], ANSWER, ANSWER * 2)
    ],
    "anthropic": lambda text: [
        {"system": billed(1), "messages": [user(text, cache_control={"type": "ephemeral"})]},
        {"system": billed(2), "messages": [user(text), *ANSWER]},
    ],
    "responses": lambda text: [
        {"instructions": SYSTEM, "input": items}
        for items in (text, [user(text), *CALL], [user(text), *ANSWER])
    ],
    "greeting": lambda text: [
        {"system": SYSTEM, "messages": [ANSWER[0], user(text), *more]} for more in ([], ANSWER)
    ],
    "text": lambda text: [{"prompt": f"{SYSTEM}{text}{more}"} for more in ("", " Yes. And?", " No.")],
    "ids": lambda text: [{"prompt": [*range(99), *text.encode(), *more]} for more in ([], [5], [5, 6])],
}


@pytest.mark.parametrize("turns", TURNS.values(), ids=TURNS)
def test_turns_share_a_name_and_a_system_prompt_alone_does_not(turns):
    conversations = Conversations()
    names = [{conversations.name(json.dumps(x).encode()) for x in turns(f"Why {n}?")} for n in range(12)]
    assert {len(x) for x in names} == {1}
    assert len(set.union(*names) - {""}) == 12


@pytest.mark.parametrize(
    "body", [b"{", b"\xff", b"[]", b"[" * 100_000, b'{"messages": [null]}', b'{"content": "a"}'], ids=range(6)
)
def test_a_body_with_no_prompt_has_no_name(body):
    assert Conversations().name(body) == ""


def test_only_the_latest_prompts_are_remembered(monkeypatch):
    monkeypatch.setattr(affinity, "_PROMPTS", 2)
    name = Conversations().name
    first, _, last = (name(b'{"prompt": "%b"}' % text) for text in (b"a", b"b", b"\\ud800"))
    assert name(b'{"prompt": "\\ud800 more"}') == last
    assert name(b'{"prompt": "a more"}') != first


def test_conversations_spread_evenly_and_a_lost_replica_moves_only_its_own():
    before, after = (
        [Homes(8).ranked(str(n), dict.fromkeys(replicas, 0))[0] for n in range(900)]
        for replicas in ("abc", "ab")
    )
    assert all(250 < count < 350 for count in Counter(before).values())
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {"c"}


def test_a_conversation_leaves_only_a_full_replica_and_stays_where_it_went():
    homes = Homes(4)
    first, second = homes.ranked("x", {"a": 0, "b": 0})
    loads = [(3, 0), (4, 3), (7, 4), (8, 7)]
    assert [homes.ranked("x", {first: a, second: b})[0] for a, b in loads] == [first, second, first, second]
    homes.settle("x", second)
    assert homes.ranked("x", {"a": 0, "b": 0}) == [second, first]
    assert homes.ranked("", {"a": 2, "b": 1}) == ["b", "a"]
