"""Whatever the native module is given, it answers or raises. `make test-sanitizers` runs this too."""

import json
import subprocess
import sys
from pathlib import Path

from hypothesis import settings

from forerun import _native

# Their only arguments are members of an enum, and each spins for a good part of a second.
TIMED_LOOPS = {"multiply", "multiply_pairs"}


def functions():
    classes = [
        _native.Cache,
        _native.Kalman,
        _native.LocalLink,
        _native.MeshOps,
        _native.Pool,
        _native.Probe,
        _native.Program,
        _native.States,
        _native.SuffixIndex,
        _native.Weights,
    ]
    names = {name for owner in (_native, *classes) for name in vars(owner) if not name.startswith("_")}
    return (
        names
        - {"Finish", "Form", "LinkError", "LocalLink", "MeshOps", "Rule", "is_sender", "size", "usable_isas"}
        - {"TracedJob"}
        - TIMED_LOOPS
    )


def test_no_call_crashes_or_writes_outside_its_own_memory():
    script, count = Path(__file__).with_name("native_calls.py"), settings.default.max_examples
    child = subprocess.run([sys.executable, script, "0", str(count)], capture_output=True, text=True)
    last = child.stdout.rstrip().rpartition("\n")[2]
    assert child.returncode == 0, f"seed {last}: {child.stderr[:4000]}"
    calls = json.loads(last)
    assert set(calls["passed"]) == functions()
    assert min(calls["passed"]["run"], calls["refused"]["run"]) > count  # the cases reach the kernels
