"""What this process may use: cores and memory, as affinity and cgroups limit them."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_UNRECLAIMABLE = ("anon", "shmem", "total_rss")  # version 2 calls it anon, version 1 total_rss


def usable_threads(root: Path = _ROOT) -> int:
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        limit = _read(group / "cpu.max") or version_1
        if found := re.fullmatch(r"(\d+) ([1-9]\d*)", limit):
            # Rounded down: a spinning thread beyond the quota would have the whole process throttled.
            threads = min(threads, max(int(found[1]) // int(found[2]), 1))
    return threads


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can be had without swapping. The page cache counts as free."""
    free = 1024 * _entry(root / "proc/meminfo", "MemAvailable:")
    free = free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(group / name)).isdigit():
                used = sum(_entry(group / "memory.stat", key) for key in _UNRECLAIMABLE)
                free = min(free, max(int(limit) - used, 0))
    return free


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)$", _read(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in version 1 or 2: a limit on any of them binds."""
    listed = _read(root / "proc/self/cgroup")
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", listed, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            mount = mount if mount.is_dir() else mount.with_name(controller)
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _entry(path: Path, key: str) -> int:
    found = re.search(rf"^{key}\s+(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else 0


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
