"""How much of a long chat the model is shown: Ollama's `num_ctx`, `truncate`, `shift` and `num_keep`."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from forerun.chat import Conversation, trimmed
from forerun.chat.picture_parts import texts_in
from forerun.errors import ContextOverflowError, context_overflow
from forerun.host.details import details
from forerun.sampling.params import SamplingParams
from forerun.server.errors import ApiError
from forerun.server.protocols.ollama.bodies import Generating
from forerun.server.service import Service

_Messages = Sequence[Mapping[str, Any]]


class PromptWindow:
    """Ollama forgets the start of a text to go on with an answer. Here its room is set aside beforehand."""

    def __init__(self, service: Service, body: Generating) -> None:
        self._service, self._body = service, body
        self._asked = body.options.num_ctx
        self._size = min(self._asked or service.context, service.context)
        self._end = service.context if body.shift else self._size  # of the answer
        answer = min(body.most_tokens(service) or self._end, self._end // 4)
        self._room = min(self._size, self._end - answer)

    def latest_turns(self, conversation: Conversation) -> tuple[Conversation, int]:
        """What is left of it, and how many messages were dropped."""
        if not self._drops():
            return conversation, 0
        service, room = self._service, self._room
        whole = service.completed(conversation)
        if examples := service.entry.messages:  # these always stay: the service puts them back
            room -= len(service.format.encode(Conversation(messages=examples, continue_final=False)))
            whole = replace(whole, messages=[x for x in whole.messages if all(x is not y for y in examples)])
        kept = trimmed(service.format, whole, max(room, 1)).messages
        if len(kept) < len(whole.messages):
            kept = _steadied(whole.messages, kept)
        return replace(whole, messages=kept), len(whole.messages) - len(kept)

    def latest_tokens(self, earlier: list[int], new: int) -> list[int]:
        """Of an earlier exchange, before a prompt of `new` tokens. Half the room is freed at a time."""
        if not self._drops() or len(earlier) + new <= self._room:
            return earlier
        room, first = max(self._room - new, 0), self._body.options.num_keep
        head = room if first < 0 else min(first, room)
        return earlier[:head] + earlier[len(earlier) - (room - head) // 2 :]

    def bounded(self, params: SamplingParams, prompt: int) -> SamplingParams:
        """For a prompt of that many tokens. One over `num_ctx` is read whole, if the request allows that."""
        if prompt > (most := self._end if self._body.truncate else self._size):
            raise context_overflow(prompt, most)
        if self._end == self._service.context:
            return params
        return replace(params, max_tokens=min(params.max_tokens or self._end, self._end - prompt))

    def refusal(self, error: ContextOverflowError) -> ApiError:
        if self._falls_short():
            remedy = (
                f"num_ctx {self._asked} cannot enlarge a loaded model's context, so start the server with "
                f"a larger --context or --memory, or send num_ctx {self._size} to have old turns dropped"
            )
        elif error.context < self._service.context:
            remedy = "shorten it, or raise num_ctx"
        else:
            remedy = "shorten it"
        message = str(context_overflow(error.tokens, error.context, error.estimated, remedy))
        return ApiError(400, message, code="context_length_exceeded")

    def _drops(self) -> bool:
        return self._body.truncate and not self._falls_short()

    def _falls_short(self) -> bool:
        """Ollama would load the model again with more context, so the client expects nothing to be lost."""
        context = self._service.context
        return self._asked > context and details(self._service.entry).context > context


def _steadied(whole: _Messages, kept: _Messages) -> _Messages:
    """Drops up to a quarter more, as far as a round number of bytes from the conversation's start.

    The next few requests then begin with the same turn, and find their prefix in the cache.
    """
    sizes = (len("".join(texts_in(message["content"])).encode()) for message in whole)
    offsets = list(accumulate(sizes, initial=0))
    staying = set(map(id, kept))
    turns = [n for n, x in enumerate(whole) if x["role"] == "user" and id(x) in staying]
    if len(turns) < 2:
        return kept
    step = 1 << max((offsets[-1] - offsets[turns[0]]).bit_length() - 3, 0)
    goal = offsets[turns[0]] + -offsets[turns[0]] % step
    start = turns[bisect_right(turns, goal, key=offsets.__getitem__) - 1]
    return [x for x in whole[:start] if x["role"] in ("system", "developer")] + list(whole[start:])
