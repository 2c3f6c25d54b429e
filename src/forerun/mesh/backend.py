"""What every way to run attention speculation shares, and the way that needs one device only."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol, cast

import numpy as np

from forerun.cache.portable import Bytes, PortableBackend
from forerun.mesh.rewrite import HITS, Speculation, on_one_device
from forerun.plan.batch import Backend, Batch, Capacity, Outputs
from forerun.plan.blocks import Floats
from forerun.plan.mesh_ops import Link
from forerun.plan.ops import Attention, Op, Plan

Timeline = Sequence[tuple[Op | None, float, float]]  # each op that ran, with its start and end in seconds


class Role(Protocol):
    """A backend's part as one of two devices."""

    def connect(self, link: Link, rank: int, /) -> None: ...

    @property
    def is_sender(self) -> bool:
        """Whether it held the main path at the end of the last step."""


class Device(Backend, Protocol):
    """A backend that can be one of two."""

    @property
    def mesh(self) -> Role: ...

    def trace(self, on: bool) -> None: ...

    def timeline(self) -> Timeline: ...


class Emulation:
    """One device computes both the guess and the exact sum. Two devices give the same bits."""

    def __init__(self, plain: Backend, plan: Plan, capacity: Capacity, how: Speculation) -> None:
        self.plain = plain
        self.guessing = plain.companion(on_one_device(plan, how), capacity, own_cache=False)
        self._guessed = guessed_layers(plan)
        self._no_hits = np.zeros((capacity.rows, len(self._guessed)), np.float32)

    def run(self, batch: Batch) -> Outputs:
        if any(segment.lossy for segment in batch):
            return self.guessing.run(self.offered(batch))
        return with_hits(self.plain.run(batch), self._no_hits)

    def begin(self, batch: Batch) -> None:
        raise NotImplementedError("a plan that runs in slices is a companion, which has one device")

    def resume(self, seconds: float) -> Outputs | None:
        raise ValueError("no step has begun")

    def offered(self, batch: Batch) -> Batch:
        return offered(batch, self._guessed)

    def add_pages(self, count: int, layout: str = "tiled", groups: Sequence[int] | None = None) -> None:
        self.plain.add_pages(count, layout, groups)

    def discard_pages(self, pages: list[int], groups: Sequence[int] | None = None) -> None:
        """On the first device, which is where companions lie."""
        self.plain.discard_pages(pages, groups)

    def copy_slots(self, sources: list[int], targets: list[int], groups: Sequence[int] | None = None) -> None:
        self.plain.copy_slots(sources, targets, groups)

    @property
    def arithmetic(self) -> str:
        return cast(PortableBackend, self.plain).arithmetic

    def read_page(self, group: int, page: int, count: int) -> Bytes:
        return cast(PortableBackend, self.plain).read_page(group, page, count)

    def write_page(self, group: int, page: int, count: int, data: Bytes) -> None:
        cast(PortableBackend, self.plain).write_page(group, page, count, data)

    def companion(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> Backend:
        """On the first device alone. The target writes a drafter's slots again before it reads them."""
        return self.plain.companion(plan, capacity, own_cache=own_cache)

    # A recurrent model is refused before it gets here, so the device itself objects to these.
    def add_states(self, count: int) -> None:
        self.plain.add_states(count)

    def copy_state(self, source: int, target: int) -> None:
        self.plain.copy_state(source, target)

    def accept(self, state: int, nodes: list[int]) -> None:
        self.plain.accept(state, nodes)


class Mesh(Emulation, ABC):
    """Two devices as one backend. Pages have the same numbers and contents on both."""

    @cached_property
    def _spare(self) -> Counter[str]:
        """By groups: the pages that the first device got, when the second had no memory for them."""
        return Counter()

    def add_pages(self, count: int, layout: str = "tiled", groups: Sequence[int] | None = None) -> None:
        if count > (spare := self._spare[str(groups)]):
            super().add_pages(count - spare, layout, groups)
            self._spare[str(groups)] = count
        self._add_to_second(count, layout, groups)
        self._spare[str(groups)] -= count

    @abstractmethod
    def _add_to_second(self, count: int, layout: str, groups: Sequence[int] | None) -> None: ...

    @abstractmethod
    def trace(self, on: bool) -> None: ...

    @abstractmethod
    def timelines(self) -> list[Timeline]:
        """Of the last step that the devices ran together, on the first one's clock."""


def guessed_layers(plan: Plan) -> Floats:
    """For each layer with attention, 1 if that is guessed. A sliding window is short already."""
    return np.array([op.mask.window is None for op in plan.ops_of(Attention)], np.float32)


def offered(batch: Batch, guessed: Floats) -> Batch:
    """The batch with the input that tells which rows may take a guess, in which layers."""
    may_guess = (guessed * (np.arange(len(x.tokens), 0, -1) <= x.lossy)[:, None] for x in batch)
    return [x._replace(inputs={**x.inputs, HITS: own}) for x, own in zip(batch, may_guess, strict=True)]


def with_hits(outputs: Outputs, hits: Floats) -> Outputs:
    return replace(outputs, named={**outputs.named, HITS: hits})


def may_skip(batch: Batch) -> bool:
    """With one exact row the sender never skips, and a second device has nothing to run ahead on."""
    return all(segment.lossy == len(segment.tokens) for segment in batch)
