"""The ops of attention speculation, with which two devices replay one plan, and the link between them.

One device is the sender, which holds the main path; the other is the receiver. Each has a skip flag. Every
step begins with rank 0 as the sender and both flags clear.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops import Op, Row, Tensor
from forerun.plan.ops.base import wide


class When(Enum):
    ALWAYS = "always"
    SENDER = "sender"
    UNSKIPPED = "unskipped"  # its skip flag is clear


class MeshOp(Op):
    """An op that only the mesh's passes record. Each backend compiles these in a file of their own."""

    every_row = True

    def width(self) -> int:
        return 0


@dataclass(frozen=True)
class Choose(MeshOp):
    """The guess, for each row that may take one and has ‖guess - exact‖ ≤ tolerance * ‖exact‖; else exact.

    Column `layer` of `hits` holds 1 for the rows that may, and is overwritten with 1 for those that did.
    The sender sets its skip flag if every row did. The receiver takes the guesses unseen, and writes 0.
    """

    guess: Tensor
    exact: Tensor
    tolerance: float
    hits: Tensor = field(default_factory=lambda: Tensor(1))
    layer: int = 0  # counts the layers with attention

    def width(self) -> int:
        return self.exact.width

    def reference(self, row: Row) -> NDArray[Any]:
        guess, exact, hits = row[self.guess], wide(row[self.exact]), row[self.hits]
        hits[self.layer] *= np.linalg.norm(guess - exact) <= self.tolerance * np.linalg.norm(exact)
        return guess if hits[self.layer] else exact


@dataclass(frozen=True)
class Guard(MeshOp):
    """Says which devices run the ops from here to the next guard, the softmax included."""

    when: When


@dataclass(frozen=True)
class Handshake(MeshOp):
    """Exchanges the skip flags, and clears them. A device that skipped becomes the receiver."""


@dataclass(frozen=True)
class Share(MeshOp):
    """Overwrites the receiver's tensors with the sender's, as a sum in which the receiver's are zero."""

    tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class Send(MeshOp):
    """The sender posts x and goes on at once. The receiver waits for it, and it overwrites its own."""

    x: Tensor


class Link(Protocol):
    """One device's end of a transport. An array is valid only during the call. A fault raises."""

    def exchange(self, flag: int) -> int:
        """Gives the peer this flag, and returns the peer's."""

    def share(self, data: NDArray[np.float32], sending: bool) -> None:
        """Leaves the sender's bits in `data` on both devices."""

    def send(self, data: NDArray[np.float32]) -> None:
        """Must not wait for the receiver."""

    def receive(self, data: NDArray[np.float32]) -> None: ...
