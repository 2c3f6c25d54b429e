"""What this process may use: cores and memory, as affinity and cgroups limit them."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from forerun.backends.cpu.topology import default_threads, find_topology
from forerun.backends.cpu.topology.linux import read_entry

_ROOT = Path("/")
_UNRECLAIMABLE = ("anon", "shmem", "total_rss")  # version 2 calls it anon, version 1 total_rss


def usable_threads(root: Path = _ROOT) -> int:
    """The default size of a pool: the physical performance cores, within the quota."""
    return _within_quota(default_threads(find_topology(root)), root)


def usable_cpus(root: Path = _ROOT) -> int:
    """Logical CPUs of every kind, within the quota."""
    return _within_quota(len(find_topology(root).cpus), root)


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can be had without swapping. The page cache counts as free."""
    if sys.platform == "linux":
        free = 1024 * _entry(root / "proc/meminfo", "MemAvailable:")
        free = free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # a sandbox may hide /proc
    else:
        import psutil  # slow to import, and Linux does without

        free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := read_entry(group / name)).isdigit():
                used = sum(_entry(group / "memory.stat", key) for key in _UNRECLAIMABLE)
                free = min(free, max(int(limit) - used, 0))
    return free


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)$", read_entry(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()


def _within_quota(threads: int, root: Path) -> int:
    for group in _cgroups(root, "cpu"):
        version_1 = f"{read_entry(group / 'cpu.cfs_quota_us')} {read_entry(group / 'cpu.cfs_period_us')}"
        limit = read_entry(group / "cpu.max") or version_1
        if found := re.fullmatch(r"(\d+) ([1-9]\d*)", limit):
            # Rounded down: a spinning thread beyond the quota would have the whole process throttled.
            threads = min(threads, max(int(found[1]) // int(found[2]), 1))
    return threads


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in version 1 or 2: a limit on any of them binds."""
    listed = read_entry(root / "proc/self/cgroup")
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", listed, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            mount = mount if mount.is_dir() else mount.with_name(controller)
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _entry(path: Path, key: str) -> int:
    found = re.search(rf"^{key}\s+(\d+)", read_entry(path), re.MULTILINE)
    return int(found[1]) if found else 0
