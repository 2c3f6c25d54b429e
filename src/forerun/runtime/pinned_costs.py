"""A file of prices, which takes the clock out of drafting."""

import json
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import cast

import numpy as np

from forerun.cache.prefix import PageTable
from forerun.errors import ForerunError
from forerun.load.text import read_text, write_atomically
from forerun.plan.ops import Input
from forerun.runtime.costs import Prices
from forerun.runtime.runner import Runner

_VERSION = 1
_KEYS = ("seconds_per_byte", "seconds_per_multiply")


def pin_costs(path: str | os.PathLike[str], runners: Mapping[str, Runner], optional: Container[str]) -> None:
    """Pins each runner to the prices under its name. A missing file is measured and written first.

    One that is `optional` takes the target's prices if the file has none for it: `auto` may find a draft
    today that it did not when the file was written.
    """
    path = Path(os.path.expanduser(path))
    try:
        if not path.exists():
            _write(path, {name: _measure(runner) for name, runner in runners.items()})
        text = read_text(path.read_bytes(), str(path))
    except OSError as error:
        raise ForerunError(f"cannot use {path} for draft_costs: {error.strerror}") from error
    for runner, prices in zip(runners.values(), _parse(text, list(runners), optional, path), strict=True):
        runner.costs.prices, runner.costs.pinned = prices, True


def _measure(runner: Runner) -> Prices:
    table = PageTable()
    try:
        runner.cache.reserve(table, 1)
        for rows in (1, 16) * 4:
            inputs = {op.name: np.zeros((rows, op.size), np.float32) for op in runner.plan.ops_of(Input)}
            runner.run([runner.segment(table, [0] * rows, logits=rows)._replace(inputs=inputs)])
    finally:
        runner.cache.release(table)
    return runner.costs.prices


def _write(path: Path, prices: Mapping[str, Prices]) -> None:
    models = {name: dict(zip(_KEYS, pair, strict=True)) for name, pair in prices.items()}
    write_atomically(path, json.dumps({"version": _VERSION, "models": models}, indent=2) + "\n")


def _parse(text: str, names: list[str], optional: Container[str], path: Path) -> list[Prices]:
    def refusal(cause: str) -> ForerunError:
        return ForerunError(
            f"{path} {cause}; name a file that does not exist, and costs are measured into it"
        )

    try:
        content = json.loads(text)
        if (version := content["version"]) != _VERSION:
            raise refusal(f"has version {version!r}, and this forerun reads version {_VERSION}")
        models = dict(content["models"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise refusal("is not a file of draft costs") from error
    found = []
    for name in names:
        entry = models.get(name, models.get("target") if name in optional else None)
        pair = [entry.get(key) for key in _KEYS] if isinstance(entry, dict) else [None]
        if not all(type(price) is float and 1e-20 < price < 1 for price in pair):
            raise refusal(f"has no usable prices for {name!r}")
        found.append(Prices(*cast(list[float], pair)))
    return found
