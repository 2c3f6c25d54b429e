"""A small model that guesses ahead from the hidden states of another, its target."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops import Plan


@dataclass(frozen=True, eq=False)
class Head:
    """Row i takes token i + 1 and the target's hidden state at token i, and guesses token i + 2.

    Both plans expose the hidden state for the row after. They have the same weights, and share one cache.
    """

    plan: Plan  # its input HIDDEN is the target's `reads`, side by side
    deeper: Plan  # its input HIDDEN is what a plan of the head exposed; it may be `plan` itself
    reads: tuple[str, ...]  # marks of the target
    ids: NDArray[np.int32] | None = None  # the token that each logit stands for, if not its own number
