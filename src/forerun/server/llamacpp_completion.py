"""llama-server's /completion: the request, and the settings that a reply repeats."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, StrictInt

from forerun.sampling.params import SamplingParams, check_tokens
from forerun.server.errors import ApiError
from forerun.server.job import Job
from forerun.server.limits import at_most
from forerun.server.parsing import Body
from forerun.server.request import Request
from forerun.server.sampled import Sampled, Texts
from forerun.server.service import Service

_Json = dict[str, Any]
Mixed = str | Annotated[list[StrictInt | str], Field(fail_fast=True)]  # texts and token ids, end to end

RANDOM_SEED = 0xFFFFFFFF
_NO_PENALTIES = {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# In the order that they run here, each with the settings that switch it off.
_SAMPLERS: dict[str, _Json] = {
    "penalties": _NO_PENALTIES,
    "temperature": {"temperature": 1.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
}
_OTHER_NAMES = {"e": "penalties", "t": "temperature", "k": "top_k", "p": "top_p", "m": "min_p"} | {
    "temp": "temperature",
    "nucleus": "top_p",
}
# Settings that llama-server reports and we lack, at values that change nothing. Typed clients expect each.
_LACKING: _Json = {
    **dict.fromkeys(("dynatemp_range", "xtc_probability", "dry_multiplier"), 0.0),
    **dict.fromkeys(("mirostat", "min_keep", "n_keep", "n_discard"), 0),
    **{name: [] for name in ("lora", "dry_sequence_breakers", "grammar_triggers", "preserved_tokens")},
    "dynatemp_exponent": 1.0,
    "top_n_sigma": -1.0,
    "xtc_threshold": 0.1,
    "typical_p": 1.0,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_penalty_last_n": -1,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
    "grammar_lazy": False,
}


class WrappedPrompt(Body):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {"multimodal_data": ([],)}

    prompt_string: str


class CompletionBody(Sampled):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "grammar_lazy": (False,),
        "min_keep": (0, 1),
        "n_indent": (0,),
        "t_max_predict_ms": (0, -1),
    }

    prompt: Mixed | WrappedPrompt | Annotated[list[Mixed | WrappedPrompt], Field(fail_fast=True)]
    n_predict: int = Field(
        -1,
        description="Below 0 has no limit.",
        validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens"),
    )
    n_cmpl: int = Field(1, ge=1, validation_alias=AliasChoices("n_cmpl", "n"))
    n_probs: int = 0
    stream: bool = False
    return_tokens: bool = False
    timings_per_token: bool = False
    response_fields: Texts = Field(default_factory=list)
    repeat_last_n: int = Field(-1, ge=-1, description="0 switches penalties off; -1 is the whole text.")
    samplers: str | Texts | None = Field(None, description="Those that are left out are off.")
    logit_bias: _Json | list[Any] | None = None  # takes texts, besides the ids that other protocols take

    def request(self, service: Service) -> Request:
        bias = self._bias(service)
        if self.ignore_eos:  # here it bans the end tokens, where other protocols go on past them
            ends = service.llm._checkpoint.end_tokens
            bias |= {token: -math.inf for token in sorted(ends) if token < service.vocabulary}
        settings: _Json = {
            # Clients send 0 to fill the cache, and llama-server then gives one token too.
            "max_tokens": max(self.n_predict, 1) if self.n_predict >= 0 else None,
            "logprobs": self.n_probs if self.n_probs > 0 else None,
            "post_sampling_probs": self.post_sampling_probs and self.n_probs > 0,
            "logit_bias": bias or None,
            "seed": None if self.seed in (-1, RANDOM_SEED) else self.seed,
            "temperature": self.temperature and max(self.temperature, 0.0),
            "top_k": self.top_k and max(self.top_k, 0),
        }
        settings |= _NO_PENALTIES if self.repeat_last_n == 0 else {}
        params = self.model_copy(update={"logit_bias": None}).params(**settings)
        prompts = self._prompts()
        at_most(len(prompts), service.limits.answers, "the count of prompts", "prompt")
        return Request(
            prompts=[tokenize(service, prompt, add_special=True, parse_special=True) for prompt in prompts],
            params=self._only_listed(params),
            n=self.n_cmpl,
            speculate=self.speculate,
            cache_prompt=self.cache_prompt,
        )

    def check(self, job: Job, context: int) -> None:
        """Refuses what would give another text, which shows only once the model's defaults are filled in."""
        params = job.params
        active = [name for name, off in _SAMPLERS.items() if any(getattr(params, k) != off[k] for k in off)]
        room = context if params.max_tokens is None else params.max_tokens
        if "penalties" in active and 0 < self.repeat_last_n < min(max(map(len, job.prompts)) + room, context):
            message = (
                "repeat_last_n is not supported, as penalties cover the whole text; send -1, or 0 for none"
            )
            raise ApiError(400, message, "repeat_last_n")
        # Temperature may stand anywhere: llama-server's own order has it last, and clients send that unasked.
        ordered = [name for name in active if name != "temperature"]
        if self.samplers is not None and [name for name in self._listed() if name in ordered] != ordered:
            raise ApiError(400, f"samplers in another order are not supported; list {ordered}", "samplers")

    def _prompts(self) -> list[Mixed]:
        """A list that holds a token id is one prompt, and any other list is many."""
        given: Any = self.prompt
        many = isinstance(given, list) and not any(isinstance(item, int) for item in given)
        return [x.prompt_string if isinstance(x, WrappedPrompt) else x for x in (given if many else [given])]

    def _listed(self) -> list[str]:
        return [_OTHER_NAMES.get(name, name.replace("-", "_")) for name in self.samplers or ()]

    def _only_listed(self, params: SamplingParams) -> SamplingParams:
        if self.samplers is None:
            return params
        listed = self._listed()
        return replace(
            params, **{k: off[k] for name, off in _SAMPLERS.items() if name not in listed for k in off}
        )

    def _bias(self, service: Service) -> dict[int, float]:
        """Biases of one token add up, and a text stands for each of its tokens."""
        total: dict[int, float] = {}
        for target, bias in self._bias_pairs():
            if bias is True or not isinstance(bias, int | float) or type(target) not in (int, str):
                raise _bad_bias()
            text = isinstance(target, str)
            for token in (
                tokenize(service, target, add_special=False, parse_special=False) if text else [target]
            ):
                total[token] = total.get(token, 0.0) + (-math.inf if bias is False else bias)
        return total

    def _bias_pairs(self) -> Iterator[tuple[Any, Any]]:
        if isinstance(self.logit_bias, dict):
            for key, bias in self.logit_bias.items():
                yield int(key) if key.isascii() and key.isdigit() and len(key) < 19 else key, bias
            return
        for item in self.logit_bias or ():
            match item:
                case [target, bias]:
                    yield target, bias
                case {"token": target, "bias": bias}:  # as `generation_settings` spells it
                    yield target, False if bias is None else bias
                case _:
                    raise _bad_bias()


def _bad_bias() -> ApiError:
    return ApiError(400, "logit_bias pairs a token id or a text with a number, or with false", "logit_bias")


def tokenize(service: Service, content: Mixed, add_special: bool, parse_special: bool) -> list[int]:
    """Only a text that comes first gets BOS."""
    tokenizer, tokens = service.tokenizer, []
    for n, part in enumerate([content] if isinstance(content, str) else content):
        opens = add_special and not n
        if not isinstance(part, str):
            tokens += check_tokens("the prompt", [part], service.vocabulary)
        elif parse_special:
            tokens += tokenizer.encode(part) if opens else tokenizer.encode_bare(part)
        else:
            tokens += (tokenizer.encode("") if opens else []) + tokenizer.encode_quoted(tokenizer.quote(part))
    return tokens


def generation_settings(params: SamplingParams, stream: bool) -> _Json:
    """Of completed `params`. A client may send them back as a request."""
    most = -1 if params.max_tokens is None else params.max_tokens
    same = (
        "seed",
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        *_NO_PENALTIES,
        "ignore_eos",
        "post_sampling_probs",
    )
    bias = params.logit_bias or {}
    return {name: getattr(params, name) for name in same} | {
        "repeat_last_n": -1,
        "stop": list(params.stop or ()),
        "max_tokens": most,
        "n_predict": most,
        "stream": stream,
        "logit_bias": [
            {"token": token, "bias": x if math.isfinite(x) else None} for token, x in bias.items()
        ],
        "n_probs": params.logprobs or 0,
        "grammar": params.grammar or "",
        "samplers": list(_SAMPLERS),
        **_LACKING,
    }
