"""The `LLM` facade: puts the parts together, and turns calls into requests."""

import logging
import os
from collections.abc import Generator, Iterable, Mapping, Sequence, Set
from contextlib import closing
from functools import partial
from typing import Any, cast

from forerun.engine import call
from forerun.engine.driver import Driver
from forerun.engine.generation import Generation
from forerun.engine.job import Job
from forerun.engine.request import Extras, Intake, Request
from forerun.engine.results import Output, Piece, Status
from forerun.engine.scheduler import Scheduler
from forerun.engine.scoring import Scoring
from forerun.engine.step import Engine
from forerun.errors import ContextOverflowError, ForerunError
from forerun.load import chat_template, choose_forms, open_checkpoint
from forerun.options import Options, Spec
from forerun.runtime.runner import MAX_SEQUENCES
from forerun.sampling.params import SamplingParams, check_tokens
from forerun.speculate.setup import load_with_drafters

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

_log = logging.getLogger("forerun")


class LLM:
    """A loaded model. Any thread may call it, and calls that overlap share batches.

    `model` is a hub name, a folder of safetensors or a GGUF file. The options are listed in docs/python.md.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._options = Options.from_keywords(options)
        self._checkpoint, self._weights = choose_forms(open_checkpoint(model), self._options.weights)
        self._template = chat_template(self._checkpoint, self._options.chat_template)
        try:
            self._runner, speculator = load_with_drafters(self._checkpoint, self._options)
        except MemoryError as error:
            raise ForerunError(
                f"the system refused the memory for {self._checkpoint.name}; try weights=q4"
            ) from error
        most_running = speculator.most_sequences if speculator else MAX_SEQUENCES
        scheduler = Scheduler(
            self._runner.cache, self._options.prefill_chunk, most_running, self._runner.costs
        )
        self._driver = Driver(Engine(self._runner, scheduler, speculator))
        self._intake = Intake(
            self._checkpoint, self._runner.plan.vocabulary, self.context, self._options._switches.prefilter
        )
        _log.info("%s: weights in %s", self._checkpoint.name, self._weights)
        if self._runner.short_of_memory:
            _log.info("the memory budget holds a context of %d tokens", self.context)

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self._runner.context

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
        work = [self._generation(self._encode(x), own) for x, own in zip(prompts, each, strict=True)]
        outputs = dict(call.run(self._driver, work))
        return [cast(Output, outputs[i]) for i in range(len(work))]

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Output:
        """Answers a conversation, through the model's chat template."""
        return self.generate(self._encode_chat(messages, chat_template_kwargs), params)

    def stream(
        self,
        prompt: Prompt | Messages,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """Yields the answer to text, ids or messages as it comes. Closing the iterator cancels it."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            tokens = self._encode_chat(cast(Messages, prompt), chat_template_kwargs)
        elif chat_template_kwargs:
            raise ForerunError("chat_template_kwargs apply to messages, and this prompt has no chat template")
        else:
            tokens = self._encode(cast(Prompt, prompt))
        return self._pieces(self._generation(tokens, params, stream=True))

    def score(self, text: Prompt) -> list[float]:
        """The log-probability of each token after the first."""
        tokens = self._encode(text)
        [(_, scores)] = call.run(self._driver, [partial(Scoring, tokens)])
        return cast(list[float], scores)

    def _prepare(self, tokens: list[int], params: SamplingParams | None, extras: Extras) -> Job:
        """For a server. This and `_encode` do all that is slow, on any thread and apart from the engine."""
        return Job(self._request(tokens, params, extras), self._driver)

    def _request(self, tokens: list[int], params: SamplingParams | None, extras: Extras) -> Request:
        self._driver.check_process()  # a fork must not speak to its parent's grammars
        return self._intake.request(tokens, params, extras)

    def _status(self) -> Status:
        return self._driver.status()

    def _limit_running(self, most: int) -> None:
        most = Spec(int, "", low=1).check("the count of sequences that run at once", most)
        self._driver.engine.scheduler.limit_running(most)

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._checked(self._checkpoint.tokenizer.encode(prompt))
        if (
            isinstance(prompt, bytes | Mapping | Set)
            or not isinstance(prompt, Iterable)
            or getattr(prompt, "ndim", 1) != 1
        ):
            raise ForerunError(f"a prompt is text or a list of token ids, not {type(prompt).__name__}")
        return self._checked(prompt)

    def _encode_chat(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> list[int]:
        if self._template is None:
            raise ForerunError(f"{self._checkpoint.name} has no chat template; give one, or send plain text")
        if not isinstance(variables, Mapping | None):
            raise ForerunError(f"chat_template_kwargs must be a mapping, not {variables!r}")
        variables = {**(self._options.chat_template_kwargs or {}), **(variables or {})}
        return self._checked(self._template.encode(messages, variables))

    def _checked(self, prompt: Iterable[int]) -> list[int]:
        tokens = check_tokens("the prompt", prompt, self._runner.plan.vocabulary)
        if not tokens:
            raise ForerunError("the prompt is empty; give at least one token")
        if len(tokens) > self.context:
            remedy = " or raise memory" if self._runner.short_of_memory else ""
            error = ContextOverflowError(
                f"the prompt has {len(tokens)} tokens, and the context holds {self.context}; "
                f"shorten it{remedy}"
            )
            error.tokens, error.context = len(tokens), self.context
            raise error
        return tokens

    def _generation(
        self, tokens: list[int], params: SamplingParams | None, stream: bool = False
    ) -> call.Unstarted:
        return partial(Generation, self._request(tokens, params, Extras(stream=stream)))

    def _pieces(self, request: call.Unstarted) -> Generator[Piece, None, None]:
        with closing(call.run(self._driver, [request])) as events:
            for _, piece in events:
                yield cast(Piece, piece)
