"""How tokens are chosen, and when to stop."""

import logging
import math
import numbers
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from forerun.errors import ForerunError
from forerun.options import Spec, check_fields, option

_log = logging.getLogger("forerun")
_FALLBACKS = {"temperature": 0.8, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}
_FORMATS = ("json_mode", "json_schema", "regex", "grammar")
_BIAS = Spec(float, "", low=-1_000_000, high=1_000_000)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """One request's settings. Those left as None come from the checkpoint's generation config."""

    max_tokens: int | None = option(
        None, int, "Most tokens to generate. Default: until the text ends.", low=0
    )
    temperature: float | None = option(
        None, float, "0 takes the likeliest token. Default: the model's, else 0.8.", low=0, high=1000
    )
    top_k: int | None = option(None, int, "Keep the k likeliest tokens; 0 or -1 keeps all.", low=-1)
    top_p: float | None = option(
        None, float, "Keep the fewest tokens whose probabilities sum to this.", low=0, high=1
    )
    min_p: float | None = option(
        None, float, "Keep tokens with at least this share of the best one's probability.", low=0, high=1
    )
    repeat_penalty: float | None = option(
        None,
        float,
        "Divide the logits of tokens in the prompt or the answer; 1 is off.",
        low=0.001,
        high=1000,
    )
    presence_penalty: float = option(
        0.0, float, "Subtract from tokens already in the answer.", low=-100, high=100
    )
    frequency_penalty: float = option(
        0.0, float, "Subtract from a token for each time it is in the answer.", low=-100, high=100
    )
    repeat_last_n: int = option(
        -1, int, "The three penalties see only this many of the latest tokens; -1 is all.", low=-1
    )
    logit_bias: Mapping[int, float] | None = option(
        None, dict, "Add to these token ids' logits; -inf bans one."
    )
    stop: str | Sequence[str] | None = option(None, list[str], "Stop before this text.")
    stop_token_ids: Sequence[int] | None = option(None, list[int], "Stop at this token id.")
    ignore_eos: bool = option(False, bool, "Go on past the model's end tokens.")
    seed: int | None = option(
        None,
        int,
        "The same seed gives the same text. Default: drawn, and reported.",
        low=-(2**63),
        high=2**64 - 1,
    )
    logprobs: int | None = option(
        None, int, "Report each token's log-probability, and those of this many likeliest tokens.", low=0
    )
    post_sampling_probs: bool = option(
        False, bool, "Report log-probabilities after bias, penalties, temperature and truncation."
    )
    prediction: str | None = option(None, str, "Text that the answer may repeat, to draft from.")
    json_mode: bool = option(False, bool, "Answer with one JSON object.")
    json_schema: Mapping[str, Any] | None = option(None, dict, "Answer with JSON that fits this schema.")
    strict_schema: bool = option(
        True, bool, "Refuse a schema that cannot be enforced in full; otherwise enforce what can be."
    )
    regex: str | None = option(None, str, "Answer with text that this regular expression matches whole.")
    grammar: str | None = option(None, str, "Answer with text that this GBNF or Lark grammar allows.")

    def __post_init__(self) -> None:
        check_fields(self)
        for name in ("prediction", "regex", "grammar"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ForerunError(f"{name} must be text, not {type(value).__name__}")
        if not isinstance(self.json_schema, Mapping | None):
            raise ForerunError(f"json_schema must be a mapping, not {type(self.json_schema).__name__}")
        if len(given := [name for name in _FORMATS if getattr(self, name) not in (None, False)]) > 1:
            raise ForerunError(f"{' and '.join(given)} each fix the answer's form; give one of them")
        if self.stop is not None:
            stop = _listed("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
            if not all(isinstance(text, str) and text for text in stop):
                raise ForerunError(f"stop must hold strings that are not empty, not {self.stop!r}")
            object.__setattr__(self, "stop", stop)
        if self.stop_token_ids is not None:
            object.__setattr__(self, "stop_token_ids", _listed("stop_token_ids", self.stop_token_ids))
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise ForerunError(f"logit_bias must map token ids to numbers, not {self.logit_bias!r}")
            object.__setattr__(self, "logit_bias", dict(_bias(*item) for item in self.logit_bias.items()))


def complete(params: SamplingParams, defaults: Mapping[str, Any], vocabulary: int) -> SamplingParams:
    """The settings that a request really runs with: defaults filled in, a seed drawn, ids checked."""
    if not isinstance(params, SamplingParams):
        raise ForerunError(f"params must be a SamplingParams, not {type(params).__name__}")
    check_tokens("stop_token_ids", params.stop_token_ids or (), vocabulary)
    banned = [bias == -math.inf for bias in (params.logit_bias or {}).values()]
    check_tokens("logit_bias", params.logit_bias or (), vocabulary)
    if sum(banned) == vocabulary:
        raise ForerunError("logit_bias bans every token; leave at least one")
    usable = {name: value for name, value in defaults.items() if _in_range(name, value)}
    filled = {**_FALLBACKS, **usable, "seed": secrets.randbits(32)}
    return replace(params, **{name: value for name, value in filled.items() if getattr(params, name) is None})


def check_tokens(where: str, tokens: Iterable[Any], vocabulary: int) -> list[int]:
    checked = []
    for token in tokens:
        if type(token) is not int and (isinstance(token, bool) or not isinstance(token, numbers.Integral)):
            raise ForerunError(f"{where} must hold token ids, which are integers, not {token!r}")
        if not 0 <= int(token) < vocabulary:
            raise ForerunError(
                f"{where} has the token id {token}; this model's ids run from 0 to {vocabulary - 1}"
            )
        checked.append(int(token))
    return checked


@cache  # so that it warns once
def _in_range(name: str, default: float) -> bool:
    setting: dict[str, Any] = {name: default}
    try:
        SamplingParams(**setting)
    except ForerunError as error:
        _log.warning("ignoring a sampling default of the checkpoint: %s", error)
        return False
    return True


def _listed(name: str, values: Any) -> tuple[Any, ...]:
    if not isinstance(values, Iterable):
        raise ForerunError(f"{name} must be a list, not {values!r}")
    return tuple(values)


def _bias(token: Any, bias: Any) -> tuple[Any, float]:
    if isinstance(token, str) and re.fullmatch("[0-9]{1,18}", token):  # as JSON spells a key
        token = int(token)
    banned = isinstance(bias, numbers.Real) and bias == -math.inf
    return token, -math.inf if banned else _BIAS.check("a logit_bias", bias)
