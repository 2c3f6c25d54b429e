"""Pages and recurrent states. Slabs never move, and kernels find a page through a table of addresses."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.cuda.gpu import Gpu, KernelLaunch, divide_up, power_of_two
from forerun.backends.cuda.kernels import cache as kernels
from forerun.plan.shapes import PAGE, CacheShape, PagedGroup, addresses
from forerun.plan.weights import GROUP, QuantType

_BITS = {QuantType.F16: 16, QuantType.Q8: 8, QuantType.Q4: 4}
_ENTRY = kernels.ENTRY.value
_TILED = "0213"  # a head's tile in one run of memory
_FIRST_PAGES = 4096
_TAKEN_BYTES = 64 << 20


def require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


class DeviceCache:
    """The pages of each paged group, and the recurrent states."""

    def __init__(self, gpu: Gpu, shape: CacheShape) -> None:
        self.gpu, self.shape = gpu, shape
        self.groups = [DevicePages(gpu, group) for group in shape.paged]
        self.states: list[torch.Tensor] = []

    def add_states(self, count: int) -> None:
        if self.shape.state is None or count <= 0:
            raise ValueError("this model has no recurrent state")
        self.states += self.gpu.zeros(count * self.shape.state_bytes, torch.uint8).view(count, -1).unbind()

    def state(self, number: int) -> torch.Tensor:
        require(0 <= number < len(self.states), "a state is out of range")
        return self.states[number]


class DevicePages:
    """One paged group's slabs, and its table of addresses."""

    def __init__(self, gpu: Gpu, shape: PagedGroup) -> None:
        require(shape.head_size % 16 == 0, "a head's size must be a multiple of 16")
        self.gpu, self.shape = gpu, shape
        self.table = gpu.zeros(_FIRST_PAGES * _ENTRY, torch.int64)
        self._entries = np.empty(0, np.int64)  # each page's place in the table
        self._scratch: list[int] = []
        self.dense = True
        self._used = 0
        self.slabs: list[torch.Tensor] = []
        self._spare: dict[int, list[torch.Tensor]] = {}  # slabs, by size
        self._bits = _BITS[shape.keys], 0 if shape.latent else _BITS[shape.values]
        self._widths = [shape.head_size * bits // 16 for bits in self._bits]
        self._widths += [shape.head_size // GROUP * form.quantized for form in (shape.keys, shape.values)]

    @property
    def version(self) -> tuple[int, bool]:
        """Graphs are stale once it has changed."""
        return len(self.table), self.dense

    @property
    def constants(self) -> dict[str, int]:
        size, (keys, values) = self.shape.head_size, self._bits
        return {"KEY_BITS": keys, "VALUE_BITS": values, "SIZE": size, "WIDE": power_of_two(size)}

    @property
    def levels(self) -> int:
        """Of the Hadamard matrix that turns a quantized head."""
        return (self.shape.head_size & -self.shape.head_size).bit_length() - 1

    def add(self, count: int, layout: str) -> None:
        order = _TILED if layout == "tiled" else layout
        require(count > 0 and sorted(order) == list("0123"), "a slab needs pages, and an order of four axes")
        self._entries = np.concatenate([self._entries, self._add(count, order, self.shape.layers)])
        self.dense &= order[-1] == "3"

    def scratch(self, count: int) -> NDArray[np.int64]:
        """The places of so many pages that hold one layer, whichever is running."""
        if count > len(self._scratch):
            self._scratch += self._add(max(count - len(self._scratch), 16), _TILED, 0)
        return np.array(self._scratch[:count], np.int64)

    def entries_of(self, pages: list[int]) -> NDArray[np.int64]:
        """Their places in the table."""
        numbers = np.array(pages, np.int64)
        require(not (numbers.view(np.uint64) >= len(self._entries)).any(), "a page is out of range")
        return self._entries[numbers]

    def slots_of(self, slots: list[int]) -> list[int]:
        entries = self.entries_of([address // PAGE for address in slots]).tolist()
        return [entry * PAGE + address % PAGE for entry, address in zip(entries, slots, strict=True)]

    def copy_slots(self, source: "DevicePages", sources: list[int], targets: list[int]) -> None:
        require(len(sources) == len(targets), "sources and targets must pair up")
        require(source.shape == self.shape, "slots move only between caches of one shape")
        read, written = source.slots_of(sources), self.slots_of(targets)
        one = self.gpu.upload(np.ones(1, np.int32))
        for run in _independent(read, written, source is self):
            move = np.full((2, PAGE), -1, np.int32)
            move[:, : len(read[run])] = read[run], written[run]
            self.gpu.run([self.copying(source, self.gpu.upload(move), one, 1, range(self.shape.layers))])

    def read(self, page: int, count: int) -> NDArray[np.uint8]:
        """A page's first positions as a tiled page on the host, with zeros after them."""
        staging, data = self._staging
        data.zero_()
        staging.copy_slots(self, addresses([page], range(count)), list(range(count)))
        return data.to("cpu", copy=True).numpy()

    def write(self, page: int, count: int, read: NDArray[np.uint8]) -> None:
        staging, data = self._staging
        data.copy_(torch.from_numpy(read))
        self.copy_slots(staging, list(range(count)), addresses([page], range(count)))

    @cached_property
    def _staging(self) -> tuple["DevicePages", torch.Tensor]:
        """One tiled page on the way to or from the host, and its bytes."""
        staging = DevicePages(self.gpu, self.shape)
        staging.add(1, "tiled")
        return staging, staging.slabs[0].view(torch.uint8)

    def copying(
        self, source: "DevicePages", moves: torch.Tensor, count: torch.Tensor, programs: int, layers: range
    ) -> KernelLaunch:
        heads = max(self.gpu.tiles.heads // 16, 1)
        grid = (programs, divide_up(self.shape.kv_heads, heads), len(layers))
        arguments = (self.table, source.table, moves, count, layers.start, self.shape.kv_heads)
        return KernelLaunch(kernels.copy_slots, grid, arguments, {"HEADS": heads}, registers=255)

    def _slab(self, words: int) -> torch.Tensor:
        """They are taken several at a time, since torch gives 20 MB to each one or two of the usual size."""
        if not (spare := self._spare.setdefault(words, [])):
            count = min(len(self.slabs) + 1, divide_up(_TAKEN_BYTES, 2 * words))
            try:
                spare += self.gpu.zeros(count * words, torch.int16).view(count, words).unbind()
            except torch.OutOfMemoryError:  # the one that is needed may still fit
                return self.gpu.zeros(words, torch.int16)
        return spare.pop()

    def _add(self, count: int, order: str, layers: int) -> list[int]:
        """With no layers, every layer has the same words. They start as zeros: values must be finite."""
        words = count * PAGE * self.shape.kv_heads
        slab = self._slab(max(layers, 1) * words * sum(self._widths))
        entries = np.zeros((count, 4, kernels.PLANE.value), np.int64)
        address = slab.data_ptr()
        for plane, width in enumerate(self._widths):
            sizes = dict(zip("0123", (count, PAGE, self.shape.kv_heads, width), strict=True))
            strides = [math.prod(sizes[inner] for inner in order.partition(axis)[2]) for axis in "0123"]
            entries[:, plane, 0] = address + 2 * strides[0] * np.arange(count)
            entries[:, plane, 1:6] = words * width if layers else 0, *strides[1:], width
            address += 2 * max(layers, 1) * words * width
        first, end = self._used, self._used + count
        if end * _ENTRY > len(self.table):
            self.table = torch.cat([self.table, self.gpu.zeros(end * _ENTRY, torch.int64)])
        self.table[first * _ENTRY : end * _ENTRY] = self.gpu.upload(entries.reshape(-1))
        self.slabs.append(slab)
        self._used = end
        return list(range(first, end))


def _independent(sources: list[int], targets: list[int], one_cache: bool) -> Iterator[slice]:
    """Runs of pairs that come out as if in order, when all are read and then all are written."""
    first, written = 0, set[int]()
    for i, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if i - first == PAGE or target in written or (one_cache and source in written):
            yield slice(first, i)
            first, written = i, set()
        written.add(target)
    if written:
        yield slice(first, len(sources))
