"""The sampling fields that the protocols share."""

import math
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, StrictBool, StrictInt

from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams
from forerun.server.errors import ApiError
from forerun.server.parsing import Body, Json, ListOf, Refusals, Schema, aliased
from forerun.server.protocols.lacking import LACKING
from forerun.server.protocols.samplers import breakers, kobold_order, llama_order, webui_order
from forerun.server.request import Prompt, Request

_Bias = StrictBool | float  # false bans the token
# Fields of a chat completion that clients carry over to the protocols that lack them.
CHAT_ONLY: Refusals = {"n": (1,), "response_format": ({"type": "text"},)}
_AS_GIVEN = (
    *("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("repeat_last_n", "stop_token_ids", "ignore_eos", "post_sampling_probs"),
    *("json_schema", "strict_schema", "n_indent", "t_max_predict_ms"),
    *("typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
)


class Sampled(Body):
    refused: ClassVar[Refusals] = LACKING

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = aliased(None, "repeat_penalty", "repetition_penalty", "rep_pen")
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repeat_last_n: int = aliased(
        -1,
        "repeat_last_n",
        "rep_pen_range",
        ge=-1,
        description="0 switches penalties off; -1 is the whole text.",
    )
    typical_p: float = aliased(1.0, "typical_p", "typ_p", "typical")
    top_n_sigma: float = aliased(0.0, "top_n_sigma", "nsigma")
    xtc_probability: float = SamplingParams.xtc_probability
    xtc_threshold: float = SamplingParams.xtc_threshold
    dry_multiplier: float = SamplingParams.dry_multiplier
    dry_base: float = SamplingParams.dry_base
    dry_allowed_length: int = SamplingParams.dry_allowed_length
    dry_penalty_last_n: int = Field(-1, description="0 switches DRY off; -1 is the whole text.")
    dry_sequence_breakers: str | ListOf[str] | None = None
    mirostat: int = aliased(0, "mirostat", "mirostat_mode")
    mirostat_tau: float = SamplingParams.mirostat_tau
    mirostat_eta: float = SamplingParams.mirostat_eta
    samplers: str | ListOf[str] | None = Field(None, description="Their order. Those left out are off.")
    banned_strings: str | ListOf[str] | None = None
    logit_bias: dict[str, _Bias] | ListOf[tuple[int, _Bias]] | None = None
    seed: int | None = aliased(
        None, "seed", "sampler_seed", description="-1 draws one, as leaving it out does."
    )
    stop: str | ListOf[str] | None = aliased(None, "stop", "stopping_strings", "stop_sequence")
    stop_token_ids: ListOf[StrictInt] | None = None
    n_indent: int = 0
    t_max_predict_ms: float = 0
    ignore_eos: bool = aliased(False, "ignore_eos", "ban_eos_token", "bypass_eos")
    post_sampling_probs: bool = False
    json_schema: Schema | None = aliased(None, "json_schema", "guided_json")
    strict_schema: bool = Field(False, description="Refuse a `json_schema` that cannot be enforced in full.")
    regex: str | None = aliased(None, "regex", "guided_regex")
    grammar: str | None = aliased(None, "grammar", "guided_grammar", "grammar_string")
    speculate: bool = Field(True, description="False turns drafting off. The text is the same.")
    cache_prompt: bool = Field(True, description="False computes the whole prompt anew.")
    cold_start: bool = Field(False, description="For timing: owes nothing to any earlier request.")
    # As text-generation-webui has them
    sampler_priority: str | ListOf[str] | None = Field(None, description="Those left out come last.")
    temperature_last: bool = False
    do_sample: bool = Field(True, description="False is temperature 0.")
    repetition_penalty_range: int | None = Field(None, ge=0, description="0 is the whole text.")
    custom_token_bans: str | ListOf[StrictInt] = Field("", description="Token ids, or those between commas.")
    # As KoboldCpp has them
    sampler_order: ListOf[StrictInt] | None = None
    banned_tokens: Literal[""] | ListOf[str] = Field("", description="More banned strings.")

    def to_request(self, prompts: Sequence[Prompt], settings: Json, **more: Any) -> Request:
        """`settings` go over the body's own sampling fields, and `more` is the request's."""
        params = self._params(settings)
        return Request(
            prompts=prompts,
            params=params,
            stated=self._stated(params, settings),
            speculate=self.speculate,
            cache_prompt=self.cache_prompt,
            cold_start=self.cold_start,
            **more,
        )

    def _params(self, more: Json) -> SamplingParams:
        bias = {token: -math.inf if x is False else x for token, x in dict(self.logit_bias or {}).items()}
        given: Json = {name: getattr(self, name) for name in _AS_GIVEN} | {
            "seed": None if self.seed == -1 else self.seed,
            # Clients send these empty to mean none.
            "stop": _texts(self.stop) or None,
            "banned_strings": _texts(self.banned_strings) + _texts(self.banned_tokens) or None,
            "logit_bias": bias or None,
            "regex": self.regex or None,
            "grammar": self.grammar or None,
        }
        given |= self._order() | self._windows() | more
        if self.dry_sequence_breakers is not None:
            given["dry_sequence_breakers"] = breakers(self.dry_sequence_breakers)
        if not self.do_sample:
            given["temperature"] = 0
        if banned := self._banned_ids():
            given["logit_bias"] = (given["logit_bias"] or {}) | dict.fromkeys(banned, -math.inf)
        if given["json_schema"] is not None:
            given.pop("json_mode", None)  # clients ask for `json_object`, and give its shape in another field
        try:
            return SamplingParams(**given)
        except ForerunError as error:
            named = str(error).partition(" ")[0]
            raise ApiError(400, str(error), named if named in given else None) from None

    def _stated(self, params: SamplingParams, settings: Json) -> set[str]:
        """Those that the request set itself, so that even a 0 goes over a named model's default."""
        named = {*self.model_fields_set, *self._windows(), *settings}
        stated = {name for name in named if getattr(params, name, None) is not None}
        limited = self.model_fields_set & {"max_tokens", "max_completion_tokens", "n_predict"}
        return stated | {"max_tokens"} if limited else stated  # -1 has become None

    def _order(self) -> Json:
        if self.samplers is not None:
            return {"samplers": llama_order(self.samplers)}
        if self.sampler_order:
            return {"samplers": kobold_order(self.sampler_order)}
        if self.sampler_priority or self.temperature_last:
            return {"samplers": webui_order(self.sampler_priority or (), self.temperature_last)}
        return {}

    def _windows(self) -> Json:
        """SillyTavern sends one range under every server's name, and an order under its own server's alone.

        To llama-server a range of 0 is none, and to the others it may be the whole text.
        """
        windows: Json = {}
        if (self.sampler_priority or self.sampler_order) and not self.dry_penalty_last_n:
            windows["dry_penalty_last_n"] = -1
        if self.repetition_penalty_range is not None and (
            self.sampler_priority or "repeat_last_n" not in self.model_fields_set
        ):
            windows["repeat_last_n"] = self.repetition_penalty_range or -1
        return windows

    def _banned_ids(self) -> list[int]:
        if not isinstance(self.custom_token_bans, str):
            return self.custom_token_bans
        ids = self.custom_token_bans.replace(",", " ").split()
        if not all(re.fullmatch("[0-9]{1,18}", token) for token in ids):
            raise ApiError(400, "custom_token_bans must be token ids between commas", "custom_token_bans")
        return list(map(int, ids))


def _texts(given: str | list[str] | None) -> list[str]:
    return [text for text in ([given] if isinstance(given, str) else given or []) if text]
