"""What /set changes in a chat: any field of `SamplingParams`, and the reasoning."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from forerun.cli.chat_state import ChatState
from forerun.cli.flags import from_text
from forerun.errors import ForerunError
from forerun.options import Options
from forerun.sampling.params import SamplingParams

_SAMPLING = {item.name: item for item in fields(SamplingParams) if "spec" in item.metadata}
_REASONING = {"thinking": bool, "thinking_budget": int}
SETTINGS = {name: item.metadata["spec"].kind for name, item in _SAMPLING.items()} | _REASONING

# Ollama's names and llama.cpp's, where they are not ours.
_OTHER_NAMES = {
    "think": "thinking",
    "temp": "temperature",
    "num_predict": "max_tokens",
    "num_ctx": "context",
    "num_thread": "threads",
    "num_batch": "prefill_chunk",
}
_WORD = re.compile(r"""("(?:\\.|[^"\\])*")(?!\S)|'([^']*)'(?!\S)|(\S+)""")


def setting_name(word: str) -> str:
    name = word.lower().lstrip("-").replace("-", "_")
    name = _OTHER_NAMES.get(name, name)
    if name in SETTINGS:
        return name
    if name in (item.name for item in fields(Options)):
        flag = "--" + name.replace("_", "-")
        raise ForerunError(
            f"{word} is fixed when the model loads; /save the chat, and start again with {flag}"
        )
    close = get_close_matches(name, SETTINGS, n=1)
    advice = f"did you mean {close[0]}?" if close else "/help set lists them"
    raise ForerunError(f"there is no setting {word!r:.80}; {advice}")


def setting_value(name: str, text: str) -> Any:
    """What the text spells. One that spells nothing of the right kind is left for the option's own check."""
    kind = SETTINGS[name]
    if not text and kind is not bool:
        raise ForerunError(f"give {name} a value, or write /unset {name}")
    value = from_text(name, kind, text or "on")
    if get_origin(kind) is list and value == [text]:  # it is not JSON
        return [from_text(name, get_args(kind)[0], word) for word in _words(text)]
    return None if name in ("max_tokens", "thinking_budget") and value == -1 else value  # Ollama's "no limit"


def settings_of(state: ChatState) -> dict[str, Any]:
    """Those that are not at their defaults. JSON has no infinity, so a ban is false, as in llama.cpp."""
    sampling = {
        name: value for name, x in _SAMPLING.items() if (value := getattr(state.params, name)) != x.default
    }
    if biases := state.params.logit_bias:
        sampling["logit_bias"] = {token: bias != -math.inf and bias for token, bias in biases.items()}
    return {**sampling, **state.keywords}


def with_settings(state: ChatState, settings: Mapping[str, Any]) -> ChatState:
    """None is a setting's default."""
    sampling: dict[str, Any] = {
        name: _SAMPLING[name].default if value is None else value
        for name, value in settings.items()
        if name in _SAMPLING
    }
    if isinstance(biases := sampling.get("logit_bias"), dict):
        sampling["logit_bias"] = {
            token: -math.inf if bias is False else bias for token, bias in biases.items()
        }
    reasoning = {name: value for name, value in settings.items() if name in _REASONING}
    return replace(state, params=replace(state.params, **sampling), **reasoning)


def _words(text: str) -> list[str]:
    """Between double quotes, a word has JSON's escapes, such as \\n."""
    try:
        return [
            json.loads(double) if double else single or bare for double, single, bare in _WORD.findall(text)
        ]
    except ValueError as error:
        raise ForerunError(
            f"cannot read {text!r:.80}; between double quotes, write a backslash twice"
        ) from error
