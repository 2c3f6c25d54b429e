"""An answer in the shape of llama-server's /completion."""

import math
from dataclasses import replace
from time import perf_counter
from typing import Any

from forerun.chat import Text
from forerun.engine.results import Stats
from forerun.server.endpoint import Writer, finite, sse
from forerun.server.errors import ApiError, Overflow
from forerun.server.job import Job
from forerun.server.lazy_json import lazy_list
from forerun.server.parsing import Json
from forerun.server.protocols.llamacpp.completion import CompletionBody, generation_settings
from forerun.server.protocols.spelling import spell
from forerun.server.protocols.timings import timings
from forerun.server.request import Answer, Delta, PackedLogprob
from forerun.server.service import Service

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "unavailable_error",
    500: "server_error",
    503: "unavailable_error",
}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    body = {"code": error.status, "message": error.message, "type": kind}
    if isinstance(error, Overflow):  # clients match these very words
        body |= {
            "message": f"request ({error.prompt_tokens} tokens) exceeds the available context size "
            f"({error.context} tokens), try increasing it",
            "type": "exceed_context_size_error",
            "n_prompt_tokens": error.prompt_tokens,
            "n_ctx": error.context,
        }
    return {"error": body}


class LlamaServerWriter(Writer):
    def __init__(self, service: Service, job: Job, body: CompletionBody) -> None:
        self._service, self._job, self._body = service, job, body
        asked = {"stream": body.stream, "preserved_tokens": body.preserved_tokens}
        self._settings = generation_settings(job.params) | asked
        self._counts = [0] * job.count
        self._began = perf_counter()
        self._firsts: dict[int, tuple[Stats, float]] = {}  # at each answer's first token

    def delta(self, delta: Delta) -> bytes:
        text = "".join([part.text for part in delta.parts if isinstance(part, Text)])
        self._counts[delta.index] += len(delta.token_ids)
        events = b""
        if text or delta.token_ids:
            chunk = {
                "index": delta.index,
                "content": text,
                "tokens": delta.token_ids,
                "stop": False,
                "id_slot": -1,
                "tokens_predicted": self._counts[delta.index],
                "tokens_evaluated": len(self._prompt(delta.index)),
            }
            if self._body.timings_per_token:
                chunk["timings"] = self._timings_so_far(delta)
            events = sse(chunk | self._probabilities(delta.logprobs))
        if delta.answer:
            events += sse(self._select(self._summary(delta.answer)))
        return events

    def failure(self, error: ApiError) -> bytes:
        return sse(error_body(error))

    def whole(self, answers: list[Answer]) -> Json | list[Json]:
        replies = []
        for answer in answers:
            tokens = answer.output.token_ids if self._body.return_tokens else []
            reply = self._summary(answer) | {"content": answer.text, "tokens": tokens}
            replies.append(self._select(reply | self._probabilities(answer.logprobs)))
        return replies if len(replies) > 1 else replies[0]

    def _timings_so_far(self, delta: Delta) -> dict[str, float]:
        if delta.stats:
            self._firsts[delta.index] = delta.stats, perf_counter()
        stats, since = self._firsts[delta.index]
        # By this loop's clock: the engine's figures are final only when the answer is.
        prefill, decode = since - self._began, perf_counter() - since
        stats = replace(stats, prefill_seconds=prefill, decode_seconds=decode, drafted=0)
        return timings(stats, self._counts[delta.index])

    def _prompt(self, index: int) -> list[int]:
        return self._job.prompts[index // self._job.request.n]

    def _summary(self, answer: Answer) -> Json:
        prompt, generated = self._prompt(answer.index), len(answer.output.token_ids)
        cut = answer.finish_reason == "length"
        return {
            "index": answer.index,
            "content": "",
            "tokens": [],
            "id_slot": 0,
            "stop": True,
            "model": self._service.name,
            "tokens_predicted": generated,
            "tokens_evaluated": len(prompt),
            "generation_settings": self._settings | {"seed": answer.output.seed},  # a prompt's own
            "prompt": spell(self._service.tokenizer, prompt),
            "has_new_line": "\n" in answer.text + (answer.stop or ""),
            "truncated": cut and len(prompt) + generated >= self._service.context,
            "stop_type": "limit" if cut else "word" if answer.stop else "eos",
            "stopping_word": answer.stop or "",
            # Those now held; cache_n is the reuse.
            "tokens_cached": len(prompt) + generated - 1 if generated else 0,
            "timings": timings(answer.output.stats, generated),
        }

    def _select(self, reply: Json) -> Json:
        if not self._body.response_fields:
            return reply
        chosen = {}
        for path in self._body.response_fields:
            value: Any = reply
            for key in path.split("/"):
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                chosen[path] = value
        return chosen

    def _probabilities(self, logprobs: list[PackedLogprob] | None) -> Json:
        if not logprobs:
            return {}
        top = "top_probs" if self._job.params.post_sampling_probs else "top_logprobs"

        def entry(each: PackedLogprob) -> Json:
            return self._entry(each.token_id, each.logprob) | {top: [self._entry(*x) for x in each.top]}

        return {"completion_probabilities": lazy_list(entry, logprobs)}

    def _entry(self, token: int, logprob: float) -> Json:
        tokenizer = self._service.tokenizer
        data = b"" if tokenizer.is_control(token) else tokenizer.token_bytes(token)
        # Part of a character is in `bytes` alone.
        entry = {"id": token, "token": data.decode(errors="ignore"), "bytes": list(data)}
        if self._job.params.post_sampling_probs:
            return entry | {"prob": min(math.exp(logprob), 1.0)}
        return entry | {"logprob": finite(logprob)}
