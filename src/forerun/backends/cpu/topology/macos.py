"""A Mac's cores, from sysctl. macOS numbers no CPUs and binds no thread, so only the counts mean anything."""

import ctypes
import sys
from collections.abc import Callable

from forerun.backends.cpu.topology.cores import CoreKind, PhysicalCore, Topology


def topology(value: Callable[[str], bytes]) -> Topology:
    def number(name: str) -> int:
        return int.from_bytes(value(name), sys.byteorder)

    levels = [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))] or ["hw"]
    cores: list[PhysicalCore] = []
    for level in levels:
        # An M5 Pro's levels are Super and Performance. macOS 12 names none, and its second is Efficiency.
        name = value(f"{level}.name")
        slow = name.startswith(b"Efficiency") if name else level != levels[0]
        physical = max(number(f"{level}.physicalcpu"), 1)
        each = max(number(f"{level}.logicalcpu") // physical, 1)
        for _ in range(physical):
            first = cores[-1].cpus[-1] + 1 if cores else 0
            kind = CoreKind.EFFICIENCY if slow else CoreKind.PERFORMANCE
            cores.append(PhysicalCore(tuple(range(first, first + each)), kind))
    return Topology(tuple(cores), binds=False)


def sysctl(name: str) -> bytes:
    """Empty if this Mac has no such entry."""
    data, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), data, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else data.raw[: size.value]
