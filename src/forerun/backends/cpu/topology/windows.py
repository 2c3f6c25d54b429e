"""Windows' cores, from GetLogicalProcessorInformationEx. A CPU's number is 64 * group + index."""

import ctypes
import struct
import sys
from collections.abc import Iterator

from forerun.backends.cpu.topology.cores import CoreKind, PhysicalCore, Topology

_GROUP = 64
_CORE, _NODE, _CACHE, _ALL = 0, 1, 2, 0xFFFF  # LOGICAL_PROCESSOR_RELATIONSHIP
_GROUP_AFFINITY = struct.Struct("<QH6x")


def topology(records: bytes, allowed: set[int] | None) -> Topology:
    """`allowed` is None if the process may use every CPU."""
    classes: dict[tuple[int, ...], int] = {}  # the higher, the faster
    nodes: dict[int, int] = {}
    cached = set[int]()
    for relation, body in _split(records):
        if relation == _CORE:
            classes[_cpus(body, 22)] = body[1]
        elif relation == _NODE:
            nodes |= dict.fromkeys(_cpus(body, 22), int.from_bytes(body[:4], "little"))
        elif relation == _CACHE and body[0] == 3:
            cached.update(_cpus(body, 30))
    cores, fastest = [], max(classes.values())
    for cpus, rank in sorted(classes.items()):
        slower = CoreKind.LOW_POWER if cached and cpus[0] not in cached else CoreKind.EFFICIENCY
        kind = CoreKind.PERFORMANCE if rank == fastest else slower
        if usable := tuple(cpu for cpu in cpus if allowed is None or cpu in allowed):
            cores.append(PhysicalCore(usable, kind, nodes.get(cpus[0], 0), cpus[0] // _GROUP))
    return Topology(tuple(cores))


def _split(records: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(records):
        relation, size = struct.unpack_from("<II", records, at)
        yield relation, records[at + 8 : at + size]
        at += size


def _cpus(body: bytes, at: int) -> tuple[int, ...]:
    """A count, which Windows 10 leaves at 0 for one, and then a mask for each group."""
    count = max(int.from_bytes(body[at : at + 2], "little"), 1)
    masks = _GROUP_AFFINITY.iter_unpack(body[at + 2 :][: count * _GROUP_AFFINITY.size])
    return tuple(cpu for mask, group in masks for cpu in _numbered(mask, group))


def _numbered(mask: int, group: int) -> list[int]:
    return [group * _GROUP + index for index in range(_GROUP) if mask >> index & 1]


if sys.platform == "win32":

    def processor_records() -> bytes:
        ask = ctypes.WinDLL("kernel32", use_last_error=True).GetLogicalProcessorInformationEx
        size = ctypes.c_uint32(0)
        ask(_ALL, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        if not ask(_ALL, records, ctypes.byref(size)):
            raise ctypes.WinError(ctypes.get_last_error())
        return records.raw[: size.value]

    def allowed_cpus() -> set[int] | None:
        """None unless the process's affinity was narrowed, which keeps it within one group."""
        kernel, own, every = ctypes.WinDLL("kernel32"), ctypes.c_size_t(), ctypes.c_size_t()
        process, thread = ctypes.c_void_p(-1), ctypes.c_void_p(-2)  # the handles that mean "this one"
        kernel.GetProcessAffinityMask(process, ctypes.byref(own), ctypes.byref(every))
        if own.value in (0, every.value):
            return None
        affinity = ctypes.create_string_buffer(_GROUP_AFFINITY.size)
        kernel.GetThreadGroupAffinity(thread, affinity)
        return set(_numbered(own.value, _GROUP_AFFINITY.unpack(affinity.raw)[1]))
