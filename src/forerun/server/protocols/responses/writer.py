"""An answer as an OpenAI response: whole, or as numbered events."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

from forerun.chat import CallArguments, CallEnd, CallStart, Reasoning, Text
from forerun.load.tokenizer import Tokenizer
from forerun.server.endpoint import sse
from forerun.server.errors import ApiError
from forerun.server.job import Job
from forerun.server.parsing import Json
from forerun.server.protocols.responses.items import Item, OutputMessage, Thought, call_item
from forerun.server.protocols.responses.tools import Toolbox
from forerun.server.request import Answer, Delta, PackedLogprob


class ResponseEvents:
    """The events that open and end any response, one that never runs too. `echo` is its settings."""

    def __init__(self, echo: Json) -> None:
        self._key = secrets.token_hex(12)
        self._head = {"id": f"resp_{self._key}", "object": "response", "created_at": int(time.time())} | echo
        self._numbers = itertools.count()
        self._items: list[Item] = []

    def opening(self) -> bytes:
        return self._report("created", self._response("in_progress")) + self.heartbeat()

    def heartbeat(self) -> bytes:
        """An event, because some clients' idle timers do not count comments."""
        return self._report("in_progress", self._response("in_progress"))

    def failure(self, error: ApiError) -> bytes:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        return self._report(
            "failed", self._response("failed", error={"code": code, "message": error.message})
        )

    def _response(self, status: str, **fields: Any) -> Json:
        empty = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._head | empty | {"status": status, "output": [item.body for item in self._items]} | fields

    def _report(self, kind: str, response: Json) -> bytes:
        return self._encode([{"type": f"response.{kind}", "response": response}])

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            [sse(each | {"sequence_number": next(self._numbers)}, each["type"]) for each in events]
        )


class ResponseWriter(ResponseEvents):
    def __init__(self, echo: Json, job: Job, toolbox: Toolbox, tokenizer: Tokenizer) -> None:
        super().__init__(echo)
        self._job = job
        self._toolbox = toolbox
        self._tokenizer = tokenizer
        self._open: Item | None = None
        self._unclaimed: list[PackedLogprob] = []  # of tokens whose text has not come out yet

    def delta(self, delta: Delta) -> bytes:
        return self._encode(self._read(delta))

    def closing(self, answers: list[Answer]) -> bytes:
        [answer] = answers
        events = self._encode(self._close(answer.finish_reason != "length"))
        response = self._finished(answer)
        return events + self._report(response["status"], response)

    def whole(self, answers: list[Answer]) -> Json:
        [answer] = answers
        complete = answer.finish_reason != "length"
        events = itertools.chain.from_iterable(map(self._read, answer.deltas))
        for _ in itertools.chain(events, self._close(complete)):
            pass
        return self._finished(answer)

    def _read(self, delta: Delta) -> Iterator[Json]:
        self._unclaimed += delta.logprobs or ()
        for part in delta.parts:
            key = f"{self._key}{len(self._items)}"
            match part:
                case Text() if not isinstance(self._open, OutputMessage):
                    yield from self._begin(OutputMessage(len(self._items), key, self._tokenizer))
                case Reasoning() if not isinstance(self._open, Thought):
                    yield from self._begin(Thought(len(self._items), key))
                case CallStart(index, name):
                    call, declared = self._job.call_id(0, index), self._toolbox.declared.get(name)
                    yield from self._begin(call_item(len(self._items), key, call, name, declared))
                case CallEnd(_, complete):
                    yield from self._close(complete)
            if isinstance(part, Text | Reasoning | CallArguments):
                yield from self._items[-1].add(
                    part.text, self._claim(part.text) if isinstance(part, Text) else []
                )
        if delta.parts and not isinstance(self._open, OutputMessage):
            self._unclaimed.clear()

    def _claim(self, text: str) -> list[PackedLogprob]:
        """The entries of the tokens that have just let `text` out, without those of tags before it."""
        waiting, self._unclaimed = self._unclaimed, []
        if not self._items[-1].begun:
            short = len(text.encode())
            for first in reversed(range(len(waiting))):
                short -= len(self._tokenizer.token_bytes(waiting[first].token_id))
                if short <= 0:
                    waiting = waiting[first:]
                    break
        return waiting

    def _begin(self, item: Item) -> Iterator[Json]:
        yield from self._close(True)
        self._open = item
        self._items.append(item)
        yield from item.open()

    def _close(self, complete: bool) -> Iterator[Json]:
        item, self._open = self._open, None
        if item:
            yield from item.close(complete)

    def _finished(self, answer: Answer) -> Json:
        prompt, generated = len(self._job.prompts[0]), len(answer.output.token_ids)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": answer.output.stats.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": prompt + generated,
        }
        if answer.finish_reason == "length":
            return self._response(
                "incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"}
            )
        return self._response("completed", usage=usage, completed_at=int(time.time()))
