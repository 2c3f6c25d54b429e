"""What goes into a step, what comes out, and the backend in between."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops import Plan


class Segment(NamedTuple):
    """One sequence's rows. Row i's key and value go to slot `start + i`, which lies in `pages[slot // PAGE]`.

    The sequence's last `len(parents)` slots, new or already filled, form a tree; the slots before them are
    the trunk, which is plain text. A node sees the trunk and its ancestors, at the positions that they would
    have as text.

    A recurrent model's `state` must hold the text before `start`; at 0 it is taken to be empty. The trunk's
    rows advance it. A tree's rows must all be new, and leave it alone until `Backend.accept`.
    """

    tokens: list[int]
    start: int
    pages: list[int]
    parents: list[int]  # an earlier node, or -1 for the end of the trunk
    logits: int  # how many of the last rows want logits
    state: int = -1
    lossy: int = 0  # how many of the last rows a lossy backend may approximate
    inputs: Mapping[str, NDArray[np.float32]] = {}  # [rows, width] for each Input op
    windows: Mapping[int, list[int]] = {}  # by group, in place of `pages`; those behind the window go unread
    # Ranges of the trunk's new slots, in order, that see themselves whole.
    spans: Sequence[tuple[int, int]] = ()
    # Runs of the trunk's new slots, in order: the first slot, and the rows that the StandIn ops read.
    stand_ins: Sequence[tuple[int, NDArray[np.float32]]] = ()
    # What a rope turns each row by, [rows, 3]. By default that is its position plus `shift`, on every axis.
    positions: NDArray[np.int32] | None = None
    shift: int = 0

    def table(self, group: int) -> list[int]:
        return self.windows.get(group, self.pages)

    def tables(self, groups: int) -> list[list[int]]:
        """The page table of each paged group."""
        return [self.table(group) for group in range(groups)]

    def branch(self, slot: int) -> list[int]:
        """The tree's slots from the trunk down to this one. A slot of the trunk has none."""
        trunk, path = self.start + len(self.tokens) - len(self.parents), []
        while slot >= trunk:
            path.append(slot)
            slot = trunk + self.parents[slot - trunk]
        return path[::-1]


Batch = Sequence[Segment]


class LogitRows(Protocol):
    """[rows, vocabulary]. They may lie on a device, and then each read is a copy."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: int | slice, /) -> NDArray[np.float32]: ...

    def item(self, row: int, token: int, /) -> float: ...


@dataclass(frozen=True)
class Logits:
    """A row for each that asked, in the batch's order. The next step may overwrite it."""

    top_ids: NDArray[np.int32]  # [rows, k], best first, ties to the lower id
    top_values: NDArray[np.float32]  # [rows, k]
    log_sums: NDArray[np.float64]  # [rows], log of the sum of exp over the whole row
    whole: LogitRows  # read only where the top k prove nothing


@dataclass(frozen=True)
class Outputs(Logits):
    """All that a step gives. A plan without logits gives them a width of 0."""

    # The plan's other outputs, [rows, width]. They have all rows or the selected ones, and may be longer.
    named: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    cold: bool = False  # the step also compiled or recorded something, so its time says nothing of the next


NO_LOGITS = (
    np.empty((0, 0), np.int32),
    np.empty((0, 0), np.float32),
    np.empty(0),
    np.empty((0, 0), np.float32),
)


@dataclass(frozen=True)
class Capacity:
    rows: int  # in one batch
    top_k: int


class Backend(Protocol):
    """Replays one plan, and holds the pages of its cache."""

    def run(self, batch: Batch) -> Outputs: ...

    def begin(self, batch: Batch) -> None:
        """Starts a step that `resume` runs in slices. Any step that is unfinished is dropped."""

    def resume(self, seconds: float) -> Outputs | None:
        """Does some of the step, and more until the time is up. It gives None if any is left.

        Companions with caches of their own may run between two slices.
        """

    def add_pages(self, count: int, layout: str = "tiled", groups: Sequence[int] | None = None) -> None:
        """Adds one slab to these paged groups, or to all. A group numbers its pages in the order added."""

    def discard_pages(self, pages: list[int], groups: Sequence[int] | None = None) -> None:
        """Gives the system what it can of the memory of pages that will never be used again."""

    def copy_slots(self, sources: list[int], targets: list[int], groups: Sequence[int] | None = None) -> None:
        """Copies keys and values pair by pair, in order. A slot's address is page * PAGE + offset."""

    def add_states(self, count: int) -> None:
        """Adds room for recurrent states, which are numbered from 0 in the order added."""

    def copy_state(self, source: int, target: int) -> None: ...

    def accept(self, state: int, nodes: list[int]) -> None:
        """Advances a state along a path of its tree, from the trunk down. Call it before the next `run`."""

    def companion(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> "Backend":
        """Another plan on this device. A `Weight` of both is held once, as are pages and states if shared."""
