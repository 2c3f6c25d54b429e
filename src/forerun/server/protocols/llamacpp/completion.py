"""llama-server's /completion: the request, and the settings that a reply repeats."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from pydantic import Field, StrictInt

from forerun.errors import context_overflow
from forerun.sampling.dry import DEFAULT_BREAKERS
from forerun.sampling.order import DEFAULT_ORDER
from forerun.sampling.params import SamplingParams, check_tokens
from forerun.server.errors import ApiError
from forerun.server.limits import at_most
from forerun.server.parsing import Body, Json, ListOf, Refusals, aliased
from forerun.server.protocols.sampled import CHAT_ONLY, Sampled
from forerun.server.request import Request
from forerun.server.service import Service

Mixed = str | ListOf[StrictInt | str]  # texts and token ids, end to end

_RANDOM_SEED = 0xFFFFFFFF
# Settings that llama-server reports and we lack, at values that change nothing. Typed clients expect each.
_LACKING: Json = {
    **dict.fromkeys(("min_keep", "n_keep", "n_discard"), 0),
    **{name: [] for name in ("lora", "grammar_triggers", "preserved_tokens")},
    "dynatemp_range": 0.0,
    "dynatemp_exponent": 1.0,
    "grammar_lazy": False,
}
_REPORTED = (
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "temperature", "top_k", "top_p", "min_p"),
    *("repeat_last_n", "ignore_eos", "post_sampling_probs", "typical_p", "xtc_probability", "xtc_threshold"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
)


class WrappedPrompt(Body):
    refused: ClassVar[Refusals] = {"multimodal_data": ([],)}

    prompt_string: str


class CompletionBody(Sampled):
    refused: ClassVar[Refusals] = {"response_format": CHAT_ONLY["response_format"], "image_data": ([],)}

    prompt: Mixed | WrappedPrompt | ListOf[Mixed | WrappedPrompt]
    n_predict: int = aliased(
        -1, "n_predict", "max_completion_tokens", "max_tokens", description="Below 0 has no limit."
    )
    n_cmpl: int = aliased(1, "n_cmpl", "n", ge=1)
    n_probs: int = aliased(0, "n_probs", "logprobs")
    stream: bool = False
    return_tokens: bool = False
    timings_per_token: bool = False
    response_fields: ListOf[str] = Field(default_factory=list)
    preserved_tokens: ListOf[str] = Field(
        default_factory=list, description="Control tokens to show in the text."
    )
    logit_bias: Json | list[Any] | None = None  # takes texts, besides the ids that other protocols take

    def request(self, service: Service) -> Request:
        bias = self._bias(service)
        if self.ignore_eos:  # here it bans the end tokens, where other protocols go on past them
            ends = service.engine.end_tokens
            bias |= {token: -math.inf for token in sorted(ends) if token < service.vocabulary}
        settings: Json = {
            # Clients send 0 to fill the cache, and llama-server then gives one token too.
            "max_tokens": max(self.n_predict, 1) if self.n_predict >= 0 else None,
            "logprobs": self.n_probs if self.n_probs > 0 else None,
            "post_sampling_probs": self.post_sampling_probs and self.n_probs > 0,
            "logit_bias": bias or None,
            "seed": None if self.seed in (-1, _RANDOM_SEED) else self.seed,
            "temperature": self.temperature and max(self.temperature, 0.0),
            "top_k": self.top_k and max(self.top_k, 0),
        }
        prompts = self._prompts()
        at_most(len(prompts), service.limits.answers, "the count of prompts", "prompt")
        return self.model_copy(update={"logit_bias": None}).to_request(
            [service.engine.encode_with(partial(tokenize, service, x, True, True)) for x in prompts],
            settings,
            n=self.n_cmpl,
            keep_special=self.preserved_tokens,
        )

    def _prompts(self) -> list[Mixed]:
        """A list that holds a token id is one prompt, and any other list is many."""
        given: Any = self.prompt
        many = isinstance(given, list) and not any(isinstance(item, int) for item in given)
        return [x.prompt_string if isinstance(x, WrappedPrompt) else x for x in (given if many else [given])]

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


def tokenize(
    service: Service, content: Mixed, add_special: bool, parse_special: bool, limit: int | None = None
) -> list[int]:
    """Only a text that comes first gets BOS. With a `limit`, content that is far over it is refused."""
    tokenizer, parts = service.tokenizer, [content] if isinstance(content, str) else content
    tokens: list[int] = []
    for n, part in enumerate(parts):
        opens = add_special and not n
        if limit is not None and len(tokens) > 2 * limit and isinstance(part, str):
            raise context_overflow(len(tokens) * len(parts) // n, limit, estimated=True)
        if not isinstance(part, str):
            tokens += check_tokens("the prompt", [part], service.vocabulary)
        elif parse_special:
            tokens += tokenizer.encode(part, limit) if opens else tokenizer.encode_bare(part, limit)
        else:
            tokens += tokenizer.encode("") if opens else []
            tokens += tokenizer.encode_quoted(tokenizer.quote(part), limit)
    return tokens


def generation_settings(params: SamplingParams) -> Json:
    """Of completed `params`, for any seed and no stream. A client may send them back as a request."""
    most = -1 if params.max_tokens is None else params.max_tokens
    breakers = params.dry_sequence_breakers
    bias = params.logit_bias or {}
    return {
        "seed": _RANDOM_SEED,
        **{name: getattr(params, name) for name in _REPORTED},
        "top_n_sigma": params.top_n_sigma or -1.0,
        "dry_sequence_breakers": list(DEFAULT_BREAKERS if breakers is None else breakers),
        **({"banned_strings": list(params.banned_strings)} if params.banned_strings else {}),
        "stop": list(params.stop or ()),
        "max_tokens": most,
        "n_predict": most,
        "stream": False,
        "logit_bias": [
            {"token": token, "bias": x if math.isfinite(x) else None} for token, x in bias.items()
        ],
        "n_probs": params.logprobs or 0,
        "grammar": params.grammar or "",
        "samplers": list(DEFAULT_ORDER if params.samplers is None else params.samplers),
        **_LACKING,
    }
