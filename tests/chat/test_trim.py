from dataclasses import replace
from itertools import chain

import pytest
from chat.templates import HERMES, TOOLS, call, chat_format, said

from forerun.chat import Conversation, trimmed

SYSTEM, LATE = said("system", "Be brief."), said("developer", "Be kind.")


def step(n):
    calls = [call(f"{n}{x}", "weather", city="Oslo") for x in "ab"]
    return [
        said("assistant", None, tool_calls=calls),
        *(said("tool", "Rain", tool_call_id=x["id"]) for x in calls),
    ]


def turn(n):
    return [said("user", f"Question {n}?"), *step(n), said("assistant", f"Answer {n}.")]


def talk(*messages):
    return Conversation(messages=list(messages), tools=TOOLS)


def test_the_latest_whole_turns_stay_as_far_as_they_fit_and_so_does_every_system_message():
    chat, last = chat_format(HERMES), said("user", "And now?")
    turns = [turn(n) for n in range(7)]
    whole = talk(SYSTEM, said("assistant", "Hello."), *turns[0], LATE, *chain(*turns[1:]), last)
    assert trimmed(chat, whole, len(chat.encode(whole))) is whole
    forms = [talk(SYSTEM, LATE, *chain(*turns[n:]), last) for n in range(7, 0, -1)]
    forms.append(talk(SYSTEM, *turns[0], LATE, *chain(*turns[1:]), last))
    for shorter, form in zip([forms[0], *forms], forms, strict=False):
        size = len(chat.encode(form))
        assert trimmed(chat, whole, size) == form
        assert trimmed(chat, whole, size - 1) == shorter


@pytest.mark.parametrize("opening", [[], turn(9)])
def test_one_long_turn_loses_its_oldest_calls_with_their_results(opening):
    chat, task = chat_format(HERMES), said("user", "Find the rain.")
    whole = talk(SYSTEM, *opening, task, *step(0), *step(1), *step(2))
    two = talk(SYSTEM, task, *step(1), *step(2))
    assert trimmed(chat, whole, len(chat.encode(two))) == two
    assert trimmed(chat, whole, 1) == talk(SYSTEM, task, *step(2))


def test_a_long_history_is_rendered_whole_only_once(monkeypatch):
    chat, sizes = chat_format(HERMES), []
    whole = talk(
        *(said(role, "Hm.") for _ in range(1000) for role in ("user", "assistant")), said("user", "So?")
    )
    wanted = replace(whole, messages=whole.messages[-21:])
    limit, encode = len(chat.encode(wanted)), chat.encode
    monkeypatch.setattr(chat, "encode", lambda x, limit: sizes.append(len(x.messages)) or encode(x, limit))
    assert trimmed(chat, whole, limit) == wanted
    assert len(sizes) <= 8
    assert max(sizes[1:]) < 2 * 21
