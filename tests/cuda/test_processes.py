"""Triton reads TRITON_INTERPRET when it is imported, and its interpreter patches it for good. So the files in
device/ run in processes of their own. They also run on a GPU: `pytest tests/cuda/device/run_*.py`."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(find_spec("triton") is None, reason="Triton is published for Linux only"),
]


@pytest.mark.parametrize(
    ("name", "interpreted"),
    [
        ("run_ops.py", True),
        ("run_plans.py", True),
        ("run_models.py", True),
        ("run_split.py", True),
        ("fit_cards.py", False),
        ("compile_kernels.py", False),
    ],
)
def test_in_a_process(name, interpreted, tmp_path):
    settings = {"TRITON_INTERPRET": str(int(interpreted)), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).parent / "device" / name,
    ]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert "skipped" not in done.stdout
