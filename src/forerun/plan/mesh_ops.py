"""The ops with which two devices replay one plan, and the link between them.

One device is the sender, which holds the main path; the other is the receiver. Each has a skip flag. Every
step begins with rank 0 as the sender and both flags clear.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops import Op, Tensor


class When(Enum):
    ALWAYS = "always"
    SENDER = "sender"
    UNSKIPPED = "unskipped"  # its skip flag is clear


@dataclass(frozen=True)
class Guard(Op):
    """Says which devices run the ops from here to the next guard, the softmax included."""

    when: When


@dataclass(frozen=True)
class Handshake(Op):
    """Exchanges the skip flags, and clears them. A device that skipped becomes the receiver."""


@dataclass(frozen=True)
class Share(Op):
    """Overwrites the receiver's tensors with the sender's, as a sum in which the receiver's are zero."""

    tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class Send(Op):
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
