"""Finds a model's dialect: in its `response_template`, else in what its template writes, else in a table."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.chat import probes
from forerun.chat.dialects import known
from forerun.chat.dialects.dialect import (
    CallForm,
    Dialect,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    ReasoningTags,
    TaggedArguments,
)
from forerun.chat.dialects.markers import ID, NEVER, TAG, Marker, atoms, exact, spaced
from forerun.chat.dialects.response_template import stated_calls, stated_reasoning
from forerun.chat.dialects.samples import ARGUMENTS, NAMES, form_of, shared_start
from forerun.chat.dialects.writing import written
from forerun.chat.probes import Prober, calling, said

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SYNTAXES = {
    JsonArguments: "json",
    PythonArguments: "python",
    GemmaArguments: "gemma",
    TaggedArguments: "tagged",
}
_NAMED = {
    '<tool_call>{"name":"f","arguments":{}}</tool_call>': "hermes",
    "<tool_call><function=f></function></tool_call>": "qwen-xml",
    '{"name":"f","parameters":{}}': "llama3",
}
_NUMBER = re.compile(r'(?<=[":])\d(?=["<])')  # of a call, in its markup


def dialect_of(prober: Prober, response_template: Mapping[str, Any]) -> Dialect:
    if known.is_harmony(prober.source):
        return known.HARMONY
    reasoning = stated_reasoning(response_template) or _probed_reasoning(prober)
    described = known.described_reasoning(prober.source)
    if not reasoning or (described and described.close.strip() == reasoning.close.strip()):
        reasoning = described  # which has the usual blanks too
    calls, probed = stated_calls(response_template), _probed_calls(prober, reasoning)
    if not calls or (probed and _outline(probed, ARGUMENTS) == _outline(calls, ARGUMENTS)):
        calls = probed  # likewise
    calls = calls or known.described_calls(prober.source)
    name = _NAMED.get(_outline(calls, {}), _SYNTAXES[type(calls.arguments)]) if calls else "generic"
    text_open, breaks = _around_text(prober, reasoning)
    calls = known.with_habits(calls or known.HERMES)
    return Dialect(name=name, calls=calls, reasoning=reasoning, text_open=text_open, breaks=breaks)


def _outline(form: CallForm, arguments: Mapping[str, str]) -> str:
    return "".join(written(form, [{"name": "f", "arguments": arguments}]).split())


def _probed_reasoning(prober: Prober) -> ReasoningTags | None:
    text = prober.after_user(
        said("assistant", "probe_text", **dict.fromkeys(REASONING_KEYS, "probe_thought"))
    )
    found = re.search(rf"((?:{TAG.pattern})\s*)probe_thought(\s*(?:{TAG.pattern})\s*)", text)
    return ReasoningTags(found[1], found[2]) if found and _paired(found[1], found[2]) else None


def _paired(opener: str, closer: str) -> bool:
    """Whether both tags name one thing."""
    words = set(re.findall("[a-z]+", opener.lower())) - {"start", "begin"}
    return bool(words) and all(word in closer.lower() for word in words)


def _probed_calls(prober: Prober, reasoning: ReasoningTags | None) -> CallForm | None:
    plain = prober.after_user(said("assistant", "probe_text"))
    ending = [atom for atom in atoms(plain.partition("probe_text")[2]) if not atom.isspace()][:1]
    ends = [end for end in (*ending, prober.end_of_text) if end and TAG.fullmatch(end)]

    def sample(count: int, arguments: Any) -> str:
        """What the model writes: from where an answer with calls parts from one with text, to its end."""
        text = prober.after_user(calling(count, arguments))
        before, name, after = text[len(shared_start(plain, text)) :].partition(NAMES[0])
        if reasoning:
            before = before.rpartition(reasoning.close.strip())[2]
        last = after.rfind(ARGUMENTS["probe_k2"])
        after = after[: min((at for end in ends if (at := after.find(end, last)) >= 0), default=None)]
        return _NUMBER.sub(ID, probes.ID.sub(ID, before + name + after))

    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
        if form := form_of(sample(1, arguments), sample(2, arguments)):
            if isinstance(form.arguments, TaggedArguments) and "['x']" in sample(
                1, ARGUMENTS | {"probe_k1": ["x"]}
            ):
                return replace(form, arguments=replace(form.arguments, python_values=True))
            return form
    return None


def _around_text(prober: Prober, reasoning: ReasoningTags | None) -> tuple[Marker, Marker]:
    """What the model must write before the text of an answer, and a tag that closes that."""
    prompt, plain = prober.after_user(), prober.after_user(said("assistant", "probe_text"))
    before, found, after = plain[len(shared_start(prompt, plain)) :].partition("probe_text")
    if reasoning:
        before = before.rpartition(reasoning.close.strip())[2]
    if not found or not prompt:
        return NEVER, NEVER
    closer = TAG.match(after.lstrip())
    if closer and TAG.fullmatch(before.strip()) and _paired(before, closer[0]):
        return spaced(before).strip(), exact(closer[0])
    addressed = plain.startswith(prompt) and re.fullmatch(r"\w+\n", before)  # as Functionary's "all"
    return exact(before) if addressed else NEVER, NEVER
