"""An encoder with its memory: it runs one batch of whole texts, and pools each."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from forerun.engine.encoder_texts import EncoderText
from forerun.errors import ForerunError
from forerun.models.encoding import PLACES, EncoderModel
from forerun.options import Options, format_size
from forerun.plan.batch import Backend, Capacity, Segment
from forerun.plan.blocks import Floats
from forerun.plan.layout import Layouts
from forerun.plan.ops import HIDDEN, Embed, Input, Op, Plan
from forerun.plan.shapes import PAGE, pages_for
from forerun.plan.weights import QuantType, Weight
from forerun.runtime.budget import memory_budget
from forerun.runtime.devices import Placement
from forerun.runtime.gpus import settled
from forerun.runtime.machine import usable_threads
from forerun.runtime.memory import CacheLimits, give_back_freed

BATCH_ROWS = 512  # a longer text runs alone
BATCH_TEXTS = 64
# A small model's vector of a few tokens averages out too little of q8's rounding: on all-MiniLM-L6-v2 its
# cosine to the exact one falls to 0.997. So unless a type is asked for, short texts meet 16-bit weights.
SHORT_TEXT = 16  # tokens
_SMALL_MODEL = 32_000_000  # weights in its layers


def _weighted_mean(rows: Floats, first: int) -> Floats:
    weights = np.arange(first + 1, first + len(rows) + 1, dtype=np.float32)[:, None]
    return np.asarray((rows * weights).sum(axis=0) / np.float32(weights.sum(dtype=np.float64)))


# From a text's rows and the first one's position. A sum adds row after row, so its order is the same on
# every machine.
_POOLINGS: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda rows, first: rows[0],
    "max": lambda rows, first: rows.max(axis=0),
    "mean": lambda rows, first: rows.sum(axis=0) / np.float32(len(rows)),
    "mean_sqrt_len_tokens": lambda rows, first: rows.sum(axis=0) / np.float32(math.sqrt(len(rows))),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, first: rows[-1],
}


class EncoderRunner:
    """One thread at a time may run it."""

    def __init__(self, model: EncoderModel, name: str, options: Options) -> None:
        wanted = wanted_context(model, name, options)
        options = settled(options, _for_trial(model.plan), BATCH_ROWS, partial(_held, model, name, wanted))
        self.context = _held(model, name, wanted, options)
        self.short_of_memory = self.context < wanted
        self.nbytes = needed_bytes(model, self.context, options)
        self.threads = options.threads or usable_threads()

        body, short, head = _placements(model, self.context, options)
        pages = _pages(body.capacity.rows)
        self._backend, _ = body.backend(self.threads, Layouts().compute, CacheLimits(pages, 0, 0))
        self._backend.add_pages(pages)
        self._short = (
            self._backend.companion(short.plan, short.capacity, own_cache=False) if short else self._backend
        )
        self._head = head.beside(self._backend, Layouts().compute) if head else None
        self._width = model.plan.outputs[HIDDEN].width
        self._pooling = [_POOLINGS[mode] for mode in model.pooling]
        self._types, self._positions = (
            table.floats().reshape(table.rows, -1) if table else None
            for table in (model.body.types, model.body.positions)
        )
        give_back_freed()

    def run(self, texts: Sequence[EncoderText]) -> Floats:
        """A row for each text."""
        pooled = np.empty((len(texts), self._width * len(self._pooling)), np.float32)
        backends = [self._short if len(x.tokens) < SHORT_TEXT else self._backend for x in texts]
        for backend in dict.fromkeys(backends):
            own = [number for number, other in enumerate(backends) if other is backend]
            pooled[own] = self._pooled(backend, [texts[number] for number in own])
        if self._head is None:
            return pooled
        segment = Segment([0] * len(texts), 0, [], [], 0, inputs={HIDDEN: pooled})
        return self._head.run([segment]).named[HIDDEN][: len(texts)].copy()

    def _pooled(self, backend: Backend, texts: Sequence[EncoderText]) -> Floats:
        """Texts lie end to end, with no padding, and each sees only itself."""
        segments, page = [], 0
        for text in texts:
            size = len(text.tokens)
            pages = list(range(page, page + pages_for(size)))
            segments.append(
                Segment(text.tokens, 0, pages, [], 0, inputs=self._inputs(text), spans=[(0, size)])
            )
            page += len(pages)
        hidden = backend.run(segments).named[HIDDEN]

        width, start = self._width, 0
        pooled = np.empty((len(texts), width * len(self._pooling)), np.float32)
        with np.errstate(all="ignore"):  # what is not finite is reported by whoever reads it
            for text, parts in zip(texts, pooled.reshape(len(texts), -1, width), strict=True):
                rows = hidden[start + text.pooled_from : start + len(text.tokens)]
                for part, pool in zip(parts, self._pooling, strict=True):
                    part[:] = pool(rows, text.pooled_from)
                start += len(text.tokens)
        return pooled

    def _inputs(self, text: EncoderText) -> dict[str, Floats]:
        if self._types is None:
            return {}
        rows = np.empty((len(text.tokens), self._types.shape[1]), np.float32)
        rows[: text.second], rows[text.second :] = self._types[0], self._types[min(len(self._types) - 1, 1)]
        if self._positions is not None:
            rows += self._positions[: len(rows)]
        return {PLACES: rows}


def wanted_context(model: EncoderModel, name: str, options: Options) -> int:
    if (options.context or 0) > model.body.reach:
        raise ForerunError(
            f"context is {options.context}, but {name} reaches {model.body.reach} tokens; ask for fewer"
        )
    return options.context or model.context


def needed_bytes(model: EncoderModel, context: int, options: Options) -> int:
    """With its longest text running. Shorter ones leave part of this untouched."""
    places = [place for place in _placements(model, context, options) if place]
    rows, tables = places[0].capacity.rows, [x for x in (model.body.types, model.body.positions) if x]
    fed = 4 * (sum(x.rows * x.columns for x in tables) + rows * model.plan.outputs[HIDDEN].width)
    weights = sum(weight.nbytes for weight in {x for place in places for x in place.plan.weights})
    activations = sum(place.footprint().fixed for place in places)
    return weights + activations + fed + _pages(rows) * model.plan.cache.page_bytes


def _held(model: EncoderModel, name: str, wanted: int, options: Options) -> int:
    """The context that the budget holds. One that was asked for is not cut."""
    budget = memory_budget(options)
    sizes = [wanted] if options.context else [*range(BATCH_ROWS, wanted, PAGE), wanted]
    fitting = bisect_left(sizes, True, key=lambda size: needed_bytes(model, size, options) > budget)
    if fitting:
        return sizes[fitting - 1]
    what = f"{name} with a context of {wanted}" if options.context else name
    raise ForerunError(
        f"{what} needs {format_size(needed_bytes(model, sizes[0], options))} of memory, and the budget is "
        f"{format_size(budget)}; {'free some' if options.memory is None else 'raise'} memory, or try "
        f"{'a smaller context' if sizes[0] > BATCH_ROWS else 'weights=q4 or a smaller model'}"
    )


def _for_trial(plan: Plan) -> Plan:
    """A GPU is tried on tokens alone, so there the tokens' rows stand for the positions' too."""
    table = plan.ops_of(Embed)[0].table
    return replace(
        plan, ops=tuple(Embed(table, out=op.out) if isinstance(op, Input) else op for op in plan.ops)
    )


def _placements(
    model: EncoderModel, context: int, options: Options
) -> tuple[Placement, Placement | None, Placement | None]:
    """The layers, the same for short texts, and the head."""
    matrices = model.plan.matrices
    rounded = options.weights == "auto" and all(x.form.quantized and not x.stored.quantized for x in matrices)
    small = rounded and sum(x.rows * x.columns for x in matrices) <= _SMALL_MODEL
    return (
        Placement(model.plan, Capacity(max(context, BATCH_ROWS), 0), options),
        Placement(_in_16_bits(model.plan), Capacity(BATCH_ROWS, 0), options) if small else None,
        Placement(model.head, Capacity(BATCH_TEXTS, 0), options) if model.head else None,
    )


def _in_16_bits(plan: Plan) -> Plan:
    """All but the table of tokens, which is most of a small model and little of its error."""

    def widened(op: Op) -> Op:
        matrices = {name: x for name, x in vars(op).items() if isinstance(x, Weight) and x in op.matrices()}
        changes: dict[str, Any] = {name: replace(x, form=QuantType.F16) for name, x in matrices.items()}
        return replace(op, **changes)

    return replace(plan, ops=tuple(map(widened, plan.ops)))


def _pages(rows: int) -> int:
    """Each text of a batch starts a page."""
    return max(pages_for(rows), pages_for(BATCH_ROWS) + BATCH_TEXTS)
