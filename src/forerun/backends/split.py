"""A model on the CPU and a GPU, as one backend. Pages and states have the same numbers on both sides."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu import CpuBackend
from forerun.backends.ngrams import NgramFeed
from forerun.backends.unsliced import UnslicedBackend
from forerun.options import Switches
from forerun.plan.batch import NO_LOGITS, Backend, Batch, Capacity, Outputs, Segment
from forerun.plan.blocks import Floats
from forerun.plan.ops import LOGITS, Input, Plan, Recurrent, Tensor
from forerun.plan.shapes import CacheShape
from forerun.plan.split import Division, Side, SplitPart, SplitPlan

_Bytes = NDArray[np.uint8]
Crossed = dict[Tensor, Floats]  # the rows, on the host, of the tensors that have left their stretches


class SideCache(Backend, Protocol):
    """The backend that holds a side's pages and states."""

    @property
    def arithmetic(self) -> str: ...

    def read_page(self, group: int, page: int, count: int) -> _Bytes: ...

    def write_page(self, group: int, page: int, count: int, data: _Bytes) -> None: ...

    def read_state(self, state: int) -> list[_Bytes]: ...

    def write_state(self, state: int, parts: list[_Bytes]) -> None: ...


class SideBackend(Protocol):
    """Runs one side's stretches."""

    @property
    def store(self) -> SideCache: ...

    def stretches(self, batch: Batch, crossed: Crossed) -> Iterator[Outputs]:
        """Each `next` runs one, and adds to `crossed` what others will read."""

    def accept(self, state: int, nodes: list[int]) -> None: ...

    def configure(self, compute_layout: str, switches: Switches) -> None: ...

    def beside(self, part: SplitPart, capacity: Capacity, *, own_cache: bool) -> "SideBackend": ...


class CpuStretches:
    """A native program for each stretch. They share threads, weights and the cache."""

    def __init__(self, part: SplitPart, capacity: Capacity, store: CpuBackend) -> None:
        self.store = store
        self._stages = [
            (plan, inputs, store.companion(plan, capacity, own_cache=plan.cache == CacheShape()))
            for plan, inputs in part.as_plans()
        ]
        self._stand_in_widths = [plan.stand_in_width for plan, _, _ in self._stages]
        self._recurrent = [backend for plan, _, backend in self._stages if plan.ops_of(Recurrent)]

    @classmethod
    def of(cls, part: SplitPart, capacity: Capacity, threads: int) -> "CpuStretches":
        return cls(part, capacity, CpuBackend(Plan((), {}, part.cache), capacity, threads))

    def beside(self, part: SplitPart, capacity: Capacity, *, own_cache: bool) -> "CpuStretches":
        store = self.store.companion(Plan((), {}, part.cache), capacity, own_cache=own_cache)
        return CpuStretches(part, capacity, store)

    def stretches(self, batch: Batch, crossed: Crossed) -> Iterator[Outputs]:
        ends = list(accumulate(len(x.tokens) for x in batch))
        selected = [row for x, end in zip(batch, ends, strict=True) for row in range(end - x.logits, end)]

        def every_row(x: Tensor) -> Floats:
            if not x.selected or len(selected) == ends[-1]:
                return crossed[x]
            rows = np.zeros((ends[-1], x.width), np.float32)
            rows[selected] = crossed[x]
            return rows

        for (plan, inputs, backend), width in zip(self._stages, self._stand_in_widths, strict=True):
            whole = {name: every_row(x) for name, x in inputs.items()}
            segments = [
                for_stretch(x, {name: rows[end - len(x.tokens) : end] for name, rows in whole.items()}, width)
                for x, end in zip(batch, ends, strict=True)
            ]
            outputs = backend.run(segments)
            for name, rows in outputs.named.items():
                x = plan.outputs[name]
                crossed[x] = rows[: len(selected) if x.selected else ends[-1]]
            yield outputs

    def accept(self, state: int, nodes: list[int]) -> None:
        for backend in self._recurrent:
            backend.accept(state, nodes)

    def configure(self, compute_layout: str, switches: Switches) -> None:
        for backend in (self.store, *(backend for _, _, backend in self._stages)):
            backend.configure(compute_layout, switches)


def for_stretch(segment: Segment, inputs: dict[str, Floats], stand_in_width: int) -> Segment:
    """With only as much of each stand-in as the stretch reads."""
    runs = segment.stand_ins if stand_in_width else ()
    stand_ins = [(first, np.ascontiguousarray(run[:, :stand_in_width])) for first, run in runs]
    return segment._replace(inputs=inputs, stand_ins=stand_ins)


class SplitBackend(UnslicedBackend):
    def __init__(
        self,
        plan: Plan,
        division: Division,
        split: SplitPlan,
        sides: Sequence[SideBackend],
        ngrams: NgramFeed | None = None,
    ) -> None:
        self._plan, self._division, self._split, self._sides = plan, division, split, sides
        self._inputs, self._stand_in_width = plan.ops_of(Input), plan.stand_in_width
        self._ngrams = NgramFeed(plan, ngrams)
        # The card is asked first, since it is the likelier to refuse. Should the host refuse instead, the
        # card is left with pages to spare.
        self._parts = [(split.parts[x], sides[x]) for x in (Side.CARD, Side.HOST)]
        self._with_states = [side for part, side in self._parts if part.cache.state]

    @classmethod
    def of(
        cls,
        plan: Plan,
        capacity: Capacity,
        division: Division,
        threads: int,
        card: Callable[[SplitPart, Capacity], SideBackend],
    ) -> "SplitBackend":
        split = division.split(plan)
        on_card = card(split.parts[Side.CARD], capacity)
        on_host = CpuStretches.of(split.parts[Side.HOST], capacity, threads)
        return cls(plan, division, split, (on_host, on_card))

    def companion(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> Backend:
        division = self._division.with_own_cache() if own_cache else self._division
        split = division.split(plan)
        if own_cache and Side.CARD not in split.turns:
            return self._sides[Side.HOST].store.companion(plan, capacity, own_cache=True)
        sides = [
            side.beside(part, capacity, own_cache=own_cache or part.cache == CacheShape())
            for side, part in zip(self._sides, split.parts, strict=True)
        ]
        return SplitBackend(plan, division, split, sides, None if own_cache else self._ngrams)

    def run(self, batch: Batch) -> Outputs:
        batch, self._begun = self._ngrams.fed(batch), None
        for x in batch:
            if x.inputs.keys() != {op.name for op in self._inputs}:
                raise ValueError("a segment's inputs must match the plan")
            if any(run.shape[1:] != (self._stand_in_width or -1,) for _, run in x.stand_ins):
                raise ValueError("a segment's stand-ins must match the plan")
        crossed = {op.out: np.concatenate([x.inputs[op.name] for x in batch]) for op in self._inputs}
        runs = [
            side.stretches([_in_groups(x, part) for x in batch], crossed)
            for side, part in zip(self._sides, self._split.parts, strict=True)
        ]
        ranked, cold = Outputs(*NO_LOGITS), False
        for turn in self._split.turns:
            outputs = next(runs[turn])
            ranked, cold = outputs if outputs.top_ids.size else ranked, cold or outputs.cold
        named = {name: crossed[x] for name, x in self._plan.outputs.items() if name != LOGITS}
        return replace(ranked, named=named, cold=cold)

    def configure(self, compute_layout: str, switches: Switches) -> None:
        for side in self._sides:
            side.configure(compute_layout, switches)

    def add_pages(self, count: int, layout: str = "tiled", groups: Sequence[int] | None = None) -> None:
        for store, own in self._holding(groups):
            store.add_pages(count, layout, own)

    def discard_pages(self, pages: list[int], groups: Sequence[int] | None = None) -> None:
        for store, own in self._holding(groups):
            store.discard_pages(pages, own)

    def copy_slots(self, sources: list[int], targets: list[int], groups: Sequence[int] | None = None) -> None:
        for store, own in self._holding(groups):
            store.copy_slots(sources, targets, own)

    def add_states(self, count: int) -> None:
        for side in self._with_states:
            side.store.add_states(count)

    def copy_state(self, source: int, target: int) -> None:
        for side in self._with_states:
            side.store.copy_state(source, target)
        self._ngrams.copy_state(source, target)

    def accept(self, state: int, nodes: list[int]) -> None:
        for side in self._with_states:
            side.accept(state, nodes)
        self._ngrams.accept(state, nodes)

    @property
    def arithmetic(self) -> str:
        """With the placement: the side that each op runs on."""
        on_card = self._division.on_card(self._plan)
        placement = "".join(str(int(op.out in on_card)) for op in self._plan.ops)
        return "; ".join([*(side.store.arithmetic for side in self._sides), placement])

    def read_page(self, group: int, page: int, count: int) -> _Bytes:
        """The card's layers, and then the host's."""
        return np.concatenate([store.read_page(own[0], page, count) for store, own in self._holding([group])])

    def write_page(self, group: int, page: int, count: int, data: _Bytes) -> None:
        for part, side in self._parts:
            if (own := part.groups.get(group)) is not None:
                mine, data = np.split(data, [part.cache.paged[own].page_bytes])
                side.store.write_page(own, page, count, mine)

    def read_state(self, state: int) -> list[_Bytes]:
        """The count of each side's parts comes first."""
        held = [side.store.read_state(state) for side in self._with_states]
        counts = np.array([len(own) for own in held], np.uint8)
        return [counts, *(x for own in held for x in own), *self._ngrams.read_state(state)]

    def write_state(self, state: int, parts: list[_Bytes]) -> None:
        counts, *rest = parts
        for side, count in zip(self._with_states, counts.tolist(), strict=True):
            side.store.write_state(state, rest[:count])
            del rest[:count]
        self._ngrams.write_state(state, rest)

    def _holding(self, groups: Sequence[int] | None) -> Iterator[tuple[SideCache, list[int]]]:
        """The sides that have layers of these groups, each with its own numbers for them."""
        for part, side in self._parts:
            if own := [x for whole, x in part.groups.items() if groups is None or whole in groups]:
                yield side.store, own


def _in_groups(segment: Segment, part: SplitPart) -> Segment:
    windows = {own: segment.windows[x] for x, own in part.groups.items() if x in segment.windows}
    return segment._replace(windows=windows) if segment.windows else segment
