"""A model as every protocol sees it, with no HTTP."""

from dataclasses import fields, replace

from forerun.chat import ChatFormat, Conversation, Turn
from forerun.engine import Encoder, Engine
from forerun.engine.request import Extras
from forerun.errors import ContextOverflowError, ForerunError, UnavailableError
from forerun.host.entry import ModelEntry
from forerun.host.loaded import OpenModel
from forerun.load.picture_sources import PictureSources
from forerun.models import wrong_task
from forerun.sampling.params import SamplingParams, complete
from forerun.server.errors import ApiError, Overflow
from forerun.server.job import Job, check_limits
from forerun.server.limits import at_most
from forerun.server.log import RequestRecord
from forerun.server.request import Prompt, Request
from forerun.server.workload import Workload

_UNSET = {item.name: item.default for item in fields(SamplingParams)}
_FORMATS = ("json_mode", "json_schema", "regex", "grammar")


class NeedsGeneratorError(ApiError):
    """The model was loaded to rerank, and could be loaded to generate."""


class Service:
    """One for each request. Its methods block, and any thread may call them."""

    def __init__(
        self, opened: OpenModel, entry: ModelEntry, workload: Workload, record: RequestRecord
    ) -> None:
        self.model, self.entry, self.limits = opened.model, entry, workload.limits
        self.name, self.sampling = entry.name, entry.sampling
        self.started, self.waited = record.started, record.waited  # seconds of `perf_counter`
        self.context = self.model.context
        self.tokenizer = self.model.tokenizer
        self.vocabulary = self.model.vocabulary
        self._format = opened.format
        self._sources = PictureSources(hosts=self.limits.picture_hosts)

    @property
    def engine(self) -> Engine:
        if not isinstance(self.model, Engine):
            kind = NeedsGeneratorError if self.model.also_generates else ApiError
            raise kind(400, str(wrong_task(self.name, self.model.task, "generate")), "model")
        return self.model

    @property
    def encoder(self) -> Encoder:
        if not isinstance(self.model, Encoder):
            raise ApiError(400, str(wrong_task(self.name, "generate", "embed")), "model")
        return self.model

    @property
    def format(self) -> ChatFormat:
        if self.engine.chat_template is None or self._format is None:
            raise ApiError(400, f"{self.name} has no chat template; start the server with --chat-template")
        return self._format

    @property
    def sees(self) -> bool:
        return isinstance(self.model, Engine) and self.model.sees

    def defaults(self) -> SamplingParams:
        """What a request that states nothing runs with."""
        return complete(SamplingParams(**self.sampling), self.engine.sampling_defaults, self.vocabulary)

    def sighted(self, conversation: Conversation) -> Conversation:
        """With its pictures held to the server's rules. A user's are refused if the model reads none."""
        try:
            self.format.shows_pictures(conversation)
        except ForerunError as error:  # clients need not know where a file lies
            cause = str(error).replace(self.engine.name, self.name, 1)
            raise ApiError(503 if isinstance(error, UnavailableError) else 400, cause, "messages") from None
        return replace(conversation, sources=self._sources)

    def completed(self, conversation: Conversation) -> Conversation:
        """With the entry's system prompt, unless it has its own, and with the entry's first turns."""
        messages, first = list(conversation.messages), list(self.entry.messages)
        roles = [message.get("role") in ("system", "developer") for message in messages]
        opening = [*roles, False].index(False)
        if first and messages[opening : opening + len(first)] != first:
            messages[opening:opening] = first
        if self.entry.system and not any(roles):
            messages.insert(0, {"role": "system", "content": self.entry.system})
        return replace(self.sighted(conversation), messages=messages)

    def render(self, conversation: Conversation) -> str:
        return self.format.render(self.completed(conversation))

    def count(self, conversation: Conversation) -> int:
        """Its tokens, whether or not the context holds them."""
        return len(self.format.encode(self.completed(conversation)))

    def turn(self, conversation: Conversation, request: Request) -> Turn:
        """The conversation as `prepare` would make it ready."""
        return self.format.prepare(self.completed(conversation), self._params(request), self.context)

    def prepare(self, request: Request) -> Job:
        if not request.prompts:
            raise ApiError(400, "the prompt is empty; give at least one token", "prompt")
        request = replace(request, params=self._params(request))
        check_limits(request, self.limits)
        fitted = [self._fitting(prompt, request) for prompt in request.prompts]
        prompts, turns = [tokens for tokens, _ in fitted], [turn for _, turn in fitted]
        if request.echo and request.params.logprobs is not None:
            entries = sum(map(len, prompts)) * request.n * (request.params.logprobs + 1)
            at_most(entries, self.limits.echoed, "the count of echoed log-probabilities", "echo")
        work = [
            self.engine.prepare(tokens, turn.params if turn else request.params, _extras(request, turn))
            for tokens, turn in zip(prompts, turns, strict=True)
        ]
        return Job(request, prompts, turns, work)

    def _params(self, request: Request) -> SamplingParams:
        """The request's own, over the entry's."""
        if not self.sampling:
            return request.params
        changed = {name for name, unset in _UNSET.items() if getattr(request.params, name) != unset}
        own = changed.union(request.stated, () if changed.isdisjoint(_FORMATS) else _FORMATS)
        return replace(request.params, **{name: x for name, x in self.sampling.items() if name not in own})

    def _fitting(self, prompt: Prompt, request: Request) -> tuple[list[int], Turn | None]:
        try:
            if not isinstance(prompt, Conversation | Turn):
                return self.engine.encode(prompt), None
            turn = prompt if isinstance(prompt, Turn) else self.turn(prompt, request)
            return self.engine.encode(turn.tokens), turn
        except ContextOverflowError as error:
            raise Overflow(error, "messages" if isinstance(prompt, Conversation) else "prompt") from None


def _extras(request: Request, turn: Turn | None) -> Extras:
    extras = Extras(
        stream=True,
        keep_logprobs=False,
        choices=request.n,
        prompt_logprobs=request.params.logprobs if request.echo else None,
        use_cache=request.cache_prompt and not request.cold_start,
        cold=request.cold_start,
        draft=request.speculate,
        keep_special=request.keep_special,
    )
    return turn.extras(extras, request.thinking_budget) if turn else extras
