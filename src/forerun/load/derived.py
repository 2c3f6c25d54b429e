"""Weights made from other weights, which like them are read only when a backend packs them."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.load.weight_file import check_rows
from forerun.plan.weights import QuantType, Weight


def as_matrix(shape: Sequence[int]) -> tuple[int, ...]:
    """A stack of matrices reads as one tall matrix."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else tuple(shape)


def vector(name: str, size: int, values: Callable[[], NDArray[np.floating]]) -> Weight:
    @cache
    def raw() -> NDArray[np.uint8]:
        return np.ascontiguousarray(values(), "<f4").reshape(1, size).view(np.uint8)

    return Weight(name, (size,), QuantType.F32, QuantType.F32, lambda start, stop: raw()[start:stop])


def matrix(name: str, values: NDArray[np.floating]) -> Weight:
    """A small matrix of constants."""
    raw = np.ascontiguousarray(values, "<f4").view(np.uint8)
    return Weight(name, values.shape, QuantType.F32, QuantType.F32, lambda start, stop: raw[start:stop])


def row_range(weight: Weight, first: int, count: int) -> Weight:
    def read(start: int, stop: int) -> NDArray[np.uint8]:
        check_rows(weight.name, count, start, stop)
        return weight.read(first + start, first + stop)

    return replace(weight, shape=(count, weight.columns), read=read)


def reordered(weight: Weight, order: NDArray[np.intp]) -> Weight:
    """These rows of a matrix, or these entries of a vector. It keeps the name."""
    if len(weight.shape) == 1:
        return vector(weight.name, len(order), lambda: weight.floats()[order])

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        check_rows(weight.name, len(order), start, stop)
        if start == stop:
            return weight.read(0, 0)
        wanted = order[start:stop]
        first, last = int(wanted.min()), int(wanted.max())
        if last - first < 2 * len(wanted):  # as a head's rows are: one read, and one copy
            return weight.read(first, last + 1)[wanted - first]
        rows, places = np.unique(wanted, return_inverse=True)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        return np.concatenate([weight.read(int(run[0]), int(run[-1]) + 1) for run in runs])[places]

    return replace(weight, shape=(len(order), weight.columns), read=read)


def padded_rows(weight: Weight, size: int, wider: int) -> Weight:
    """Each run of `size` rows, or of a vector's entries, is followed by zeros up to `wider`."""
    if size == wider:
        return weight
    if len(weight.shape) == 1:
        spare, length = ((0, 0), (0, wider - size)), weight.columns // size * wider
        return vector(weight.name, length, lambda: np.pad(weight.floats().reshape(-1, size), spare))
    rows = weight.rows // size * wider

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        check_rows(weight.name, rows, start, stop)
        first, last = (row // wider * size + min(row % wider, size) for row in (start, stop))
        out = np.zeros((stop - start, weight.stored.nbytes(weight.columns)), np.uint8)  # zero in any type
        out[np.arange(start, stop) % wider < size] = weight.read(first, last)
        return out

    return replace(weight, shape=(rows, weight.columns), read=read)


def padded_columns(weight: Weight, columns: int) -> Weight:
    """A matrix whose rows go on with zeros."""
    if columns == weight.columns:
        return weight
    spare = ((0, 0), (0, weight.stored.nbytes(columns - weight.columns)))
    return replace(weight, shape=(weight.rows, columns), read=lambda *rows: np.pad(weight.read(*rows), spare))


def rearranged(
    weight: Weight, shape: tuple[int, int], change: Callable[[NDArray[Any]], NDArray[Any]]
) -> Weight:
    """A matrix that `change` makes by moving the entries of `weight` about, as in transposing it.

    No block survives that, so a quantized matrix goes on as floats. The whole is held until all is read.
    """
    stored = QuantType.F32 if weight.stored.quantized else weight.stored
    lock, served = threading.Lock(), 0

    @cache
    def whole() -> NDArray[np.uint8]:
        raw = weight.floats() if weight.stored.quantized else weight.read(0, weight.rows)
        entries = raw.view(f"<u{stored.nbytes(1)}").reshape(weight.shape)
        return np.ascontiguousarray(change(entries).reshape(shape)).view(np.uint8)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        nonlocal served
        check_rows(weight.name, shape[0], start, stop)
        with lock:
            rows, served = whole()[start:stop], served + stop - start
            if served >= shape[0]:
                whole.cache_clear()
                served = 0
        return rows

    form = QuantType.F16 if weight.stored.quantized else weight.form
    return replace(weight, shape=shape, stored=stored, form=form, read=read)
