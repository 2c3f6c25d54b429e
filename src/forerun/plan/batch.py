"""What goes into a step, what comes out, and the backend in between."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Segment(NamedTuple):
    """One sequence's rows. Row i's key and value go to slot `start + i`, which lies in `pages[slot // PAGE]`.

    The sequence's last `len(parents)` slots, new or already filled, form a tree; the slots before them are
    the trunk, which is plain text. A node sees the trunk and its ancestors, at the positions that they would
    have as text.
    """

    tokens: list[int]
    start: int
    pages: list[int]
    parents: list[int]  # an earlier node, or -1 for the end of the trunk
    logits: int  # how many of the last rows want logits


Batch = Sequence[Segment]


@dataclass(frozen=True)
class Logits:
    """A row for each that asked, in the batch's order. The next step may overwrite it."""

    top_ids: NDArray[np.int32]  # [rows, k], best first, ties to the lower id
    top_values: NDArray[np.float32]  # [rows, k]
    log_sums: NDArray[np.float64]  # [rows], log of the sum of exp over the whole row
    whole: NDArray[np.float32]  # [rows, vocabulary]; read only where the top k prove nothing


@dataclass(frozen=True)
class Capacity:
    rows: int  # in one batch
    top_k: int


class Backend(Protocol):
    """Replays one plan, and holds the pages of its cache."""

    def run(self, batch: Batch) -> Logits: ...

    def add_pages(self, count: int, layout: str = "tiled") -> None:
        """Adds one slab. Pages are numbered from 0, in the order added, and any mix of layouts may serve."""

    def copy_slots(self, sources: list[int], targets: list[int]) -> None:
        """Copies keys and values pair by pair, in order. A slot's address is page * PAGE + offset."""
