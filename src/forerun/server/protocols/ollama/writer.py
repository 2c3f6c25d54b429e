"""An answer as Ollama spells it: one JSON object, or a line of JSON for each token."""

from collections.abc import Sequence
from datetime import datetime, timezone
from time import perf_counter, time
from typing import Protocol

from forerun.chat import CallArguments, CallEnd, CallStart, Reasoning, Text
from forerun.chat.transcript import arguments_object
from forerun.server.endpoint import Writer, ndjson
from forerun.server.errors import ApiError
from forerun.server.job import Job
from forerun.server.parsing import Json
from forerun.server.protocols.spelling import logprob_entries
from forerun.server.request import Answer, Delta, PackedLogprob, Part
from forerun.server.service import Service


def error_body(error: ApiError) -> Json:
    return {"error": error.message}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def durations(service: Service) -> Json:
    """Of the request so far."""
    return {
        "total_duration": _nanoseconds(perf_counter() - service.started),
        "load_duration": _nanoseconds(service.waited),
    }


def chat_line(model: str, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
    message = {"role": "assistant", "content": text} | _present(thinking=thinking, tool_calls=calls)
    return {"model": model, "created_at": timestamp(time()), "message": message, "done": False}


def generate_line(model: str, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
    said = {"response": text} | _present(thinking=thinking, tool_calls=calls)
    return {"model": model, "created_at": timestamp(time()), **said, "done": False}


class LineMaker(Protocol):
    def __call__(
        self, model: str, text: str = "", thinking: str = "", calls: Sequence[Json] = ()
    ) -> Json: ...


class OllamaWriter(Writer):
    """`model` is the name that the request used. `dropped` is added to the last line.

    With `context`, the last line has the tokens from which a later request can go on.
    """

    def __init__(
        self, service: Service, job: Job, line: LineMaker, model: str, dropped: Json, context: bool = False
    ) -> None:
        self._service, self._job, self._line, self._model = service, job, line, model
        self._dropped, self._context = dropped, context
        self._sent = 0  # characters of the answer's text
        self._made = 0  # calls
        self._name = ""  # of the call that is being read
        self._arguments: list[str] = []

    def heartbeat(self) -> bytes:
        return ndjson(self._line(self._model))  # clients take an empty line for broken JSON

    def delta(self, delta: Delta) -> bytes:
        text = "".join(part.text for part in delta.parts if isinstance(part, Text))
        thinking = "".join(part.text for part in delta.parts if isinstance(part, Reasoning))
        if delta.answer:
            text = delta.answer.text[self._sent :]  # with a call that ran out of tokens, as it was written
        self._sent += len(text)
        calls, logprobs = self._calls(delta.parts), self._logprobs(delta.logprobs or [], delta.answer)
        if not (text or thinking or calls or logprobs):
            return b""
        return ndjson(self._line(self._model, text, thinking, calls) | logprobs)

    def closing(self, answers: list[Answer]) -> bytes:
        [answer] = answers
        return ndjson(self._line(self._model) | self._summary(answer))

    def failure(self, error: ApiError) -> bytes:
        return ndjson(error_body(error))

    def whole(self, answers: list[Answer]) -> Json:
        [answer] = answers
        line = self._line(self._model, answer.text, answer.reasoning, self._calls(answer.parts))
        return line | self._summary(answer) | self._logprobs(answer.logprobs, answer)

    def _calls(self, parts: Sequence[Part]) -> list[Json]:
        """Those that these parts complete. The protocol has no form for a part of a call."""
        calls = []
        for part in parts:
            match part:
                case CallStart(_, name):
                    self._name, self._arguments = name, []
                case CallArguments(_, text):
                    self._arguments.append(text)
                case CallEnd(index, True):
                    arguments = arguments_object("".join(self._arguments))
                    function = {"index": self._made, "name": self._name, "arguments": arguments}
                    calls.append({"id": self._job.call_id(0, index), "function": function})
                    self._made += 1
        return calls

    def _logprobs(self, entries: list[PackedLogprob], answer: Answer | None) -> Json:
        if answer and isinstance(answer.output.stopped_by, int):
            entries = entries[:-1]  # Ollama leaves the end token out
        return {"logprobs": logprob_entries(self._service.tokenizer, entries)} if entries else {}

    def _summary(self, answer: Answer) -> Json:
        output, [prompt] = answer.output, self._job.prompts
        return {
            "done": True,
            "done_reason": output.finish_reason,
            **({"context": [*prompt, *output.token_ids]} if self._context else {}),
            **durations(self._service),
            "prompt_eval_count": len(prompt),
            "prompt_eval_duration": _nanoseconds(output.stats.prefill_seconds),
            "eval_count": len(output.token_ids),
            "eval_duration": _nanoseconds(output.stats.decode_seconds),
            **_present(**self._dropped),
        }


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by it


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
