"""What OpenAI's chat and text completions share: fields, errors, usage, and the frame of a reply."""

import secrets
import time
from abc import abstractmethod
from typing import Any, Literal

from pydantic import Field

from forerun.engine.results import Output
from forerun.server.endpoint import Writer, sse
from forerun.server.errors import ApiError, Overflow
from forerun.server.job import Job
from forerun.server.parsing import Body, Json, ListOf, Schema, aliased
from forerun.server.protocols.sampled import Sampled
from forerun.server.protocols.timings import timings
from forerun.server.request import Answer, Delta, Prompt, Request
from forerun.server.service import Service

DONE = b"data: [DONE]\n\n"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    message = error.message
    if isinstance(error, Overflow):
        message = (
            f"This model's maximum context length is {error.context} tokens. However, your messages resulted "
            f"in {error.prompt_tokens} tokens. Please reduce the length of the messages."
        )
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


class StreamOptions(Body):
    include_usage: bool = False


class TextPart(Body):
    type: Literal["text"] = "text"
    text: str


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | ListOf[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(x.text for x in self.content)


class NamedSchema(Body):
    name: str | None = None
    value: Schema | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    value: Schema | None = Field(
        default=None, alias="schema", description="llama-server's place for the schema."
    )

    def params(self) -> Json:
        if self.type == "text":
            return {}
        schema = self.json_schema.value if self.json_schema else self.value
        if schema is None and self.type == "json_schema":
            name = "response_format.json_schema.schema"
            raise ApiError(400, f"{name} is required", name, "missing_required_parameter")
        if self.type == "json_object" and not schema:
            return {"json_mode": True}
        return {"json_schema": schema, "strict_schema": bool(self.json_schema and self.json_schema.strict)}


class CompletionFields(Sampled):
    model: str | None = Field(None, description="A server of one model answers to any name.")
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    prediction: Prediction | None = None
    return_token_ids: bool = Field(False, description="Adds `token_ids` to each choice.")
    return_guesses: bool = Field(False, description="Adds `token_ids` and `guessed_by` to each choice.")
    timings: bool = aliased(
        False, "timings", "timings_per_token", description="Adds `timings` and `seed` to the reply."
    )

    def request(self, prompts: list[Prompt], max_tokens: int | None, top: int | None, **more: Any) -> Request:
        structure = self.response_format.params()
        if "json_schema" in structure and self.json_schema not in (None, structure["json_schema"]):
            raise ApiError(400, "give response_format or json_schema, not both", "response_format")
        settings = {
            "max_tokens": None if max_tokens == -1 else max_tokens,
            "logprobs": top,
            "prediction": self.prediction.text if self.prediction else None,
        }
        return self.to_request(prompts, settings | structure, n=self.n, **more)


class CompletionWriter(Writer):
    prefix: str  # of the id
    whole_kind: str
    chunk_kind: str

    def __init__(self, service: Service, job: Job, body: CompletionFields) -> None:
        self._tokenizer, self._job, self._body = service.tokenizer, job, body
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": service.name,
        }

    @abstractmethod
    def _choice(self, answer: Answer) -> Json: ...

    def closing(self, answers: list[Answer]) -> bytes:
        if not self._body.stream_options.include_usage:
            return DONE
        return sse({**self._head, "choices": [], "usage": self._usage(answers)}) + DONE

    def failure(self, error: ApiError) -> bytes:
        return sse(error_body(error)) + DONE

    def whole(self, answers: list[Answer]) -> Json:
        choices = [self._choice(answer) | self._tokens(answer.output) for answer in answers]
        reply = {**self._head, "choices": choices, "usage": self._usage(answers)}
        return reply | self._timings(answers[0].output)

    def _chunk(self, choice: Json, ended: Answer | None = None) -> bytes:
        chunk = {**self._head, "choices": [choice]}
        if self._body.stream_options.include_usage:
            chunk["usage"] = None
        return sse(chunk | self._timings(ended.output) if ended else chunk)

    def _tokens(self, source: Delta | Output) -> Json:
        if self._body.return_guesses:
            return {"token_ids": source.token_ids, "guessed_by": source.guessed_by}
        return {"token_ids": source.token_ids} if self._body.return_token_ids else {}

    def _timings(self, output: Output) -> Json:
        if not self._body.timings:
            return {}
        undrafted = {"draft_n": 0, "draft_n_accepted": 0}
        return {"timings": undrafted | timings(output.stats, len(output.token_ids)), "seed": output.seed}

    def _usage(self, answers: list[Answer]) -> Json:
        stats = [answer.output.stats for answer in answers]
        prompts = stats[:: self._body.n]  # each counts once
        prompt = sum(x.prompt_tokens for x in prompts)
        generated = sum(len(answer.output.token_ids) for answer in answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(answer.reasoning_tokens for answer in answers),
                "accepted_prediction_tokens": sum(x.prediction_accepted for x in stats),
                "rejected_prediction_tokens": sum(x.prediction_rejected for x in stats),
            },
        }
