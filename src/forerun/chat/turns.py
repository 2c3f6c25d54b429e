"""Orders of turns that clients send and some templates refuse: how they are found, and mended."""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from forerun.chat.conversation import Message
from forerun.chat.dialects.writing import with_results_as_text
from forerun.chat.probes import TOOLS, Prober, calling, results, said

_BRIDGE = "OK."  # the assistant's, between a result and a user's message; Mistral's templates want some text


@dataclass(frozen=True, kw_only=True)
class TurnRules:
    """Each is true if the template refuses such a conversation, or drops a part of it."""

    greeting: bool = False  # the assistant speaks before any user
    opening_call: bool = False  # and with a call
    no_user: bool = False
    no_user_with_tools: bool = False  # some put the tools in a user's message
    empty_answer: bool = False  # as a client records one that was interrupted
    lone_result: bool = False  # its call was trimmed from the history
    user_after_result: bool = False


def turn_rules(prober: Prober, arguments: Any) -> TurnRules:
    """`arguments` are a call's, in the form that the template takes."""
    tools = {"tools": TOOLS} if prober.shows_tools else {}

    def loses(*messages: Message, **variables: Any) -> bool:
        words = ".*".join(message["content"] for message in messages if message["content"])
        return not re.search(words, prober.render(messages, **variables), re.DOTALL)

    first, second = said("user", "probe_0"), said("user", "probe_1")
    if loses(first):  # it needs variables, or an opening, that the probes lack, so they tell nothing
        return TurnRules()
    system, asking = said("system", "probe_system"), calling(1, arguments)
    [result] = results(asking)
    shows_results = not loses(first, asking, result, **tools)
    return TurnRules(
        greeting=loses(said("assistant", "probe_greeting"), first),
        opening_call=shows_results
        and "probe_v1" not in prober.render([asking, result, said("assistant", "Done."), first], **tools),
        no_user=loses(system),
        no_user_with_tools=bool(tools) and "probe_description" not in prober.render([system], **tools),
        empty_answer=loses(first, said("assistant", ""), second),
        lone_result=shows_results and loses(first, said("assistant", "Wait."), second, result, **tools),
        user_after_result=shows_results and loses(first, asking, result, second, **tools),
    )


def in_order(messages: list[Message], rules: TurnRules, tools: bool) -> list[Message]:
    """With only those changes that the template needs. What clients wrote is all kept."""
    if rules.empty_answer:
        messages = [x for x in messages if x["role"] != "assistant" or x["content"] or "tool_calls" in x]
    ordered: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run, before = list(group), ordered[-1] if ordered else {}
        if role == "tool" and "tool_calls" not in before and (rules.lone_result or rules.user_after_result):
            run = with_results_as_text(run)
        if role == "user" and before.get("role") == "tool" and rules.user_after_result:
            run = [said("assistant", _BRIDGE), *run]
        ordered += run

    roles = [message["role"] for message in ordered]
    lead = next((n for n, role in enumerate(roles) if role != "system"), len(roles))
    opening = ordered[lead] if lead < len(ordered) else {}
    greets = rules.greeting and opening.get("role") in ("assistant", "tool")
    greets |= rules.opening_call and "tool_calls" in opening
    lacks = "user" not in roles and (not roles or rules.no_user or (tools and rules.no_user_with_tools))
    return [*ordered[:lead], said("user", ""), *ordered[lead:]] if greets or lacks else ordered
