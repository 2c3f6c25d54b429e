"""The cores that this process may use, and where a pool's threads run on them."""

import os
import sys
from pathlib import Path

from forerun.backends.cpu.topology import linux, macos, windows
from forerun.backends.cpu.topology.cores import CoreKind, Topology
from forerun.backends.cpu.topology.threads import ThreadBinding, bind_threads, default_threads

__all__ = ["CoreKind", "ThreadBinding", "Topology", "bind_threads", "default_threads", "find_topology"]


def find_topology(root: Path = Path("/")) -> Topology:
    if sys.platform == "win32":
        found = windows.topology(windows.processor_records(), windows.allowed_cpus())
    elif sys.platform == "darwin":
        found = macos.topology(macos.sysctl)
    elif sys.platform == "linux":
        found = linux.topology(root, set(os.sched_getaffinity(0)))
    else:
        found = linux.topology(root, set(range(os.cpu_count() or 1)))
    return found
