"""A small model that guesses ahead from the hidden states of another, its target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.load import Checkpoint
from forerun.load.gguf_file import Metadata, TensorInfo
from forerun.plan.ops import Plan

# Opens a head's GGUF file from its name, its metadata, its tensors and its target.
GgufOpener = Callable[[str, Metadata, list[TensorInfo], Checkpoint], Checkpoint]


@dataclass(frozen=True, eq=False)
class Head:
    """Row i takes token i + 1 and the target's hidden state at token i, and guesses token i + 2.

    Both plans expose the hidden state for the row after. They have the same weights, and share one cache.
    """

    plan: Plan  # its input HIDDEN is the target's `reads`, side by side
    deeper: Plan  # its input HIDDEN is what a plan of the head exposed; it may be `plan` itself
    reads: tuple[str, ...]  # marks of the target
    ids: NDArray[np.int32] | None = None  # the token that each logit stands for, if not its own number
    kind: str = "mtp"  # which says how it drafts, and names its guesses


@dataclass(frozen=True, kw_only=True)
class HeadFormat:
    """A kind of head that is published apart. A module of this package defines it as HEAD_FORMAT."""

    model_type: str  # that `open` gives to the checkpoint's config
    title: str  # for messages, as in "an EAGLE-3 head"
    recognises: Callable[[Mapping[str, Any]], bool] = lambda config: False  # a config.json
    open: Callable[[Path, str, Checkpoint], Checkpoint] | None = None  # from its folder, name and target
    record: Callable[[Checkpoint, Checkpoint], Head]  # from what `open` gave, and the target
    gguf: Mapping[str, GgufOpener] = field(default_factory=dict)  # by general.architecture
