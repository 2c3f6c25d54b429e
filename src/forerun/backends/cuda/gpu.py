"""A stream on a GPU, or Triton's interpreter in its place: memory, launches and graphs."""

import gc
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton.runtime.errors import OutOfResources

from forerun.backends.cuda import choice
from forerun.backends.cuda.kernels.shared import INTERPRETED
from forerun.errors import ForerunError, GpuMemoryError

_NO_MEMORY = (
    "the GPU is out of memory; try a smaller context or prefill_chunk, fewer gpu_layers, or weights=q4"
)
OVERLAPS_FROM = (9, 0)  # the first cards on which a kernel can start before the last has ended
_ALONE = threading.RLock()  # a process captures one graph at a time, and the interpreter has global state


@dataclass(frozen=True)
class Tiles:
    """How much one program takes. The interpreter's time goes by programs, so there each takes far more."""

    rows: int = 1  # of an op on whole rows
    heads: int = 4
    columns: int = 1024
    outputs: int = 64  # of a stretch, by which a matrix's parts are counted
    least_part: int = 8  # groups
    span: int = 8  # tiles of attention
    state_columns: int = 16
    ranked: int = 32  # keys that one program ranks, against 4 times as many at a time
    programs: int = 4096  # on an axis whose programs loop
    partial_bytes: int = 128 << 20


_INTERPRETER = Tiles(32, 64, 256, 256, 4, 2, 128, 256, 1, 1 << 20)


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@dataclass(frozen=True)
class KernelLaunch:
    """Everything is fixed, as a graph needs it. It keeps alive the tensors whose addresses a graph holds."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: Mapping[str, Any] = field(default_factory=dict)
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # unless told, the assembler may spill a little to fit one more block
    ampere: bool = False  # keeps later cards to Ampere's tensor-core instruction, which small tiles use

    @property
    def overlaps(self) -> bool:
        """Such a kernel waits for those before it by itself, and so may be started before they end."""
        return "OVERLAP" in self.kernel.arg_names

    def keywords(self, overlap: bool, early: bool) -> dict[str, Any]:
        """`overlap` says that the card can do that, and `early` that this launch does."""
        overlapping = {"OVERLAP": overlap, "launch_pdl": overlap and early} if self.overlaps else {}
        # Left to itself, the compiler would fuse a multiply and an add in one tile's code and not another's.
        return {
            **self.constants,
            **overlapping,
            **({"arch": "sm80"} if self.ampere else {}),
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers,
            "enable_fp_fusion": False,
        }


class Gpu:
    def __init__(self, *, abstract: bool = False, overlap: bool = False) -> None:
        """An abstract one holds no memory and runs nothing. Its launches can be counted and compiled.

        With `overlap` a kernel starts before the last has ended, if the card can do that. Only the report
        asks for it, since no card has yet shown that it keeps the bits.
        """
        self.abstract, self.allocated = abstract, 0
        self.device = torch.device("meta" if abstract else "cpu" if INTERPRETED else f"cuda:{choice.index()}")
        self.tiles = _INTERPRETER if INTERPRETED else Tiles()
        self.stream: Any = None
        self.processors, self.overlaps = 1 if INTERPRETED else 128, False
        if self.device.type == "cuda":
            self.stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
            self.processors = torch.cuda.get_device_properties(self.device).multi_processor_count
            self.overlaps = overlap and torch.cuda.get_device_capability(self.device) >= OVERLAPS_FROM

    @contextmanager
    def active(self) -> Iterator[None]:
        """All work goes on one stream, and so is in order. A thread has a current device of its own.

        A tensor made in the caller's inference mode could not be written by any other thread.
        """
        with torch.inference_mode(False):
            if self.stream is None:
                yield
                return
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                yield

    @contextmanager
    def working(self) -> Iterator[None]:
        """As `active`, and the device's faults become errors of one line."""
        try:
            with self.active():
                yield
        except torch.OutOfMemoryError as error:
            raise GpuMemoryError(_NO_MEMORY) from error
        except OutOfResources as error:
            raise ForerunError(
                f"this GPU has too little {error.name} for the model; use device=cpu"
            ) from error
        except RuntimeError as error:  # the driver's own, as when it has no room for a graph or a kernel
            if "out of memory" in str(error):
                raise GpuMemoryError(_NO_MEMORY) from error
            if "CUDA" in str(error):
                raise ForerunError(f"the GPU failed ({choice.first_line(error)}); use device=cpu") from error
            raise

    def zeros(self, count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        self.allocated += max(count, 1) * dtype.itemsize
        return torch.zeros(max(count, 1), dtype=dtype, device=self.device)

    def upload(self, values: NDArray[Any]) -> torch.Tensor:
        """A copy from pageable memory has read its source by the time that it returns."""
        return torch.from_numpy(np.array(values, order="C")).to(self.device, non_blocking=True)

    def wait(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()

    def run(self, launches: Sequence[KernelLaunch]) -> None:
        with _ALONE, np.errstate(all="ignore"):
            early = False  # so what any other kernel has written is whole before an overlapping one starts
            for launch in launches:
                launch.kernel[launch.grid](*launch.arguments, **launch.keywords(self.overlaps, early))
                early = launch.overlaps

    def warm(self, launches: Sequence[KernelLaunch]) -> None:
        """Compiles and loads the kernels. The interpreter has nothing to compile."""
        if self.stream is not None:
            self.run(launches)

    def capture(self, launches: Sequence[KernelLaunch]) -> Callable[[], None]:
        """They must have run once: capture forbids loading a kernel, as it does allocating and waiting."""
        if self.stream is None or not launches:
            return lambda: self.run(launches)
        graph = torch.cuda.CUDAGraph()
        # Torch hands out 32 streams in turn, so another model may share ours, and its work would be captured.
        # Those of high priority are another 32.
        apart = torch.cuda.Stream(self.device, priority=-1)  # type: ignore[no-untyped-call]
        # Not `torch.cuda.graph`, which waits for the whole device, where a peer's stream may wait for ours.
        with _ALONE, _no_collection(), torch.cuda.stream(apart):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.run(launches)
            finally:
                graph.capture_end()
        return graph.replay


def release_unused() -> None:
    """Torch would keep freed memory from the driver, which needs some for graphs, and from other programs."""
    with _ALONE, suppress(RuntimeError):  # a card that has failed refuses this too
        torch.cuda.empty_cache()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph in the midst of a capture would spoil it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class PinnedBuffer:
    """An array on the device with a pinned twin. Copies do not wait, so touch `host` only between steps."""

    def __init__(self, gpu: Gpu, count: int, dtype: torch.dtype) -> None:
        self._gpu = gpu
        self.moves = 0  # each makes the graphs that hold its address stale
        self._allocate(count, dtype)

    def fill(self, values: NDArray[Any]) -> None:
        if values.size > len(self.host):
            self._allocate(2 * values.size, self.device.dtype)
            self.moves += 1
        self.host[: values.size] = values.reshape(-1)
        self.push(values.size)

    def push(self, count: int) -> None:
        if count:
            self.device[:count].copy_(self._pinned[:count], non_blocking=True)

    def pull(self, count: int, source: torch.Tensor | None = None) -> None:
        if count:
            self._pinned[:count].copy_((self.device if source is None else source)[:count], non_blocking=True)

    def _allocate(self, count: int, dtype: torch.dtype) -> None:
        """If either half is refused, both stay as the graphs know them."""
        pinned = torch.empty(count, dtype=dtype, device="cpu", pin_memory=self._gpu.stream is not None)
        self.device, self._pinned = self._gpu.zeros(count, dtype), pinned
        self.host: NDArray[Any] = self._pinned.numpy()
