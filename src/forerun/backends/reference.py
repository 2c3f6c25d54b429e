"""Runs each op's own reference, one row at a time. The other backends are tested against it."""

import math
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from forerun.plan.batch import Batch, Capacity, Outputs, Segment
from forerun.plan.blocks import Floats
from forerun.plan.ops import LOGITS, Plan, Row
from forerun.plan.shapes import PAGE, addresses
from forerun.plan.weights import Weight, decode, encode

_State = dict[Hashable, Any]  # by layer; one that is missing has seen no text


class ReferenceBackend:
    def __init__(self, plan: Plan, capacity: Capacity, cache_of: "ReferenceBackend | None" = None) -> None:
        self._plan = plan
        self._top_k = min(capacity.top_k, plan.vocabulary)
        self._weights = {weight: _values(weight) for weight in plan.weights}
        empty = [np.empty((0, x.layers, 2, x.kv_heads, x.head_size), np.float32) for x in plan.cache.paged]
        self.slots: list[Floats] = cache_of.slots if cache_of else empty
        self.states: list[_State] = cache_of.states if cache_of else []
        self._nodes: dict[int, list[_State]] = {}  # by state: what each node of its last tree left
        self._step: Iterator[Outputs | None] = iter(())

    def companion(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> "ReferenceBackend":
        return ReferenceBackend(plan, capacity, None if own_cache else self)

    def add_pages(self, count: int, layout: str = "tiled", groups: Sequence[int] | None = None) -> None:
        for i in range(len(self.slots)) if groups is None else groups:
            unwritten = np.full((count * PAGE, *self.slots[i].shape[1:]), np.nan, np.float32)
            self.slots[i] = np.concatenate([self.slots[i], unwritten])

    def discard_pages(self, pages: list[int], groups: Sequence[int] | None = None) -> None:
        """A group is one array, which stays whole."""

    def copy_slots(self, sources: list[int], targets: list[int], groups: Sequence[int] | None = None) -> None:
        for i in range(len(self.slots)) if groups is None else groups:
            for source, target in zip(sources, targets, strict=True):
                self.slots[i][target] = self.slots[i][source]

    def add_states(self, count: int) -> None:
        self.states += [{} for _ in range(count)]

    def copy_state(self, source: int, target: int) -> None:
        self.states[target] = self.states[source]

    def accept(self, state: int, nodes: list[int]) -> None:
        if nodes:
            self.states[state] = self._nodes.pop(state)[nodes[-1]]

    def run(self, batch: Batch) -> Outputs:
        self.begin(batch)
        outputs = self.resume(math.inf)
        assert outputs is not None
        return outputs

    def begin(self, batch: Batch) -> None:
        self._step = self._op_by_op(batch)

    @np.errstate(all="ignore")  # logits that are not finite are reported by whoever reads them
    def resume(self, seconds: float) -> Outputs | None:
        end = time.monotonic() + seconds
        for outputs in self._step:
            if outputs or time.monotonic() >= end:
                return outputs
        raise ValueError("no step has begun")

    def _op_by_op(self, batch: Batch) -> Iterator[Outputs | None]:
        self._nodes = {}
        plan, each = self._plan, [self._rows(segment) for segment in batch]
        rows = [row for own in each for row in own]
        wanted = [row for own, x in zip(each, batch, strict=True) for row in own[len(own) - x.logits :]]
        for op in plan.ops:
            for row in wanted if op.out.selected else rows:
                row.values[op.out] = np.asarray(op.reference(row), np.float32).reshape(-1)
            yield None

        named = {}
        for name, x in plan.outputs.items():
            values = [row[x] for row in (wanted if x.selected else rows)]
            named[name] = np.array(values, np.float32).reshape(-1, x.width)
        whole = named.pop(LOGITS, np.empty((0, 0), np.float32))
        ids = np.argsort(-whole, axis=1, kind="stable")[:, : self._top_k].astype(np.int32)
        largest = whole.max(axis=1, initial=-np.inf).astype(np.float64)
        log_sums = largest + np.log(np.exp(whole - largest[:, None]).sum(axis=1))
        yield Outputs(ids, np.take_along_axis(whole, ids, axis=1), log_sums, whole, named)

    def _rows(self, segment: Segment) -> list[Row]:
        """Each row's state is filled in as the ops run, and the rows after it then read that."""
        shape, trunk = self._plan.cache, len(segment.tokens) - len(segment.parents)
        state = self.states[segment.state] if shape.state and segment.start else {}
        nodes = self._nodes[segment.state] = []
        stand_ins = {first + i: x for first, run in segment.stand_ins for i, x in enumerate(run)}
        if any(run.shape[1] != self._plan.stand_in_width for _, run in segment.stand_ins):
            raise ValueError("a segment's stand-ins must match the plan")
        rows = []
        for i, token in enumerate(segment.tokens):
            slot = segment.start + i
            path = [*range(min(slot + 1, segment.start + trunk)), *segment.branch(slot)]
            position = len(path) - 1
            spans = (range(*x) for x in segment.spans if x[0] <= position < x[1])
            span = next(spans, range(position, len(path)))
            path += range(len(path), span.stop)
            paths = [addresses(table, path) for table in segment.tables(len(self.slots))]
            parent = segment.parents[i - trunk] if shape.state and i >= trunk else -1
            inputs = {name: values[i] for name, values in segment.inputs.items()}
            before = state if parent < 0 else nodes[parent]
            given = segment.positions
            axes = np.full(3, position + segment.shift, np.int32) if given is None else given[i]
            cached = shape, self.slots, paths, before
            rows.append(Row(token, position, span, inputs, self._weights, *cached, axes, stand_ins.get(slot)))
            if i < trunk:
                state = rows[-1].after
            else:
                nodes.append(rows[-1].after)
        if shape.state:
            self.states[segment.state] = state
        return rows


def _values(weight: Weight) -> Floats:
    values = weight.floats()
    return values if weight.form is weight.stored else decode(encode(values, weight.form), weight.form)
