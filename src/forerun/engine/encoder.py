"""An embedding model or a reranker, as its clients see it."""

import gc
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from forerun.engine.encoder_queue import EncoderQueue
from forerun.engine.encoder_runner import EncoderRunner, needed_bytes, wanted_context
from forerun.engine.encoder_texts import EncoderIntake, EncoderText
from forerun.engine.results import Status
from forerun.errors import ForerunError, GpuMemoryError
from forerun.load import Checkpoint, choose_forms
from forerun.load.pair_prompt import pair_prompt
from forerun.models import open_checkpoint, record_encoder, wrong_task
from forerun.models.encoding import EncoderModel
from forerun.models.lora import with_lora
from forerun.options import Options, Spec
from forerun.plan.blocks import Floats
from forerun.runtime.memory import give_back_after, give_back_freed

_T = TypeVar("_T")
Cancelled = Callable[[], bool] | None

_log = logging.getLogger("forerun")


class Embeddings(NamedTuple):
    vectors: Floats  # [texts, width]
    tokens: list[int]  # that the model read of each text


class Relevance(NamedTuple):
    scores: Floats  # in the documents' order; the higher, the better the match
    tokens: list[int]  # that the model read of each pair


class Encoder:
    """A loaded model that embeds or reranks. Any thread may call it, and calls that overlap share batches.

    A call's `cancelled` is asked between batches. Once it is true, the call raises `CancelledError`.
    `truncate` cuts a text that is too long, or as a number, one that has more tokens than that.
    The attributes are facts of the model, which outlive `close`.
    """

    def __init__(self, model: str | os.PathLike[str] | Checkpoint, options: Options) -> None:
        checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model)
        checkpoint, weights = _in_its_types(checkpoint, options)
        recorded = record_encoder(checkpoint)
        prompt = pair_prompt(checkpoint, recorded.body.pair_prompt)
        self.options = options
        self.name = checkpoint.name
        self.path = checkpoint.path  # of a GGUF file
        self.weights = weights  # their types, as a phrase
        self.tokenizer = checkpoint.tokenizer
        self.task = recorded.pipeline.task
        self.prompts = recorded.pipeline.prompts  # by name
        self.also_generates = bool(recorded.pipeline.answers)  # an `Engine` can load it too
        self.probabilities = recorded.pipeline.activation == "Sigmoid"  # a reranker's scores are from 0 to 1
        self.vocabulary = recorded.vocabulary
        self.width = recorded.width
        try:
            runner = _loaded(recorded, self.name, options)
        except GpuMemoryError:
            raise
        except MemoryError as error:
            raise ForerunError(
                f"the system refused the memory for {self.name}; try a smaller context"
            ) from error
        self.context = runner.context  # the most tokens in a text, or in a pair
        self.short_of_memory = runner.short_of_memory  # the budget set the context
        self.nbytes = runner.nbytes  # the most memory that it takes
        self.threads = runner.threads

        remedy = f"shorten it, {'raise memory, ' * self.short_of_memory}or ask to truncate"
        self._pipeline, self._normalizes = recorded.pipeline, recorded.normalizes
        self._intake = EncoderIntake(self.tokenizer, self.vocabulary, self.context, remedy, prompt)
        self._queue = EncoderQueue(runner, self.width)
        _log.info("%s: weights in %s", self.name, self.weights)
        if self.short_of_memory:
            _log.info("the memory budget holds a context of %d tokens", self.context)

    def __enter__(self) -> "Encoder":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int = False,
        normalize: bool | None = None,
        cancelled: Cancelled = None,
    ) -> Embeddings:
        """A list of token ids gets neither a prompt nor the tokenizer's marks.

        `dimensions` keeps the first of a vector's numbers. It is then scaled to a length of 1 if `normalize`
        says so, or by default if the model's files do.
        """
        check = self._begin("embed", cancelled)
        if dimensions is not None:
            dimensions = Spec(int, "", low=1, high=self.width).check("dimensions", dimensions)
        prompt, included = self._prompt(prompt_name), self._pipeline.include_prompt
        read = self._within(truncate).texts(_listed(texts, "texts"), prompt, included, bool(truncate), check)
        vectors = np.ascontiguousarray(self._run(read, check)[:, :dimensions])
        if self._normalizes if normalize is None else normalize:
            lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
            vectors /= np.maximum(lengths, 1e-12).astype(np.float32)
        return Embeddings(vectors, [len(text.tokens) for text in read])

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool | int = False,
        cancelled: Cancelled = None,
    ) -> Relevance:
        check, documents = self._begin("rerank", cancelled), _listed(documents, "documents")
        for number, text in enumerate([query, *documents], -1):
            if not isinstance(text, str):
                what = "the query" if number < 0 else f"document {number}"
                raise ForerunError(f"{what} must be a string, not {type(text).__name__}")
        read = self._within(truncate).pairs(
            query, documents, self._pipeline.default_prompt, bool(truncate), check
        )
        return Relevance(self._run(read, check).reshape(-1), [len(text.tokens) for text in read])

    def status(self) -> Status:
        return self._queue.status()

    def close(self) -> None:
        """Fails every call, now and later, and frees the model's memory and threads."""
        self._queue.stop(ForerunError(f"{self.name} has been closed; load it again"))
        gc.collect()  # a backend's parts refer to each other
        give_back_freed()

    def _begin(self, task: str, cancelled: Cancelled) -> Callable[[], None]:
        """Gives the function that raises once the call should stop."""
        if task != self.task:
            raise wrong_task(self.name, self.task, task)

        def check() -> None:
            self._queue.check_open()
            if cancelled and cancelled():
                raise CancelledError

        check()
        return check

    def _within(self, truncate: bool | int) -> EncoderIntake:
        if isinstance(truncate, bool):
            return self._intake
        return self._intake.within(Spec(int, "", low=1, high=self.context).check("truncate", truncate))

    def _prompt(self, name: str | None) -> str:
        if name is None:
            return self._pipeline.default_prompt
        if not isinstance(name, str) or name not in self.prompts:
            known = f"it has {', '.join(map(repr, self.prompts))}" if self.prompts else "its files name none"
            raise ForerunError(f"{self.name} has no prompt named {name!r:.60}; {known}")
        return self.prompts[name]

    def _run(self, texts: list[EncoderText], check: Callable[[], None]) -> Floats:
        results = self._queue.run(texts, check)
        if not (finite := np.isfinite(results).all(axis=1)).all():
            raise ForerunError(
                f"{self.name} gave numbers that are not finite for text {finite.argmin()}; "
                "its weights may be damaged"
            )
        return results


def encoder_bytes(checkpoint: Checkpoint, options: Options) -> int:
    """The most memory that an `Encoder` takes, if no budget cuts its context."""
    model = record_encoder(_in_its_types(checkpoint, options)[0])
    return needed_bytes(model, wanted_context(model, checkpoint.name, options), options)


def _loaded(model: EncoderModel, name: str, options: Options) -> EncoderRunner:
    if options.gpu_layers or options.cpu_experts:
        _log.info("gpu_layers and cpu_experts change nothing for %s, since only a generator is split", name)
        options = replace(options, gpu_layers=options.gpu_layers and None, cpu_experts=None)
    try:
        return EncoderRunner(model, name, options)
    except GpuMemoryError as error:
        give_back_after(error)
        if options.device != "auto":
            raise
    _log.warning("the GPU ran out of memory while %s loaded; running on the CPU", name)
    return EncoderRunner(model, name, replace(options, device="cpu"))


def _in_its_types(checkpoint: Checkpoint, options: Options) -> tuple[Checkpoint, str]:
    return with_lora(*choose_forms(checkpoint, options.weights), options.lora)[:2]


def _listed(items: Iterable[_T], name: str) -> list[_T]:
    if isinstance(items, str | bytes | Mapping | Set) or not isinstance(items, Iterable):
        raise ForerunError(f"{name} must be a list, not {type(items).__name__}")
    return list(items)
