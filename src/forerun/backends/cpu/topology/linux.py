"""Linux's cores, from sysfs. Where a sandbox hides it, each CPU is a performance core on node 0."""

import re
from collections.abc import Collection
from pathlib import Path

from forerun.backends.cpu.topology.cores import CoreKind, PhysicalCore, Topology

# Shares of the fastest core's speed. Favoured cores lead their peers by up to 6%, and a phone's prime core
# leads its big ones by 20%; Intel's efficiency cores have about 0.75 of the clock.
_PERFORMANCE, _EFFICIENCY = 0.8, 0.5


def topology(root: Path, allowed: set[int]) -> Topology:
    system, siblings, seen = root / "sys/devices/system", dict[int, tuple[int, ...]](), set[int]()
    for cpu in sorted(allowed):
        if cpu not in seen:
            listed = _cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
            siblings[cpu] = tuple(sorted({cpu} | (listed & allowed) - seen))
            seen.update(siblings[cpu])
    nodes: dict[int, int] = {}
    for folder in sorted(system.glob("node/node[0-9]*"), reverse=True):  # faulty firmware lists a CPU twice
        nodes |= dict.fromkeys(_cpu_list(folder / "cpulist"), int(folder.name.removeprefix("node")))
    kinds = _kinds(root, siblings)
    return Topology(tuple(PhysicalCore(cpus, kinds[x], nodes.get(x, 0)) for x, cpus in siblings.items()))


def read_entry(path: Path) -> str:
    """A file of sysfs or procfs, or nothing if this system lacks or hides it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _kinds(root: Path, cpus: Collection[int]) -> dict[int, CoreKind]:
    devices = root / "sys/devices"
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in cpus}
    # Hybrid Intel chips name their small cores. The low-power ones are those with no third-level cache.
    if small := _cpu_list(devices / "cpu_atom/cpus") | _cpu_list(devices / "cpu_lowpower/cpus"):
        kinds = dict.fromkeys(cpus, CoreKind.PERFORMANCE)
        for cpu in small.intersection(cpus):
            cached = (folders[cpu] / "cache/index3").exists()
            kinds[cpu] = CoreKind.EFFICIENCY if cached else CoreKind.LOW_POWER
        return kinds
    speeds = _numbers(folders, "cpu_capacity")
    # Only Intel's clocks tell kinds apart: AMD's compact cores differ from the others in little else.
    if len(set(speeds.values())) == 1 and _is_intel(root):
        speeds = _numbers(folders, "cpufreq/cpuinfo_max_freq")
    best = max(speeds.values())
    return {cpu: _kind(speed / best) for cpu, speed in speeds.items()}


def _kind(share: float) -> CoreKind:
    if share >= _PERFORMANCE:
        return CoreKind.PERFORMANCE
    return CoreKind.EFFICIENCY if share >= _EFFICIENCY else CoreKind.LOW_POWER


def _is_intel(root: Path) -> bool:
    return "GenuineIntel" in read_entry(root / "proc/cpuinfo")


def _numbers(folders: dict[int, Path], name: str) -> dict[int, int]:
    """Each CPU's value, or all ones unless each has one."""
    texts = {cpu: read_entry(folder / name) for cpu, folder in folders.items()}
    known = all(text.isdigit() and int(text) for text in texts.values())
    return {cpu: int(text) if known else 1 for cpu, text in texts.items()}


def _cpu_list(path: Path) -> set[int]:
    """Of the form 0-7,16."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", read_entry(path))
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}
