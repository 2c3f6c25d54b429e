"""The Python API: a thin client of the engine and of the chat layer."""

import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from forerun.arguments import own_work, public, reading
from forerun.chat import Chat
from forerun.chat.keywords import ChatKeywords, checked
from forerun.chat.question import Question
from forerun.engine import Encoder, Engine, open_engine
from forerun.engine.engine import Prompt
from forerun.engine.request import Extras
from forerun.engine.results import Output, Piece
from forerun.errors import ForerunError
from forerun.models import wrong_task
from forerun.options import Options
from forerun.sampling.params import SamplingParams, check_tokens

if TYPE_CHECKING:
    from typing_extensions import Unpack

Messages = Sequence[Mapping[str, Any]]
Progress = bool | Callable[[int, int], object]  # a bar, or a function of how many are done, and of how many

_T = TypeVar("_T")
_Params = SamplingParams | None
_Request = tuple[Prompt, _Params, Extras]
_Variables = Mapping[str, Any] | None


@public
class LLM:
    """A loaded model. Any thread may call it, and calls that overlap share batches.

    `model` is a hub name, a folder of safetensors or a GGUF file. The options are listed in docs/flags.md.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        with reading("LLM"):
            settings = Options.from_keywords(options)
        self._engine = open_engine(model, settings)
        self._source, self._opening = model, threading.Lock()
        self._writer = (self._engine, Chat(self._engine)) if isinstance(self._engine, Engine) else None

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return (self._writer[0] if self._writer else self._engine).context

    def generate(self, prompt: Prompt, params: _Params = None) -> Output:
        """Continues text or token ids, with no chat template."""
        return self.generate_many([prompt], params)[0]

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: _Params | Sequence[SamplingParams] = None,
        *,
        progress: Progress = False,
    ) -> list[Output]:
        """Continues several prompts in shared batches. `params` serves them all, or is one for each."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ForerunError("generate_many takes a list of prompts; for one prompt, call generate")
        return self._all([(x, own, Extras()) for x, own in _paired(prompts, params, "prompts")], progress)

    def chat(
        self,
        messages: Messages,
        params: _Params = None,
        *,
        chat_template_kwargs: _Variables = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> Output:
        """Answers a conversation, through the model's chat template.

        The keywords are `tools`, `tool_choice`, `parallel_tool_calls`, `thinking`, `thinking_budget` and
        `continue_final_message`. With any of them, `text` is the answer alone, as the server gives it. With
        none, it is all that the model wrote, its reasoning included.

        A message's content may be a list of texts and pictures. A picture is a `pathlib.Path`, a file's bytes
        or a Pillow image, or a part such as `{"type": "image", "image": "cat.jpg"}`.
        """
        question = self._chat.ask(messages, params, chat_template_kwargs, keywords)
        return own_work(question.output, self._all([question.request])[0])

    def chat_many(
        self,
        conversations: Iterable[Messages],
        params: _Params | Sequence[SamplingParams] = None,
        *,
        progress: Progress = False,
        chat_template_kwargs: _Variables = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> list[Output]:
        """Answers several conversations in shared batches, each as `chat` would."""
        if not isinstance(conversations, Iterable) or _is_conversation(conversations):
            raise ForerunError("chat_many takes a list of conversations; for one conversation, call chat")
        chat, given, questions = self._chat, checked(keywords), []
        for index, (messages, own) in enumerate(_paired(conversations, params, "conversations")):
            try:
                questions.append(chat.ask(messages, own, chat_template_kwargs, given))
            except ForerunError as error:
                error.args = (f"conversation {index}: {error}",)
                raise
        outputs = self._all([question.request for question in questions], progress)
        return [own_work(asked.output, output) for asked, output in zip(questions, outputs, strict=True)]

    def stream(
        self,
        prompt: Prompt | Messages,
        params: _Params = None,
        *,
        chat_template_kwargs: _Variables = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> Generator[Piece, None, None]:
        """Yields the answer to text, ids or messages as it comes. Closing the iterator cancels it."""
        if not _is_conversation(prompt, chat_template_kwargs, keywords):
            return self._generator.stream(cast(Prompt, prompt), params)
        question = self._chat.ask(cast(Messages, prompt), params, chat_template_kwargs, keywords)
        return question.pieces(self._generator.stream(*question.request))

    async def agenerate(self, prompt: Prompt, params: _Params = None) -> Output:
        """As `generate`. Cancelling the task stops the work."""
        return await self._awaited((prompt, params, Extras()))

    async def achat(
        self,
        messages: Messages,
        params: _Params = None,
        *,
        chat_template_kwargs: _Variables = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> Output:
        """As `chat`. Cancelling the task stops the work."""
        question = await self._asked(messages, params, chat_template_kwargs, keywords)
        return await _off_loop(partial(own_work, question.output, await self._awaited(question.request)))

    async def astream(
        self,
        prompt: Prompt | Messages,
        params: _Params = None,
        *,
        chat_template_kwargs: _Variables = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> AsyncGenerator[Piece, None]:
        """As `stream`, for `async for`. Cancelling the task, or closing the iterator, stops the work."""
        question: Question | None = None
        if _is_conversation(prompt, chat_template_kwargs, keywords):
            question = await self._asked(cast(Messages, prompt), params, chat_template_kwargs, keywords)
        tokens, params, extras = question.request if question else (cast(Prompt, prompt), params, Extras())
        async with aclosing(await self._results((tokens, params, replace(extras, stream=True)))) as pieces:
            async for piece in pieces:
                yield own_work(question.piece, piece) if question else piece

    def score(self, text: Prompt) -> list[float]:
        """The log-probability of each token after the first."""
        return self._generator.score(text)

    def embed(
        self,
        texts: Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """A vector for each text, as an array of shape [texts, width]."""
        return (
            self._encoder("embed")
            .embed(
                texts, prompt_name=prompt_name, dimensions=dimensions, normalize=normalize, truncate=truncate
            )
            .vectors
        )

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """A score for each document, in their order. The higher, the better it answers the query."""
        return self._encoder("rerank").rerank(query, documents, truncate=truncate).scores

    def tokenize(
        self,
        prompt: str | Messages,
        *,
        add_special: bool = False,
        chat_template_kwargs: _Variables = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> list[int]:
        """The ids of a text, or of the prompt that `chat` makes of messages, however long it is.

        With `add_special`, a text also gets the tokens that `generate` adds to it, such as BOS.
        """
        if _is_conversation(prompt, chat_template_kwargs, keywords):
            return self._chat.tokenize(cast(Messages, prompt), chat_template_kwargs, keywords)
        if not isinstance(prompt, str):
            raise ForerunError(f"tokenize takes one text or a list of messages, not {prompt!r:.80}")
        tokenizer = self._engine.tokenizer
        return tokenizer.encode(prompt) if add_special else tokenizer.encode_bare(prompt)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text that the ids spell, control tokens included."""
        if isinstance(token_ids, bytes) or not isinstance(token_ids, Iterable):
            raise ForerunError(f"detokenize takes a list of token ids, not {type(token_ids).__name__}")
        tokenizer = self._engine.tokenizer

        def spelled(tokens: list[int]) -> str:
            return b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")

        added = spelled(tokenizer.encode_bare("a")).removesuffix("a")  # SentencePiece's leading space
        return spelled(check_tokens("the list", token_ids, self._engine.vocabulary)).removeprefix(added)

    def close(self) -> None:
        """Frees the model's memory, threads and processes. Running calls fail, and so do later ones."""
        own_work(self._engine.close)
        if self._writer and self._writer[0] is not self._engine:
            own_work(self._writer[0].close)

    @property
    def _generator(self) -> Engine:
        return self._opened()[0]

    @property
    def _chat(self) -> Chat:
        return self._opened()[1]

    def _opened(self) -> tuple[Engine, Chat]:
        """A reranker that answers yes or no is a language model too, and is loaded as one on demand."""
        if self._writer is None:
            encoder = cast(Encoder, self._engine)
            if not encoder.also_generates:
                raise wrong_task(encoder.name, encoder.task, "generate")
            if failure := encoder.status().failure:
                raise ForerunError(failure)
            with self._opening:
                if self._writer is None:
                    engine = own_work(Engine, self._source, encoder.options)
                    self._writer = engine, own_work(Chat, engine)
        return self._writer

    def _encoder(self, task: str) -> Encoder:
        if not isinstance(self._engine, Encoder):
            raise wrong_task(self._engine.name, "generate", task)
        return self._engine

    def _all(self, requests: Sequence[_Request], progress: Progress = False) -> list[Output]:
        outputs: dict[int, Output] = {}
        with closing(self._generator.as_completed(requests)) as done, _reporting(progress) as report:
            report(0, len(requests))
            for index, output in done:
                outputs[index] = output
                report(len(outputs), len(requests))
        return [outputs[index] for index in range(len(requests))]

    async def _asked(
        self, messages: Messages, params: _Params, variables: _Variables, keywords: Mapping[str, Any]
    ) -> Question:
        return await _off_loop(lambda: self._chat.ask(messages, params, variables, keywords))

    async def _results(self, request: _Request) -> AsyncGenerator[Any, None]:
        from forerun.engine.awaiting import results

        return results(await _off_loop(lambda: self._generator.prepare(*request)))

    async def _awaited(self, request: _Request) -> Output:
        [output] = [output async for output in await self._results(request)]
        return cast(Output, output)


async def _off_loop(call: Callable[[], _T]) -> _T:
    import asyncio  # a program that never awaits does not pay for it

    return await asyncio.to_thread(call)


def _is_conversation(
    prompt: object, variables: _Variables = None, keywords: Mapping[str, Any] | None = None
) -> bool:
    """Any other prompt is refused if it comes with a chat's arguments."""
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        return True
    if names := ["chat_template_kwargs"] if variables else list(checked(keywords or {})):
        raise ForerunError(f"{', '.join(names)} only apply to messages, and this prompt has no chat template")
    return False


def _paired(
    items: Iterable[_T], params: _Params | Sequence[SamplingParams], noun: str
) -> list[tuple[_T, _Params]]:
    items = list(items)
    each = list(params) if isinstance(params, Sequence) else [params] * len(items)
    if len(each) != len(items):
        raise ForerunError(f"there are {len(items)} {noun} and {len(each)} params; give one, or one each")
    return list(zip(items, each, strict=True))


@contextmanager
def _reporting(progress: Progress) -> Iterator[Callable[[int, int], object]]:
    if callable(progress):
        yield progress
    elif not progress:
        yield lambda done, total: None
    else:
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
        )
        # Redrawn only as answers end, since a thread of its own would take time from the engine.
        with bars.Progress(
            *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False
        ) as bar:
            task = bar.add_task("")
            yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
