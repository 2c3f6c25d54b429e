"""The sampling fields that the protocols share."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, StrictBool, StrictInt

from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams
from forerun.server.errors import ApiError
from forerun.server.parsing import Body

# One wrong item is enough to report, however long the list.
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
_Bias = StrictBool | float  # false bans the token
_AS_GIVEN = (
    *("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("stop_token_ids", "ignore_eos", "post_sampling_probs", "json_schema"),
)


def _or_named(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Sampled(Body):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "guided_choice": (),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "lora": ([],),
        "min_tokens": (0,),
        "mirostat": (0,),
        "mirostat_mode": (0,),
        "no_repeat_ngram_size": (0,),
        "skip_special_tokens": (True,),
        "structured_outputs": (),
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
    repeat_penalty: float | None = _or_named("repeat_penalty", "repetition_penalty")
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[str, _Bias] | Annotated[list[tuple[int, _Bias]], Field(fail_fast=True)] | None = None
    seed: int | None = Field(None, description="-1 draws one, as leaving it out does.")
    stop: str | Texts | None = None
    stop_token_ids: Ids | None = None
    ignore_eos: bool = False
    post_sampling_probs: bool = False
    json_schema: dict[str, Any] | None = _or_named("json_schema", "guided_json")
    regex: str | None = _or_named("regex", "guided_regex")
    grammar: str | None = _or_named("grammar", "guided_grammar")
    speculate: bool = Field(True, description="False turns drafting off. The text is the same.")
    cache_prompt: bool = Field(True, description="False computes the whole prompt anew.")

    def params(self, **more: Any) -> SamplingParams:
        """`more` goes over the body's own fields."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        bias = {token: -math.inf if x is False else x for token, x in dict(self.logit_bias or {}).items()}
        given: dict[str, Any] = {name: getattr(self, name) for name in _AS_GIVEN} | {
            "seed": None if self.seed == -1 else self.seed,
            # Clients send these empty to mean none.
            "stop": [stop for stop in stops if stop] or None,
            "logit_bias": bias or None,
            "regex": self.regex or None,
            "grammar": self.grammar or None,
        }
        try:
            return SamplingParams(**given | more)
        except ForerunError as error:
            named = str(error).partition(" ")[0]
            raise ApiError(400, str(error), named if named in given | more else None) from None
