"""OpenAI's /v1/chat/completions: the reply."""

from forerun.chat import CallArguments, CallEnd, CallStart, Reasoning, Text, tool_call
from forerun.server.parsing import Json
from forerun.server.protocols.openai.shapes import CompletionWriter
from forerun.server.protocols.spelling import logprob_entries
from forerun.server.request import Answer, Delta, PackedLogprob


class ChatWriter(CompletionWriter):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> bytes:
        role = {"role": "assistant", "content": ""}
        return b"".join(self._chunk(_change(index, role)) for index in range(self._job.count))

    def delta(self, delta: Delta) -> bytes:
        change, tokens = self._difference(delta), self._tokens(delta)
        logprobs = self._logprobs(delta.logprobs)
        data = b""
        if change or (delta.token_ids and (tokens or logprobs)):
            data = self._chunk(_change(delta.index, change, logprobs) | tokens)
        if answer := delta.answer:
            data += self._chunk(_change(delta.index, {}, None, answer.finish_reason), answer)
        return data

    def _difference(self, delta: Delta) -> Json:
        change: Json = {}
        calls: dict[int, Json] = {}
        for part in delta.parts:
            if isinstance(part, Text | Reasoning):
                field = "content" if isinstance(part, Text) else "reasoning_content"
                change[field] = change.get(field, "") + part.text
            elif isinstance(part, CallStart):
                call = self._call(delta.index, part.index, part.name, "")
                calls[part.index] = {"index": part.index, **call}
            elif isinstance(part, CallArguments):
                call = calls.setdefault(part.index, {"index": part.index, "function": {"arguments": ""}})
                call["function"]["arguments"] += part.text
        return change | {"tool_calls": list(calls.values())} if calls else change

    def _choice(self, answer: Answer) -> Json:
        content = answer.text or (None if answer.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            numbers = [part.index for part in answer.parts if isinstance(part, CallEnd) and part.complete]
            message["tool_calls"] = [
                self._call(answer.index, number, call.name, call.arguments)
                for number, call in zip(numbers, answer.calls, strict=True)
            ]
        logprobs, reason = self._logprobs(answer.logprobs), answer.finish_reason
        return {"index": answer.index, "message": message, "logprobs": logprobs, "finish_reason": reason}

    def _call(self, answer: int, number: int, name: str, arguments: str) -> Json:
        return tool_call(self._job.call_id(answer, number), name, arguments)

    def _logprobs(self, entries: list[PackedLogprob] | None) -> Json | None:
        if entries is None or self._job.params.logprobs is None:
            return None
        return {"content": logprob_entries(self._tokenizer, entries), "refusal": None}


def _change(index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
