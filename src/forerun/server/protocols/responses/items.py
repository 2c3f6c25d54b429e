"""A response's output items, each with the events that open, fill and close it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from forerun.chat.transcript import arguments_object
from forerun.load.tokenizer import Tokenizer
from forerun.server.parsing import Json
from forerun.server.protocols.responses.tools import Declared
from forerun.server.protocols.spelling import logprob_entries
from forerun.server.request import PackedLogprob


class Item(ABC):
    """`body` is the item as it stands. An event holds no object that changes later."""

    def __init__(self, index: int, body: Json) -> None:
        self.body = body | {"status": "in_progress"}
        self._index = index
        self._where = {"item_id": body["id"], "output_index": index}
        self._texts: list[str] = []

    @property
    def begun(self) -> bool:
        return bool(self._texts)

    def open(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.body}

    def add(self, text: str, logprobs: list[PackedLogprob]) -> Iterator[Json]:
        self._texts.append(text)
        yield from ()

    def close(self, complete: bool) -> Iterator[Json]:
        self.body = self.body | {"status": "completed" if complete else "incomplete"}
        yield from self._fill("".join(self._texts), complete)
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.body}

    @abstractmethod
    def _fill(self, text: str, complete: bool) -> Iterator[Json]:
        """Puts all that was added into `body`."""

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", **self._where, **fields}


class Thought(Item):
    def __init__(self, index: int, key: str) -> None:
        super().__init__(index, {"id": f"rs_{key}", "type": "reasoning", "summary": [], "content": []})

    def open(self) -> Iterator[Json]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""})

    def add(self, text: str, logprobs: list[PackedLogprob]) -> Iterator[Json]:
        self._texts.append(text)
        yield self._event("reasoning_text.delta", content_index=0, delta=text)

    def _fill(self, text: str, complete: bool) -> Iterator[Json]:
        [part] = self.body["content"] = [{"type": "reasoning_text", "text": text}]
        yield self._event("reasoning_text.done", content_index=0, text=text)
        yield self._event("content_part.done", content_index=0, part=part)


class OutputMessage(Item):
    def __init__(self, index: int, key: str, tokenizer: Tokenizer) -> None:
        super().__init__(index, {"id": f"msg_{key}", "type": "message", "role": "assistant", "content": []})
        self._tokenizer = tokenizer
        self._logprobs: list[PackedLogprob] = []  # the last events repeat them all

    def open(self) -> Iterator[Json]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=_output_text("", []))

    def add(self, text: str, logprobs: list[PackedLogprob]) -> Iterator[Json]:
        self._texts.append(text)
        self._logprobs += logprobs
        entries = logprob_entries(self._tokenizer, logprobs)
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=entries)

    def _fill(self, text: str, complete: bool) -> Iterator[Json]:
        entries = logprob_entries(self._tokenizer, self._logprobs)
        [part] = self.body["content"] = [_output_text(text, entries)]
        yield self._event("output_text.done", content_index=0, text=text, logprobs=entries)
        yield self._event("content_part.done", content_index=0, part=part)


class FunctionCall(Item):
    def add(self, text: str, logprobs: list[PackedLogprob]) -> Iterator[Json]:
        self._texts.append(text)
        yield self._event("function_call_arguments.delta", delta=text)

    def _fill(self, text: str, complete: bool) -> Iterator[Json]:
        self.body["arguments"] = text
        if complete:
            yield self._event("function_call_arguments.done", name=self.body["name"], arguments=text)


class CustomCall(Item):
    """Its input comes whole or not at all: half of a patch or a script could still be run."""

    def _fill(self, text: str, complete: bool) -> Iterator[Json]:
        if complete:
            match arguments_object(text):
                case {"input": str(unwrapped)}:
                    text = unwrapped
            self.body["input"] = text
            yield self._event("custom_tool_call_input.delta", delta=text)
            yield self._event("custom_tool_call_input.done", input=text)


class SearchCall(Item):
    def _fill(self, text: str, complete: bool) -> Iterator[Json]:
        self.body["arguments"] = arguments_object(text) if complete else {}
        yield from ()


def call_item(index: int, key: str, call: str, name: str, declared: Declared | None) -> Item:
    """The item for a call of `name`, which the model may have made up."""
    body = {"id": f"fc_{key}", "call_id": call, "name": declared.name if declared else name}
    if declared and declared.namespace:
        body["namespace"] = declared.namespace
    if declared is None or declared.kind == "function":
        return FunctionCall(index, body | {"type": "function_call", "arguments": ""})
    if declared.kind == "custom":
        return CustomCall(index, body | {"id": f"ctc_{key}", "type": "custom_tool_call", "input": ""})
    search = {"id": f"tsc_{key}", "type": "tool_search_call", "execution": "client", "arguments": {}}
    return SearchCall(index, search | {"call_id": call})


def _output_text(text: str, logprobs: Any) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
