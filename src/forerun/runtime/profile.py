"""The layouts that `forerun tune` chose: one small file for each model shape, KV type and machine."""

import json
import logging
import os
import tempfile
import zlib
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from forerun.backends.cpu.backend import chosen_isa
from forerun.errors import ForerunError
from forerun.load.home import home_or
from forerun.load.text import read_text, write_atomically
from forerun.options import CACHE_LAYOUTS, COMPUTE_LAYOUTS, Options, pair
from forerun.plan.layout import Layouts
from forerun.plan.ops import Attention, Plan
from forerun.runtime.machine import cpu_name, usable_cpus

_VERSION = 1
_log = logging.getLogger("forerun")


def chosen_layouts(plan: Plan, options: Options, threads: int) -> Layouts:
    """What the options name, and for `auto` what was tuned, or else the defaults."""
    asks = "auto" in (options.kv_layout, options.compute_layout) and options.device in ("auto", "cpu")
    tuned = tuned_layouts(plan, threads) if asks else None
    # Earlier releases ran, and so tuned, with a thread for each logical CPU.
    if asks and not tuned and options.threads is None and (former := usable_cpus()) != threads:
        tuned = tuned_layouts(plan, former)
    return named_layouts(options, tuned or Layouts())


def named_layouts(options: Options, auto: Layouts) -> Layouts:
    compute = auto.compute if options.compute_layout == "auto" else options.compute_layout
    pages = (auto.prompt, auto.decode) if options.kv_layout == "auto" else pair(options.kv_layout)
    return Layouts(compute, *pages)


def tuned_layouts(plan: Plan, threads: int) -> Layouts | None:
    """None if the model was not tuned here. A profile that cannot be used is ignored, with a warning."""
    for folder in filter(os.path.isdir, _folders()):
        path = folder / profile_path(plan, threads).name
        try:
            return _parse(read_text(path.read_bytes(), "it"), _subject(plan, threads))
        except FileNotFoundError:
            pass
        except OSError as error:
            _warn(path, error.strerror)
        except ForerunError as error:
            _warn(path, str(error).partition(";")[0])
    return None


def save_layouts(plan: Plan, threads: int, layouts: Layouts) -> Path:
    path = profile_path(plan, threads)
    content = {"version": _VERSION, **_subject(plan, threads), "layouts": asdict(layouts)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(content, indent=2) + "\n")
    except OSError as error:
        raise _unwritable(path, error) from error
    return path


def check_writable() -> None:
    """Finds before minutes of tuning what would fail after them."""
    folder = _folders()[0]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(folder, error) from error


def query_heads(plan: Plan) -> int:
    return plan.ops_of(Attention)[0].q.width // plan.cache.paged[0].head_size


def profile_path(plan: Plan, threads: int) -> Path:
    """Named by what it is for, so that machines which share a home folder keep their own."""
    subject = json.dumps(_subject(plan, threads), sort_keys=True)
    return _folders()[0] / f"layouts-{zlib.crc32(subject.encode()):08x}.json"


def _folders() -> list[Path]:
    """Where to look, in order. Profiles are saved in the first; earlier releases ignored FORERUN_HOME."""
    if named := os.environ.get("FORERUN_PROFILES"):
        return [Path(os.path.expanduser(named))]
    usual = platformdirs.user_data_path("forerun")
    return [home_or(usual) / "profiles", usual / "profiles"]


def _subject(plan: Plan, threads: int) -> dict[str, dict[str, Any]]:
    """All that the best layouts depend on. The weights are no part of it."""
    shape = plan.cache.paged[0]
    return {
        "machine": {"cpu": cpu_name(), "isa": chosen_isa(), "threads": threads},
        "model": {
            "layers": plan.cache.layers,
            "heads": query_heads(plan),
            "kv_heads": shape.kv_heads,
            "head_size": shape.head_size,
            "keys": shape.keys.value,
            "values": shape.values.value,
        },
    }


def _parse(text: str, subject: dict[str, dict[str, Any]]) -> Layouts:
    try:
        content = json.loads(text)
        if (version := content["version"]) != _VERSION:
            raise ForerunError(f"it has version {version!r:.20}, and this forerun reads version {_VERSION}")
        for name, wanted in subject.items():
            if content[name] != wanted:
                raise ForerunError(f"it was made for another {name}")
        layouts = Layouts(*(content["layouts"][name] for name in ("compute", "prompt", "decode")))
        known = layouts.compute in COMPUTE_LAYOUTS and {layouts.prompt, layouts.decode} <= {*CACHE_LAYOUTS}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ForerunError("it is damaged") from error
    if not known:
        raise ForerunError("it names a layout that this forerun lacks")
    return layouts


def _unwritable(path: Path, error: OSError) -> ForerunError:
    return ForerunError(f"cannot write {path}: {error.strerror}; name another folder in FORERUN_PROFILES")


@cache  # so that it warns once
def _warn(path: Path, cause: str | None) -> None:
    _log.warning("ignoring the profile %s: %s; delete it, or run `forerun tune` again", path, cause)
