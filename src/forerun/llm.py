"""The Python API: a thin client of the engine and of the chat layer."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, cast

from forerun.chat import Chat
from forerun.engine import Engine
from forerun.engine.engine import Prompt
from forerun.engine.results import Output, Piece
from forerun.errors import ForerunError
from forerun.options import Options
from forerun.sampling.params import SamplingParams

Messages = Sequence[Mapping[str, Any]]


class LLM:
    """A loaded model. Any thread may call it, and calls that overlap share batches.

    `model` is a hub name, a folder of safetensors or a GGUF file. The options are listed in docs/python.md.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine = Engine(model, Options.from_keywords(options))
        self._chat = Chat(self._engine)

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self._engine.context

    def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Output:
        """Continues text or token ids, with no chat template."""
        return self.generate_many([prompt], params)[0]

    def generate_many(
        self, prompts: Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Output]:
        """Continues several prompts in shared batches. `params` serves them all, or is one for each."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ForerunError("generate_many takes a list of prompts; for one prompt, call generate")
        prompts = list(prompts)
        each = list(params) if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ForerunError(
                f"there are {len(prompts)} prompts and {len(each)} params; give one, or one each"
            )
        return self._engine.generate_many(prompts, each)

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Output:
        """Answers a conversation, through the model's chat template."""
        return self.generate(self._chat.encode(messages, chat_template_kwargs), params)

    def stream(
        self,
        prompt: Prompt | Messages,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """Yields the answer to text, ids or messages as it comes. Closing the iterator cancels it."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            prompt = self._chat.encode(cast(Messages, prompt), chat_template_kwargs)
        elif chat_template_kwargs:
            raise ForerunError("chat_template_kwargs apply to messages, and this prompt has no chat template")
        return self._engine.stream(cast(Prompt, prompt), params)

    def score(self, text: Prompt) -> list[float]:
        """The log-probability of each token after the first."""
        return self._engine.score(text)

    def close(self) -> None:
        """Frees the model's memory, threads and processes. Running calls fail, and so do later ones."""
        self._engine.close()
