"""OpenAI's /v1/completions."""

import codecs
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt, StrictBool, StrictInt

from forerun.chat import Text
from forerun.chat.infill import Infill
from forerun.server.endpoint import PendingReply, finite
from forerun.server.errors import ApiError
from forerun.server.job import Job
from forerun.server.lazy_json import lazy_list
from forerun.server.limits import at_most
from forerun.server.parsing import Json, ListOf, Refusals, aliased
from forerun.server.protocols.openai.shapes import CompletionFields, CompletionWriter
from forerun.server.protocols.spelling import spell, token_text
from forerun.server.request import Answer, Delta, PackedLogprob, Prompt, Request
from forerun.server.service import Service

_Decoder = codecs.getincrementaldecoder("utf-8")


class TextBody(CompletionFields):
    refused: ClassVar[Refusals] = {"add_special_tokens": (True,)}

    prompt: str | ListOf[str] | ListOf[StrictInt] | ListOf[ListOf[StrictInt]]
    suffix: str = Field("", description="The text after the answer, for a model that fills in the middle.")
    max_tokens: int = aliased(
        16, "max_tokens", "max_completion_tokens", "n_predict", ge=-1, description="-1 has no limit."
    )
    logprobs: StrictBool | NonNegativeInt = False
    echo: bool = False
    best_of: int | None = Field(None, description="Only as many as n.")

    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given


def complete(service: Service, body: TextBody) -> PendingReply:
    if body.best_of not in (None, 1, body.n):
        message = "best_of is not supported; leave it out, or ask for n answers and choose"
        raise ApiError(400, message, "best_of", "unsupported_parameter")
    top = None if body.logprobs is False else int(body.logprobs)
    request = body.request(body.prompts(), body.max_tokens, top, echo=body.echo)
    job = service.prepare(_before_suffix(service, request, body.suffix) if body.suffix else request)
    return PendingReply(job, TextWriter(service, job, body), body.stream)


def _before_suffix(service: Service, request: Request, suffix: str) -> Request:
    infill = Infill(service.engine.tokenizer, service.name)
    prefixes = [prompt for prompt in request.prompts if isinstance(prompt, str)]
    if request.echo or len(prefixes) < len(request.prompts):
        raise ApiError(400, "suffix needs a prompt of text, and no echo", "suffix", "invalid_value")
    at_most(len(prefixes), service.limits.answers, "the count of prompts", "prompt")
    prompts = [service.engine.encode_with(partial(infill.encode, prefix, suffix)) for prefix in prefixes]
    return replace(request, prompts=prompts, params=infill.ending(request.params))


class _Offsets:
    """Where each token begins in the text, in characters."""

    def __init__(self, start: int) -> None:
        self._at = start
        self._decoder = _Decoder(errors="replace")

    def advance(self, data: bytes) -> int:
        at = self._at
        self._at += len(self._decoder.decode(data))
        return max(at, 0)


class TextWriter(CompletionWriter):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, job: Job, body: TextBody) -> None:
        super().__init__(service, job, body)
        self._spelled = [spell(self._tokenizer, tokens) for tokens in job.prompts]
        self._texts = [
            given if isinstance(given, str) else spelled
            for given, spelled in zip(job.request.prompts, self._spelled, strict=True)
        ]
        self._offsets = [_Offsets(len(text)) for text in self._texts for _ in range(body.n)]

    def delta(self, delta: Delta) -> bytes:
        choice, tokens = self._stretch([delta], delta.answer), self._tokens(delta)
        if choice["text"] or choice["logprobs"] or tokens or delta.answer:
            return self._chunk(choice | tokens, delta.answer)
        return b""

    def _choice(self, answer: Answer) -> Json:
        return self._stretch(answer.deltas, answer)

    def _stretch(self, deltas: list[Delta], ended: Answer | None) -> Json:
        """A choice that holds these deltas, after the prompt if they are the first and it is echoed."""
        first = deltas[0]
        prompt, echo = first.index // self._body.n, self._job.request.echo and first.stats is not None
        text = "".join(part.text for delta in deltas for part in delta.parts if isinstance(part, Text))
        logprobs = None
        if self._job.params.logprobs is not None:
            entries = [entry for delta in deltas for entry in delta.logprobs or ()]
            offsets = [self._offsets[first.index].advance(self._shown(x.token_id)) for x in entries]
            tokens = [entry.token_id for entry in entries]
            scored: list[PackedLogprob | None] = [*entries]
            if echo:  # nothing predicts the first token
                scored = [None, *(first.prompt_logprobs or ()), *entries]
                tokens, offsets = self._job.prompts[prompt] + tokens, self._prompt_offsets(prompt) + offsets
            logprobs = {
                "tokens": [self._name(token) for token in tokens],
                "token_logprobs": [x and finite(x.logprob) for x in scored],
                "top_logprobs": lazy_list(lambda x: x and self._top(x), scored),
                "text_offset": offsets,
            }
        return {
            "index": first.index,
            "text": self._texts[prompt] + text if echo else text,
            "logprobs": logprobs,
            "finish_reason": ended.finish_reason if ended else None,
        }

    def _prompt_offsets(self, prompt: int) -> list[int]:
        tokens, text, spelled = self._job.prompts[prompt], self._texts[prompt], self._spelled[prompt]
        # What the tokenizer put in front, such as BOS, is no part of the text.
        offsets = _Offsets(len(text) - len(spelled) if spelled.endswith(text) else 0)
        return [offsets.advance(self._tokenizer.token_bytes(token)) for token in tokens]

    def _top(self, entry: PackedLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token_id, entry.logprob)):
            top.setdefault(self._name(token), finite(logprob))  # two tokens may be spelled alike
        return top

    def _shown(self, token: int) -> bytes:
        return b"" if self._tokenizer.is_control(token) else self._tokenizer.token_bytes(token)

    def _name(self, token: int) -> str:
        return token_text(self._tokenizer.token_bytes(token))
