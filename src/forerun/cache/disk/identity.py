"""A model's key in the disk cache: a digest of all that decides the bytes of its pages and states."""

import hashlib
import sys
import time
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from forerun import _native
from forerun.cache.disk.entries import VERSION
from forerun.errors import ForerunError
from forerun.load.weight_file import WeightFile, files_read
from forerun.plan.ops import Plan, Tensor
from forerun.plan.weights import Weight

# Their code shapes a page.
_ARITHMETIC = ("backends", "cache", "engine", "load", "mesh", "models", "plan", "runtime", "speculate")
_IMPORTED = time.time_ns()
_SAMPLE_EVERY = 64 << 20  # bytes of a weight, so that no shard of a large one is passed over
_READ_BYTES = 4 << 20


def cache_key(plans: Sequence[Plan], facts: Sequence[str]) -> str:
    """It reads a few rows of each weight, and knows the rest by the stamps of the files that those lie in."""
    describer = _Describer(plans)
    described = [describer.plain((plan.cache, plan.ops, sorted(plan.outputs.items()))) for plan in plans]
    for file in describer.files:
        if file.stamp() != file.opened_as:
            raise ForerunError(f"{file.path} changed while it was being loaded")
    stamps = sorted({file.opened_as for file in describer.files})
    whole = repr([VERSION, _build(), np.__version__, *facts, stamps, described])
    return hashlib.blake2b(whole.encode(), digest_size=16).hexdigest()


class _Describer:
    """Turns ops, with their constants and weights, into lists whose `repr` is the same in every process."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self.files: set[WeightFile] = set()
        self._known: dict[Tensor | Weight, Any] = {
            op.out: (i, op.out.width, op.out.selected) for plan in plans for i, op in enumerate(plan.ops)
        }

    def plain(self, value: Any) -> Any:
        if isinstance(value, Weight) and value not in self._known:
            self._known[value] = value.name, value.shape, value.stored, value.form, self._sample(value)
        if isinstance(value, Tensor | Weight):
            return self._known[value]
        if isinstance(value, tuple | list):
            return [self.plain(item) for item in value]
        if isinstance(value, np.ndarray):
            return value.tolist()
        if is_dataclass(value):
            return [type(value).__name__, *(self.plain(getattr(value, x.name)) for x in fields(value))]
        return value

    def _sample(self, weight: Weight) -> str:
        """The rows show what a config has folded into a weight. One that lies in no file is read whole."""
        digest, count = xxhash.xxh3_128(), 2 + weight.stored_bytes // _SAMPLE_EVERY
        with files_read() as files:
            for row in sorted({(weight.rows - 1) * i // (count - 1) for i in range(count)}):
                digest.update(weight.read(row, row + 1).tobytes())
        self.files |= files
        step = max(_READ_BYTES // weight.stored.nbytes(weight.columns), 1)
        for start in () if files else range(0, weight.rows, step):
            digest.update(weight.read(start, min(start + step, weight.rows)).tobytes())
        return digest.hexdigest()


@cache
def _build() -> str:
    """Of the code itself, since two builds of one version number may round differently."""
    package, digest = Path(__file__).parents[2], xxhash.xxh3_128()
    sources = sorted(path for folder in _ARITHMETIC for path in (package / folder).rglob("*.py"))
    try:
        for path in (Path(_native.__file__), *sources):
            digest.update(path.read_bytes())
            # Or the pages of the old code, which is what runs, would be stored under the new code's key.
            changed = path.stat().st_mtime_ns if sys.platform == "win32" else path.stat().st_ctime_ns
            if _IMPORTED < changed <= time.time_ns():
                raise ForerunError(f"{path} has changed since this process started; restart it")
    except OSError as error:
        raise ForerunError(f"cannot read {error.filename}: {error.strerror}") from error
    return digest.hexdigest()
