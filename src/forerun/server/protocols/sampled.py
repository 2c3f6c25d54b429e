"""The sampling fields that the protocols share."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, StrictBool, StrictInt

from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams
from forerun.server.errors import ApiError
from forerun.server.parsing import Body, Json, ListOf, Refusals, Schema, aliased
from forerun.server.protocols.samplers import only_listed
from forerun.server.request import Prompt, Request

_Bias = StrictBool | float  # false bans the token
# Fields of a chat completion that clients carry over to the protocols that lack them.
CHAT_ONLY: Refusals = {"n": (1,), "response_format": ({"type": "text"},)}
_AS_GIVEN = (
    *("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("repeat_last_n", "stop_token_ids", "ignore_eos", "post_sampling_probs"),
    *("json_schema", "strict_schema"),
)


class Sampled(Body):
    refused: ClassVar[Refusals] = {
        "adaptive_target": (-1,),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "grammar_lazy": (False,),
        "guided_choice": (),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "lora": ([],),
        "min_keep": (0, 1),
        "min_tokens": (0,),
        "mirostat": (0,),
        "mirostat_mode": (0,),
        "n_indent": (0,),
        "no_repeat_ngram_size": (0,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "skip_special_tokens": (True,),
        "structured_outputs": (),
        "t_max_predict_ms": (0, -1),
        "tfs_z": (1,),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "truncate_prompt_tokens": (),
        "typ_p": (1,),
        "typical_p": (1,),
        "use_beam_search": (False,),
        "xtc_probability": (0,),
    }

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = aliased(None, "repeat_penalty", "repetition_penalty")
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repeat_last_n: int = Field(-1, ge=-1, description="0 switches penalties off; -1 is the whole text.")
    samplers: str | ListOf[str] | None = Field(None, description="Those that are left out are off.")
    logit_bias: dict[str, _Bias] | ListOf[tuple[int, _Bias]] | None = None
    seed: int | None = Field(None, description="-1 draws one, as leaving it out does.")
    stop: str | ListOf[str] | None = None
    stop_token_ids: ListOf[StrictInt] | None = None
    ignore_eos: bool = False
    post_sampling_probs: bool = False
    json_schema: Schema | None = aliased(None, "json_schema", "guided_json")
    strict_schema: bool = Field(False, description="Refuse a `json_schema` that cannot be enforced in full.")
    regex: str | None = aliased(None, "regex", "guided_regex")
    grammar: str | None = aliased(None, "grammar", "guided_grammar")
    speculate: bool = Field(True, description="False turns drafting off. The text is the same.")
    cache_prompt: bool = Field(True, description="False computes the whole prompt anew.")

    def to_request(self, prompts: Sequence[Prompt], settings: Json, **more: Any) -> Request:
        """`settings` go over the body's own sampling fields, and `more` is the request's."""
        params = self._params(settings)
        return Request(
            prompts=prompts,
            params=params if self.samplers is None else only_listed(params, self.samplers),
            speculate=self.speculate,
            cache_prompt=self.cache_prompt,
            **more,
        )

    def _params(self, more: Json) -> SamplingParams:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        bias = {token: -math.inf if x is False else x for token, x in dict(self.logit_bias or {}).items()}
        given: Json = {name: getattr(self, name) for name in _AS_GIVEN} | {
            "seed": None if self.seed == -1 else self.seed,
            # Clients send these empty to mean none.
            "stop": [stop for stop in stops if stop] or None,
            "logit_bias": bias or None,
            "regex": self.regex or None,
            "grammar": self.grammar or None,
        }
        given |= more
        if given["json_schema"] is not None:
            given.pop("json_mode", None)  # clients ask for `json_object`, and give its shape in another field
        try:
            return SamplingParams(**given)
        except ForerunError as error:
            named = str(error).partition(" ")[0]
            raise ApiError(400, str(error), named if named in given else None) from None
