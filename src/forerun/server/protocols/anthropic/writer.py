"""An answer as an Anthropic message: numbered blocks, whole or as events."""

import base64
import secrets
from collections.abc import Iterable, Iterator
from itertools import chain

from forerun.chat import CallArguments, CallEnd, CallStart, Reasoning, Text
from forerun.chat.transcript import arguments_object
from forerun.server.endpoint import Writer, sse
from forerun.server.errors import ApiError, Overflow
from forerun.server.job import Job
from forerun.server.parsing import Json
from forerun.server.request import Answer, Delta, Part

_SIGNATURE = "forerun.1."
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    message = error.message
    if isinstance(error, Overflow):  # agents match these very words, and then compact their history
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.context} maximum"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def sign(hidden: str) -> str:
    """Clients send a signature back untouched, so it can carry thinking that they asked not to see."""
    return _SIGNATURE + base64.b64encode(hidden.encode()).decode()


def unsign(signature: object) -> str:
    """The thinking that a signature carries. Another server's carries none."""
    if not isinstance(signature, str) or not signature.startswith(_SIGNATURE):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise ApiError(400, "a thinking block's signature is damaged; send it back as it came") from None


class MessageWriter(Writer):
    """It has no opening: message_start waits to learn how much of the prompt was cached."""

    def __init__(self, job: Job, model: str, hide_thinking: bool) -> None:
        self._job = job
        self._id = f"msg_{secrets.token_hex(12)}"
        self._model = model
        self._hide_thinking = hide_thinking
        self._started = False
        self._blocks: list[Json] = []
        self._open: str | None = None  # the last block's type, until it is closed
        self._texts: list[str] = []  # and what it holds so far

    def heartbeat(self) -> bytes:
        return _encode([*self._start(cached=0), {"type": "ping"}])

    def delta(self, delta: Delta) -> bytes:
        start = self._start(delta.stats.cached_tokens) if delta.stats else ()
        return _encode(start) + _encode(self._read(delta.parts))

    def closing(self, answers: list[Answer]) -> bytes:
        [answer] = answers
        last = {"type": "message_delta", "delta": _ending(answer), "usage": self._final_usage(answer)}
        return _encode([*self._close(), last, {"type": "message_stop"}])

    def failure(self, error: ApiError) -> bytes:
        return sse(error_body(error), "error")

    def whole(self, answers: list[Answer]) -> Json:
        [answer] = answers
        for _ in chain(self._read(answer.parts), self._close()):
            pass
        # This protocol cannot mark a call as unfinished, so one that is must not appear.
        content = [block for block in self._blocks if block.get("input", {}) is not None]
        return self._message(self._final_usage(answer)) | {"content": content} | _ending(answer)

    def _start(self, cached: int) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message(self._usage(cached, 0))}

    def _read(self, parts: Iterable[Part]) -> Iterator[Json]:
        for part in parts:
            match part:
                case Text(text):
                    if self._open != "text":
                        yield from self._begin({"type": "text", "text": ""})
                    yield self._add(text, "text_delta", "text")
                case Reasoning(text):
                    if self._open != "thinking":
                        yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
                    event = self._add(text, "thinking_delta", "thinking")
                    if not self._hide_thinking:
                        yield event
                case CallStart(index, name):
                    call = "toolu_" + self._job.call_id(0, index).removeprefix("call_")
                    yield from self._begin({"type": "tool_use", "id": call, "name": name, "input": {}})
                case CallArguments(_, text):
                    yield self._add(text, "input_json_delta", "partial_json")
                case CallEnd(_, complete):
                    self._blocks[-1]["input"] = arguments_object("".join(self._texts)) if complete else None
                    yield from self._close()

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._open, self._texts = block["type"], []
        self._blocks.append(dict(block))
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _add(self, text: str, kind: str, field: str) -> Json:
        self._texts.append(text)
        delta = {"type": kind, field: text}
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open is None:
            return
        block, text = self._blocks[-1], "".join(self._texts)
        if self._open == "text":
            block["text"] = text
        elif self._open == "thinking":
            shown, hidden = ("", text) if self._hide_thinking else (text, "")
            block.update(thinking=shown, signature=sign(hidden))
            yield self._add(block["signature"], "signature_delta", "signature")
        self._open = None
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _message(self, usage: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _usage(self, cached: int, generated: int) -> Json:
        return {
            "input_tokens": len(self._job.prompts[0]) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": generated,
        }

    def _final_usage(self, answer: Answer) -> Json:
        usage = self._usage(answer.output.stats.cached_tokens, len(answer.output.token_ids))
        return usage | {"output_tokens_details": {"thinking_tokens": answer.reasoning_tokens}}


def _ending(answer: Answer) -> Json:
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(answer.finish_reason)
    if reason is None and answer.stop is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop}
    return {"stop_reason": reason or "end_turn", "stop_sequence": None}


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join([sse(event, event["type"]) for event in events])
