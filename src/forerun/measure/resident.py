"""The memory that this process holds."""

import re
import resource
import sys
from pathlib import Path


def resident_bytes() -> int:
    """Where the system reports only the peak, that stands in."""
    return _status("VmRSS") or peak_bytes()


def peak_bytes() -> int:
    # On Linux, getrusage's peak starts at that of the parent process, so it is the second choice.
    unit = 1 if sys.platform == "darwin" else 1024
    return _status("VmHWM") or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _status(key: str) -> int:
    try:
        found = re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text(errors="replace"))
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0
