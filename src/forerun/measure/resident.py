"""The memory that this process holds. The peer's worker runs this file too, so it imports nothing of ours."""

from __future__ import annotations

import re
import sys
from pathlib import Path


def holding() -> dict[str, int | None]:
    """Resident memory counts the pages of mapped files, which the system may drop and read again."""
    return {"resident": resident_bytes(), "peak": _peak_bytes(), "file_backed": _status("RssFile") or None}


def resident_bytes() -> int:
    """Where the system reports only the peak, that stands in."""
    if sys.platform == "win32":
        return _working_set()[1]
    return _status("VmRSS") or _peak_bytes()


if sys.platform == "win32":
    import ctypes

    def _working_set() -> tuple[int, int]:
        """Its peak, and its size now. The peer's Python may lack psutil."""
        counters = (ctypes.c_uint64 * 9)()  # PROCESS_MEMORY_COUNTERS
        ctypes.windll.psapi.GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return counters[1], counters[2]

    def _peak_bytes() -> int:
        return _working_set()[0]

else:
    import resource

    def _peak_bytes() -> int:
        # On Linux, getrusage's peak starts at that of the parent process, so it is the second choice.
        unit = 1 if sys.platform == "darwin" else 1024
        return _status("VmHWM") or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _status(key: str) -> int:
    try:
        found = re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text(errors="replace"))
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0
