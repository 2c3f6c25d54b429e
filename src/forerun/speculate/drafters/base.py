"""What drafters have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.cache.portable import Bytes
from forerun.plan.batch import Logits
from forerun.speculate.tree import DraftContext, Node, Proposal

CANDIDATES = 8  # that one drafter offers for one place
_DOUBT = 0.7  # how far a drafter's logits usually are from the target's; it turns their gaps into chances

# The (slope, offset) that calibration starts from: alone, and beside a draft model.
Trust = tuple[tuple[float, float], tuple[float, float]]


class Proposer:
    """A drafter as the speculator holds it."""

    name: str
    vouched = False  # known to suit the target, so early misses are only bad luck
    remembers = False  # it learns from one request for the next
    trust: ClassVar[Trust] = ((1, 0), (1, 0))

    def learn(self, root: Node, rows: list[Node], logits: Logits, first_row: int) -> None:
        """The step is committed. The target ran `rows`, the root first, and their logits are still there."""

    def release(self, context: DraftContext) -> None:
        """The sequence has ended, or has lost its place."""

    def forget(self) -> None:
        """Drops all memory of past text."""

    def memory(self) -> list[Bytes]:
        """What it `remembers`, for a later process."""
        return []

    def recall(self, parts: list[Bytes]) -> None:
        """Before any request: takes what `memory` gave, if anything. It will be asked for that again."""

    def stop(self) -> None:
        """Drafting has failed, and it will never be asked again."""


class InstantProposer(Proposer, ABC):
    """One that answers in microseconds, and so is asked at every node."""

    @abstractmethod
    def propose(self, node: Node) -> Proposal | None: ...


def shortlist(
    node: Node, ids: NDArray[np.int32], values: NDArray[np.float32]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """A drafter's best few as the request's grammar and sampler would leave them; there may be none."""
    sampler = node.context.sampler
    if sampler.constraint and (kept := node.permitted(ids.tolist())):
        ids, values = ids[kept], values[kept]
    return sampler.shortlist(ids, values, node.path) if len(ids) else (ids, values)


def likeliest_draws(
    node: Node, ids: NDArray[np.int32], values: NDArray[np.float32], coupled: bool
) -> Proposal:
    """The tokens that the target is likeliest to draw after `node`, if its logits are near these.

    Coupled, the target's own noise is known, and what remains unknown is as small as when it is greedy.
    """
    sampler = node.context.sampler
    ids, values = shortlist(node, ids, values)
    if not len(ids):
        return Proposal([], [])
    temperature = 0 if sampler.greedy else 1 / sampler.scale
    noise, doubt = (temperature, _DOUBT) if coupled else (0, max(temperature, _DOUBT))
    return Proposal(*_native.likeliest(values, ids, noise, node.key, 1 / doubt, CANDIDATES))
