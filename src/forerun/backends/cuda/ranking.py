"""The row softmax and top-k that end a plan, and the rows that stay on the device until they are read."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.cuda.gpu import Gpu, KernelLaunch, PinnedBuffer, divide_up
from forerun.backends.cuda.kernels import ranking as kernels

_CHUNK = kernels.CHUNK.value


class DeviceRows:
    """Each read copies what it names, and no more. The last row that was read is kept until the next step."""

    def __init__(self, gpu: Gpu, rows: torch.Tensor) -> None:
        self._gpu, self._rows = gpu, rows
        self.shape = tuple(rows.shape)
        self.kept: dict[int, NDArray[np.float32]] = {}

    def __getitem__(self, index: int | slice) -> NDArray[np.float32]:
        if isinstance(index, slice):
            return self._fetch(index)
        if index not in self.kept:
            self.kept = {index: self._fetch(index)}
        return self.kept[index]

    def item(self, row: int, token: int) -> float:
        return float(self.kept[row][token] if row in self.kept else self._fetch((row, token)))

    def _fetch(self, index: Any) -> NDArray[np.float32]:
        with self._gpu.active():
            return self._rows[index].to("cpu", copy=True).numpy()


class Ranking:
    def __init__(self, gpu: Gpu, logits: torch.Tensor, rows: int, width: int, k: int) -> None:
        self._gpu, self._logits, self._width, self._k = gpu, logits, width, k
        self._chunks = divide_up(width, _CHUNK)
        kinds = (torch.int64, torch.float32, torch.float32)
        self._summary = [gpu.zeros(rows * self._chunks, kind) for kind in kinds]
        self._best = gpu.zeros(rows * k, torch.int32)
        self._ids = PinnedBuffer(gpu, rows * k, torch.int32)
        self._values = PinnedBuffer(gpu, rows * k, torch.float32)
        self._log_sums = PinnedBuffer(gpu, rows, torch.float64)
        self._whole = DeviceRows(gpu, logits[: rows * width].view(rows, width))
        ids, values = self._ids.host.reshape(rows, k), self._values.host.reshape(rows, k)
        self.found = ids, values, self._log_sums.host, self._whole

    def launches(self, bucket: int, count: torch.Tensor) -> list[KernelLaunch]:
        tiles, chunks, k = self._gpu.tiles, self._chunks, self._k
        listed, programs = min(chunks, k) * _CHUNK, min(bucket, tiles.programs)
        ranks = {"MINE": tiles.ranked, "OTHERS": min(4 * tiles.ranked, 256)}
        summarized = (*self._summary, self._logits, count, self._width, chunks)
        chunked = (self._best, self._log_sums.device, *self._summary, count, chunks, k)
        found = self._ids.device, self._values.device
        ranked = (*found, self._best, self._logits, count, self._width, listed, k)
        taken = tiles.ranked
        every_chunk = (divide_up(bucket * chunks, taken),)
        return [
            KernelLaunch(kernels.summarize, every_chunk, summarized, {"TAKEN": taken}),
            KernelLaunch(kernels.best_chunks, (divide_up(chunks, taken), programs), chunked, ranks),
            KernelLaunch(kernels.best_tokens, (divide_up(listed, taken), programs), ranked, ranks),
        ]

    def pull(self, rows: int) -> None:
        self._whole.kept = {}
        self._ids.pull(rows * self._k)
        self._values.pull(rows * self._k)
        self._log_sums.pull(rows)
