"""What the machine can do at best: how fast it reads memory, and how fast it multiplies."""

import re
from functools import cached_property
from itertools import product
from pathlib import Path

from forerun import _native
from forerun.backends.cpu import CpuBackend, chosen_isa
from forerun.backends.cpu.backend import new_pool
from forerun.plan.batch import Backend
from forerun.plan.weights import QuantType
from forerun.runtime.machine import free_memory

_STREAMS = (1, 2, 4, 8)
_AHEAD = (0, 1024, 4096)  # bytes of software prefetch
_CACHES = 16  # times the last-level cache, so that what stays in it adds little
_LEAST_BYTES = 512 << 20
_PROBE_BYTES = 4 << 20  # the smallest buffer that a probe takes


class MachineLimits:
    """Probes on the backend's own threads and instruction set."""

    def __init__(self, backend: Backend, threads: int) -> None:
        if isinstance(backend, CpuBackend):
            self._isa, self._pool = backend.isa, backend.pool
        else:
            self._isa, self._pool = chosen_isa(), new_pool(threads)

    def bandwidth(self) -> float:
        """Bytes a second. Which loop is fastest differs between CPUs, so all are tried."""
        return max(self._buffer.read(streams, ahead) for streams, ahead in product(_STREAMS, _AHEAD))

    def peak(self, form: QuantType) -> float:
        """Multiply-adds a second, with the instructions that this form's matmul uses."""
        probe = _native.Probe(self._isa, self._pool, _PROBE_BYTES)
        return max(probe.multiply(_native.Form[form.name]) for _ in range(3))

    def pair_peak(self) -> float:
        """Multiply-adds a second of 16-bit integers, as attention does them on quantized values."""
        probe = _native.Probe(self._isa, self._pool, _PROBE_BYTES)
        return max(probe.multiply_pairs() for _ in range(3))

    @cached_property
    def _buffer(self) -> _native.Probe:
        size = min(max(_CACHES * last_level_cache(), _LEAST_BYTES), free_memory() // 2)
        return _native.Probe(self._isa, self._pool, max(size, _PROBE_BYTES))


def last_level_cache() -> int:
    """In bytes, or 0 where the system does not say."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = (re.match(r"(\d+)K", file.read_text()) for file in files)
    return max((1024 * int(size[1]) for size in sizes if size), default=0)
