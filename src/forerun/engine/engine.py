"""The engine as its clients see it: a loaded model that takes requests."""

import gc
import logging
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from typing import cast

from forerun.cache.disk.tier import DiskTier
from forerun.engine.driver import Driver
from forerun.engine.generation import Generation
from forerun.engine.job import EngineJob, Unstarted, wait
from forerun.engine.picture_intake import PictureIntake
from forerun.engine.pictures import PicturePrompt, Viewable
from forerun.engine.request import Extras, GenerationRequest, Intake
from forerun.engine.results import Output, Piece, Status
from forerun.engine.scheduler import Scheduler
from forerun.engine.scoring import Scoring
from forerun.engine.step import EngineCore
from forerun.errors import ContextOverflowError, ForerunError, GpuMemoryError, context_overflow
from forerun.load import Checkpoint, choose_forms, template_source
from forerun.load.template import end_tokens
from forerun.models import Vision, open_checkpoint
from forerun.models.lora import with_lora
from forerun.options import Options, Spec, Switches
from forerun.runtime.loading import load_runners
from forerun.runtime.memory import give_back_after, give_back_freed
from forerun.runtime.runner import MAX_SEQUENCES, ON_CPU, Model, Runner
from forerun.runtime.sharing import placed, retreat
from forerun.sampling.params import SamplingParams, check_tokens
from forerun.speculate.memory import DrafterMemory
from forerun.speculate.setup import DraftSetup
from forerun.speculate.speculator import Speculator

Prompt = str | Sequence[int]  # which may be a PicturePrompt

_log = logging.getLogger("forerun")


class Engine:
    """A loaded model. Any thread may call it, and requests that overlap share batches.

    Its attributes are facts of the model, which outlive `close`. If the budget holds a vision tower only in
    place of some context, the first picture lowers `context`.
    """

    def __init__(self, model: str | os.PathLike[str] | Checkpoint, options: Options) -> None:
        opened = model if isinstance(model, Checkpoint) else open_checkpoint(model)
        checkpoint, weights = choose_forms(opened, options.weights)
        checkpoint, weights, adapter = with_lora(checkpoint, weights, options.lora)
        ends = end_tokens(checkpoint, options.chat_template)
        checkpoint = replace(checkpoint, context=options.context, end_tokens=ends)
        self.options = options
        self.name = checkpoint.name
        self.path = checkpoint.path  # of a GGUF file
        self.weights = weights  # their types, as a phrase
        self.tokenizer = checkpoint.tokenizer
        self.end_tokens = checkpoint.end_tokens
        self.sampling_defaults = checkpoint.sampling_defaults
        self.chat_template = template_source(checkpoint, options.chat_template)  # Jinja, or None
        self.response_template = (
            checkpoint.response_template if self.chat_template == checkpoint.chat_template else None
        )
        disk = DiskTier.open(options, adapter)
        try:
            drafting, runner, speculator = _loaded(checkpoint, options, disk)
        except GpuMemoryError:
            raise
        except MemoryError as error:
            raise ForerunError(f"the system refused the memory for {self.name}; try weights=q4") from error
        self.vocabulary = runner.plan.vocabulary
        self.context = runner.context  # the most tokens in a prompt and its answer together
        self.short_of_memory = runner.short_of_memory  # the budget set the context
        self.threads = runner.threads
        self.placement = runner.placement  # where it lies, as a phrase

        plans = [runner.plan, *drafting.head_plans]
        stored = disk.attach(plans, runner.backend, runner.cache) if disk else None
        if stored and speculator:
            speculator.memory = DrafterMemory(stored, speculator.proposers)
        most_running = speculator.most_sequences if speculator else MAX_SEQUENCES
        scheduler = Scheduler(runner.cache, options.prefill_chunk, most_running, runner.costs, stored)
        self._late = speculator.late if speculator else None
        self._driver = Driver(EngineCore(runner, scheduler, speculator, disk))
        self._intake = Intake(checkpoint, self.vocabulary, options.switches.prefilter)
        self._pictures = PictureIntake(checkpoint, options, self._driver)
        _log.info("%s: weights in %s", self.name, self.weights)
        if self.placement != ON_CPU:
            _log.info("running on %s", self.placement)
        if self.short_of_memory:
            _log.info("the memory budget holds a context of %d tokens", self.context)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def sees(self) -> bool:
        """Whether this machine has a vision tower for the model."""
        return self._pictures.sees

    def vision(self) -> Vision:
        """The model's vision half, with no weights read, or an error that says why it has none."""
        return self._pictures.vision()

    def grant_tower(self, size: int) -> None:
        """Before the first picture: the vision tower may take so many bytes on top of the budget."""
        self._pictures.granted = size

    def encode(self, prompt: Prompt) -> list[int]:
        """Text or ids, as ids that the model knows and the context holds."""
        if isinstance(prompt, str):
            return self.encode_with(partial(self.tokenizer.encode, prompt))
        if (
            isinstance(prompt, bytes | Mapping | Set)
            or not isinstance(prompt, Iterable)
            or getattr(prompt, "ndim", 1) != 1
        ):
            raise ForerunError(f"a prompt is text or a list of token ids, not {type(prompt).__name__}")
        if isinstance(prompt, PicturePrompt):
            self._pictures.check(prompt)
        tokens = check_tokens("the prompt", prompt, self.vocabulary)
        if not tokens:
            raise ForerunError("the prompt is empty; give at least one token")
        if isinstance(prompt, PicturePrompt):
            tokens, context = PicturePrompt(tokens, prompt.pictures, prompt.tower), self._pictures.context
        else:
            self._pictures.check_text(tokens)
            context = self.context
        if len(tokens) > context:
            raise self._overflow(len(tokens), context=context)
        return tokens

    def encode_with(self, tokenize: Callable[[int], Sequence[int]]) -> list[int]:
        """As `encode`. `tokenize` is given the context's size, and may refuse a text that is far over it."""
        try:
            tokens = tokenize(self.context)
        except ContextOverflowError as error:
            raise self._overflow(error.tokens, error.estimated, error.context) from None
        return self.encode(tokens)

    def encode_pictures(self, quoted: str, pictures: Sequence[Viewable]) -> list[int]:
        """A chat template's output, with a placeholder for each picture, as a `PicturePrompt`."""
        if not pictures:
            return self.encode_with(partial(self.tokenizer.encode_quoted, quoted))
        try:
            return self.encode(self._pictures.prompt(quoted, pictures))
        except ContextOverflowError as error:
            raise self._overflow(error.tokens, error.estimated, self._pictures.context) from None

    def prepare(self, prompt: Prompt, params: SamplingParams | None, extras: Extras) -> EngineJob:
        """A request whose events will arrive by callback. This does all that is slow, on any thread."""
        return EngineJob(self._request(prompt, params, extras), self._driver)

    def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Output:
        return self.generate_many([prompt], [params])[0]

    def generate_many(
        self, prompts: Iterable[Prompt], params: Iterable[SamplingParams | None]
    ) -> list[Output]:
        """Waits for an output for each prompt. They reach the scheduler together, and in order."""
        outputs = dict(self.as_completed((x, own, Extras()) for x, own in zip(prompts, params, strict=True)))
        return [outputs[i] for i in range(len(outputs))]

    def as_completed(
        self, requests: Iterable[tuple[Prompt, SamplingParams | None, Extras]]
    ) -> Generator[tuple[int, Output], None, None]:
        """Checks all the requests now, and yields each output with its index. Closing it cancels them."""
        unstarted: list[Unstarted] = [partial(Generation, self._request(*request)) for request in requests]
        return cast(Generator[tuple[int, Output], None, None], wait(self._driver, unstarted))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, extras: Extras | None = None
    ) -> Generator[Piece, None, None]:
        """Checks the request now, and starts it at the first `next`. Closing the iterator cancels it."""
        return self._pieces(self._request(prompt, params, replace(extras or Extras(), stream=True)))

    def score(self, text: Prompt) -> list[float]:
        """The log-probability of each token after the first."""
        _refuse_pictures(text)
        [(_, scores)] = wait(self._driver, [partial(Scoring, self.encode(text))])
        return cast(list[float], scores)

    def status(self) -> Status:
        return self._driver.status()

    def limit_running(self, most: int) -> None:
        most = Spec(int, "", low=1).check("the count of sequences that run at once", most)
        with self.paused() as core:
            core.scheduler.most_running = min(core.scheduler.most_running, most)

    def wait_for_draft(self) -> None:
        """Until the draft that `auto` loads on the side has joined, or has been given up."""
        if self._late:
            self._late.wait()
            with self.paused() as core:
                if core.speculator:
                    core.speculator.welcome()

    def paused(self) -> AbstractContextManager[EngineCore]:
        """The runner, the scheduler and the speculator, between two steps, for benchmarks that time them."""
        return self._driver.paused()

    def set_switches(self, switches: Switches) -> None:
        """Turns optimisations on or off for later requests, so that a benchmark can compare them."""
        with self.paused() as core:
            self._intake.prefilter = switches.prefilter
            if configure := getattr(core.runner.backend, "configure", None):  # the reference has no switches
                configure(core.runner.layouts.compute, switches)

    def close(self) -> None:
        """Fails every request, now and later, and frees the model's memory, threads and processes."""
        self._driver.close(ForerunError(f"{self.name} has been closed; load it again"))
        self._intake.close()
        self._pictures.close()
        if self._late:
            self._late.stop()
        gc.collect()  # the runner's parts refer to each other
        give_back_freed()

    def _overflow(self, tokens: int, estimated: bool = False, context: int = 0) -> ContextOverflowError:
        context = context or self.context
        short = self.short_of_memory or context < self.context
        remedy = "shorten it or raise memory" if short else "shorten it"
        if short and self.placement != ON_CPU and self.options.device == "auto":
            remedy = "shorten it, or set a larger context, for which more of the model moves to the CPU"
        return context_overflow(tokens, context, estimated, remedy)

    def _enlist_tower(self) -> None:
        self._pictures.enlist()
        if (context := self._pictures.context) < self.context:
            self.context = context
            self.short_of_memory = True
            _log.warning("beside the vision tower, the memory budget holds a context of %d tokens", context)

    def _request(self, prompt: Prompt, params: SamplingParams | None, extras: Extras) -> GenerationRequest:
        self._driver.check_open()  # a fork must not speak to its parent's grammars
        try:
            if extras.prompt_logprobs is not None:
                _refuse_pictures(prompt)
            if isinstance(tokens := self.encode(prompt), PicturePrompt):
                self._enlist_tower()
            return self._intake.request(tokens, params, extras, self.context)
        finally:
            self._driver.check_open()  # or a grammar would be blamed when closing ends its compilation

    def _pieces(self, request: GenerationRequest) -> Generator[Piece, None, None]:
        with closing(wait(self._driver, [partial(Generation, request)])) as events:
            for _, piece in events:
                yield cast(Piece, piece)


def _loaded(
    checkpoint: Checkpoint, options: Options, disk: DiskTier | None
) -> tuple[DraftSetup, Runner, Speculator | None]:
    """If the card refuses what its budget allowed, `auto` asks it for less."""

    def attempt(drafting: DraftSetup, where: Options) -> tuple[DraftSetup, Runner, Speculator | None]:
        runner, *others = load_runners(drafting.models, where)
        return drafting, runner, drafting.speculator(runner, *others, disk=disk)

    target = Model.of(checkpoint)
    where = placed(target, options)
    while True:
        drafting = DraftSetup(checkpoint, target, where)
        try:
            return attempt(drafting, where)
        except GpuMemoryError as error:
            give_back_after(error)
            if options.device != "auto" or options.attention_speculation is not None:
                raise
        where = retreat(target, drafting.models, where, options)


def _refuse_pictures(prompt: Prompt) -> None:
    if isinstance(prompt, PicturePrompt):
        raise ForerunError("a prompt with pictures cannot be scored, since their rows are not tokens")
