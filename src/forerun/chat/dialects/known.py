"""Dialects that probes cannot find, since the template shows no call, or not as the model writes one.

Each is known by words in the template's source, and most are given as a sample.
"""

import json
from dataclasses import replace

from forerun.chat.dialects.dialect import CallForm, CallShape, Dialect, JsonArguments, ReasoningTags
from forerun.chat.dialects.markers import BLANKS, ID, NOTHING, either, exact, sometimes, spaced
from forerun.chat.dialects.samples import ARGUMENTS, NAMES, form_of

THINK = ReasoningTags("<think>\n", "\n</think>\n\n")
_REASONING = (
    THINK,
    ReasoningTags("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    ReasoningTags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ReasoningTags("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ReasoningTags("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),  # Apriel
)
_OBJECT = '{"name": "NAME", "arguments": JSON}'


def _sampled(before: str, call: str, separator: str, after: str = "") -> CallForm:
    python = ", ".join(f'{key}="{value}"' for key, value in ARGUMENTS.items())
    call = call.replace("JSON", json.dumps(ARGUMENTS)).replace("PYTHON", python)
    calls = [call.replace("NAME", name) for name in NAMES]
    form = form_of(before + calls[0] + after, before + separator.join(calls) + after)
    assert form is not None
    return form


HERMES = _sampled("", f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n")


def _granite(*openers: str) -> CallForm:
    """Earlier calls are written with the first opener. Shown the other, a model may stop calling."""
    form = _sampled("<|tool_call|>[", _OBJECT, ", ", "]")
    return replace(form, open=either(*map(exact, openers)) + BLANKS, close=sometimes(exact("</tool_call>")))


_DESCRIBED = {
    "<|tool_calls_section_begin|>": _sampled(  # Kimi
        "<|tool_calls_section_begin|>",
        f"<|tool_call_begin|>functions.NAME:{ID}<|tool_call_argument_begin|>JSON<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "<｜tool▁calls▁begin｜>": _sampled(  # DeepSeek V3 and R1
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nJSON\n```<｜tool▁call▁end｜>",
        "\n",
        "<｜tool▁calls▁end｜>",
    ),
    "List of tools: ": _sampled("<|tool_call_start|>[", "NAME(PYTHON)", ", ", "]<|tool_call_end|>"),  # LFM2
    "<|/tool|>": _sampled("<|tool_call|>[", _OBJECT, ", ", "]<|/tool_call|>"),  # Phi-4-mini
    # Granite 3.1 is told of the control token, and writes a tag of plain text.
    "<|start_of_role|>tools<|end_of_role|>": _granite("<tool_call>", "<|tool_call|>"),
    "<|tool_call|>": _granite("<|tool_call|>", "<tool_call>"),  # Granite 3.3
    "<tool_call>": HERMES,  # SmolLM3
}


def _harmony() -> Dialect:
    """gpt-oss writes several messages in a turn, each in a channel. A call names its tool in either place."""
    start, channel, message = exact("<|start|>assistant"), exact("<|channel|>"), exact("<|message|>")
    between, space, to = exact("<|end|>") + start, sometimes(exact(" ")), exact(" to=functions.")
    aside = channel + either(exact("commentary"), exact("analysis"))
    kind = either(exact(" json"), space + exact("<|constrain|>") + space + exact("json"), exact(" code"))
    neck = either(kind, NOTHING) + message
    shapes = (
        CallShape(aside + to, neck, NOTHING),
        CallShape(between + aside + to, neck, NOTHING),
        CallShape(between + to, sometimes(aside) + neck, NOTHING),
        CallShape(exact("to=functions."), sometimes(aside) + neck, NOTHING, telling=True),
    )
    text = channel + either(exact("final") + sometimes(kind), exact("commentary")) + message
    return Dialect(
        name="harmony",
        calls=CallForm(shapes=shapes, arguments=JsonArguments()),
        reasoning=ReasoningTags(
            "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", ends_prompts=True
        ),
        text_open=text,
        breaks=either(between + text, exact("<|call|>"), exact("<|return|>")),
    )


HARMONY = _harmony()


def is_harmony(source: str) -> bool:
    return "<|channel|>" in source and "<|message|>" in source


def described_calls(source: str) -> CallForm | None:
    return next((form for words, form in _DESCRIBED.items() if words in source), None)


def described_reasoning(source: str) -> ReasoningTags | None:
    if "<think></think>" in source and "<response></response>" in source:  # Granite 3
        return replace(THINK, answer=("<response>", "</response>"))
    tags = next((tags for tags in _REASONING if tags.close.strip() in source), None)
    return tags or (THINK if THINK.open.strip() in source else None)


def with_habits(form: CallForm) -> CallForm:
    """Llama 3's call is a bare object. It may put a tag before it, and a semicolon between two."""
    if form.open or form.lead or form.shapes[0].head.usual[:1] != "{":
        return form
    return replace(form, open=spaced("<|python_tag|>"), lead=sometimes(spaced(";")), usually_bare=True)
