"""What every way to run attention speculation shares, and the way that needs one device only."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from forerun.mesh.rewrite import Speculation, on_one_device
from forerun.plan.batch import Backend, Batch, Capacity, Logits
from forerun.plan.mesh_ops import Link
from forerun.plan.ops import Op, Plan

Timeline = Sequence[tuple[Op | None, float, float]]  # each op that ran, with its start and end in seconds


class Device(Backend, Protocol):
    """A backend that can be one of two."""

    def connect(self, link: Link, rank: int) -> None: ...

    @property
    def is_sender(self) -> bool: ...

    def trace(self, on: bool) -> None: ...

    def timeline(self) -> Timeline: ...


class Emulation:
    """One device computes both the guess and the exact sum. Two devices give the same bits."""

    def __init__(self, plain: Backend, plan: Plan, capacity: Capacity, how: Speculation) -> None:
        self.plain = plain
        self.guessing = plain.companion(on_one_device(plan, how), capacity, own_cache=False)
        self._no_hits = np.zeros((plan.cache.layers, capacity.rows), np.uint8)

    def run(self, batch: Batch) -> Logits:
        if any(segment.speculative for segment in batch):
            return self.guessing.run(batch)
        return replace(self.plain.run(batch), hits=self._no_hits)

    def add_pages(self, count: int, layout: str = "tiled") -> None:
        self.plain.add_pages(count, layout)

    def copy_slots(self, sources: list[int], targets: list[int]) -> None:
        self.plain.copy_slots(sources, targets)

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

    _spare = 0  # pages that the first device got, when the second had no memory for them

    def add_pages(self, count: int, layout: str = "tiled") -> None:
        if count > self._spare:
            super().add_pages(count - self._spare, layout)
            self._spare = count
        self._add_to_second(count, layout)
        self._spare -= count

    @abstractmethod
    def _add_to_second(self, count: int, layout: str) -> None: ...

    @abstractmethod
    def trace(self, on: bool) -> None: ...

    @abstractmethod
    def timelines(self) -> list[Timeline]:
        """Of the last step that the devices ran together, on the first one's clock."""


def may_skip(batch: Batch) -> bool:
    """With one exact row the sender never skips, and a second device has nothing to run ahead on."""
    return all(segment.speculative == len(segment.tokens) for segment in batch)
