"""A pytest plugin that tests another build of the native module: the one in the folder FORERUN_TEST_BUILD."""

import importlib.util
import os
import sys
from pathlib import Path

import forerun

[library] = Path(os.environ["FORERUN_TEST_BUILD"]).glob("_native*.so")
spec = importlib.util.spec_from_file_location("forerun._native", library)
sys.modules["forerun._native"] = forerun._native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(forerun._native)


def pytest_report_header():
    return f"{library}: {', '.join(forerun._native.usable_isas())}"
