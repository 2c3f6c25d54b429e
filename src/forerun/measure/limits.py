"""What the machine can do at best: how fast it reads memory, and how fast it multiplies."""

import re
from functools import cached_property
from itertools import product
from pathlib import Path

from forerun import _native
from forerun.backends.cpu import CpuBackend, chosen_isa
from forerun.plan.weights import Form
from forerun.runtime.machine import free_memory
from forerun.runtime.runner import Runner

_STREAMS = (1, 2, 4, 8)
_AHEAD = (0, 1024, 4096)  # bytes of software prefetch
_CACHES = 16  # times the last-level cache, so that what stays in it adds little
_LEAST_BYTES = 512 << 20
_PROBE_BYTES = 4 << 20  # the smallest buffer that a probe takes


class Limits:
    """Probes on the runner's own threads and instruction set."""

    def __init__(self, runner: Runner) -> None:
        if isinstance(runner.backend, CpuBackend):
            self.isa, self._pool = runner.backend.isa, runner.backend.pool
        else:
            self.isa, self._pool = chosen_isa(), _native.Pool(runner.threads)

    def bandwidth(self) -> float:
        """Bytes a second. Which loop is fastest differs between CPUs, so all are tried."""
        return max(self._buffer.read(streams, ahead) for streams, ahead in product(_STREAMS, _AHEAD))

    def peak(self, form: Form) -> float:
        """Multiply-adds a second, with the instructions that this form's matmul uses."""
        probe = _native.Probe(self.isa, self._pool, _PROBE_BYTES)
        return max(probe.multiply(_native.Form[form.name]) for _ in range(3))

    @cached_property
    def _buffer(self) -> _native.Probe:
        size = min(max(_CACHES * _last_level_cache(), _LEAST_BYTES), free_memory() // 2)
        return _native.Probe(self.isa, self._pool, max(size, _PROBE_BYTES))


def _last_level_cache() -> int:
    """In bytes, or 0 where the system does not say."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = (re.match(r"(\d+)K", file.read_text()) for file in files)
    return max((1024 * int(size[1]) for size in sizes if size), default=0)
