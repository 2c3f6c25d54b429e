"""How tokens are chosen, and when to stop."""

import logging
import math
import numbers
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

from forerun.arguments import public, reading
from forerun.errors import ForerunError
from forerun.options import Spec, check_fields, option
from forerun.sampling.order import checked_order

_log = logging.getLogger("forerun")
_FALLBACKS = {"temperature": 0.8, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}
_FORMATS = ("json_mode", "json_schema", "regex", "grammar")
_MOST_TEXTS = {"banned_strings": 2048, "dry_sequence_breakers": 256}
_LONGEST_TEXT = 256  # characters in one of those
_BIAS = Spec(float, "", low=-1_000_000, high=1_000_000)


class _SchemaModel(Protocol):
    """A pydantic model."""

    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


@public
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
    typical_p: float = option(
        1.0, float, "Keep this much probability, in the tokens of most typical surprise.", low=0, high=1
    )
    top_n_sigma: float = option(
        0.0, float, "Keep logits within this many deviations of the best; 0 is off.", low=-1000, high=1000
    )
    xtc_probability: float = option(
        0.0, float, "XTC: the chance that the likeliest tokens are removed.", low=0, high=1
    )
    xtc_threshold: float = option(
        0.1, float, "XTC removes the tokens this likely, but for the last of them.", low=0, high=1
    )
    dry_multiplier: float = option(
        0.0, float, "DRY: subtract this from a token that extends a repeat; 0 is off.", low=0, high=1000
    )
    dry_base: float = option(
        1.75, float, "DRY's penalty grows this many times for each further token.", low=0, high=1000
    )
    dry_allowed_length: int = option(2, int, "DRY lets a repeat grow to this many tokens.", low=0, high=2**31)
    dry_penalty_last_n: int = option(-1, int, "DRY sees this many of the latest tokens; -1 is all.", low=-1)
    dry_sequence_breakers: str | Sequence[str] | None = option(
        None, list[str], "A text that ends a repeat for DRY. Default: a newline, a colon, a quote and a star."
    )
    mirostat: int = option(
        0, int, "Mirostat 1 or 2, in place of the other ways to truncate; 0 is off.", low=0, high=2
    )
    mirostat_tau: float = option(5.0, float, "The surprise that Mirostat aims at, in bits.", low=0, high=1000)
    mirostat_eta: float = option(0.1, float, "How fast Mirostat adapts.", low=0, high=1000)
    samplers: str | Sequence[str] | None = option(
        None, list[str], "Run only these samplers, in this order, as in 'top_k;min_p;temperature'."
    )
    banned_strings: str | Sequence[str] | None = option(None, list[str], "Never write this text.")
    logit_bias: Mapping[int, float] | None = option(
        None, dict, "Add to these token ids' logits; -inf bans one."
    )
    stop: str | Sequence[str] | None = option(None, list[str], "Stop before this text.")
    stop_token_ids: Sequence[int] | None = option(None, list[int], "Stop at this token id.")
    n_indent: int = option(0, int, "Stop at a later line that is indented by less than this.", low=0)
    t_max_predict_ms: float = option(
        0.0, float, "Stop at the first line break this long after the first token; 0 or -1 is never.", low=-1
    )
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
    json_schema: Mapping[str, Any] | type[_SchemaModel] | None = option(
        None, dict, "Answer with JSON that fits this schema."
    )
    strict_schema: bool = option(
        True, bool, "Refuse a schema that cannot be enforced in full; otherwise enforce what can be."
    )
    regex: str | None = option(None, str, "Answer with text that this regular expression matches whole.")
    grammar: str | None = option(None, str, "Answer with text that this GBNF or Lark grammar allows.")

    @reading("SamplingParams")
    def __post_init__(self) -> None:
        check_fields(self)
        for name in ("prediction", "regex", "grammar"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ForerunError(f"{name} must be text, not {type(value).__name__}")
        object.__setattr__(self, "json_schema", _schema(self.json_schema))
        if len(given := [name for name in _FORMATS if getattr(self, name) not in (None, False)]) > 1:
            raise ForerunError(f"{' and '.join(given)} each fix the answer's form; give one of them")
        for name in ("stop", "banned_strings", "dry_sequence_breakers", "samplers"):
            if (texts := getattr(self, name)) is not None:
                object.__setattr__(self, name, _texts(name, texts))
        for name in _MOST_TEXTS:
            _check_searched(name, getattr(self, name) or ())
        if self.samplers is not None:
            object.__setattr__(self, "samplers", checked_order(self.samplers))
        if self.stop_token_ids is not None:
            object.__setattr__(self, "stop_token_ids", _listed("stop_token_ids", self.stop_token_ids))
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise ForerunError(f"logit_bias must map token ids to numbers, not {self.logit_bias!r}")
            object.__setattr__(self, "logit_bias", dict(_bias(*item) for item in self.logit_bias.items()))

    @property
    def schema(self) -> Mapping[str, Any] | None:
        """`json_schema`, which holds a mapping once it is checked, even if it was given a class."""
        return _schema(self.json_schema)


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


def _texts(name: str, given: Any) -> tuple[str, ...]:
    texts = _listed(name, [given] if isinstance(given, str) else given)
    if not all(isinstance(text, str) and text for text in texts):
        raise ForerunError(f"{name} must hold strings that are not empty, not {given!r:.200}")
    return texts


def _check_searched(name: str, texts: Sequence[str]) -> None:
    """Texts that are looked for in the tokens' bytes, at every step."""
    if len(texts) > _MOST_TEXTS[name]:
        raise ForerunError(f"{name} has {len(texts)} strings, and the limit is {_MOST_TEXTS[name]}")
    for text in texts:
        if len(text) > _LONGEST_TEXT:
            raise ForerunError(f"{name} has a string of {len(text)} characters; the limit is {_LONGEST_TEXT}")
        if re.search("[\ud800-\udfff\ufffd]", text):
            raise ForerunError(f"{name} has {text!a:.80}, which holds a broken character")


def _schema(given: Any) -> Mapping[str, Any] | None:
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        try:
            given = given.model_json_schema()
        except (TypeError, RuntimeError, AttributeError) as error:  # the bases of pydantic's own errors
            cause = str(error).partition("\n")[0]
            raise ForerunError(f"json_schema cannot be made from {given.__name__}: {cause}") from error
    if given is None or isinstance(given, Mapping):
        return given
    kind = f"the class {given.__name__}" if isinstance(given, type) else type(given).__name__
    raise ForerunError(f"json_schema must be a mapping or a pydantic class, not {kind}")


def _bias(token: Any, bias: Any) -> tuple[Any, float]:
    if isinstance(token, str) and re.fullmatch("[0-9]{1,18}", token):  # as JSON spells a key
        token = int(token)
    banned = isinstance(bias, numbers.Real) and bias == -math.inf
    return token, -math.inf if banned else _BIAS.check("a logit_bias", bias)
