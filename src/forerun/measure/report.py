"""What a benchmark gives back: its values, which are its JSON, and tables of them for a reader."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from forerun.measure.rounds import Estimate, Figure, Finding
from forerun.options import format_size

Cells = Sequence[str]

SPREAD = "median (lowest to highest)"
# A value's name gives its unit: the first pattern that it holds has the suffix, the scale and the digits.
_UNITS = {
    "(tokens|texts)_per_second": ("", 1, ".1f"),
    "cosine": ("", 1, ".5f"),
    "bytes_per_second|bandwidth": (" GB/s", 1e-9, ".1f"),
    "peak": (" GMAC/s", 1e-9, ".1f"),
    "times": ("x", 1, ".2f"),
    "speedup|predicted": ("x", 1, ".3f"),
    "share|hit_rate|acceptance|agreement": ("%", 100, ".1f"),
    "tokens$": ("", 1, ".0f"),
    "": ("", 1, ".3g"),
}
_TIMES = ((" s", 1.0, ".2f"), (" ms", 1e3, ".2f"), (" us", 1e6, ".2f"), (" ns", 1e9, ".2f"))


class Report(Finding):
    """A benchmark's findings. What it shows, and any cause to fail the command, are no part of its JSON."""

    __slots__ = ("failure", "shown")

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self.shown: list[str | list[Cells]] = []  # lines, and rows to align
        self.failure: str | None = None

    def heading(self, ran: Finding, *more: Cells, figures: str = SPREAD) -> None:
        """`ran` has the conditions of the run."""
        model = f"{ran.model} (weights in {ran.weights})"
        layouts = f"layout {ran.layouts.prompt}-{ran.layouts.decode}, compute {ran.layouts.compute}"
        rows = [
            ("model", model if ran.model else "none: synthetic, one layer's attention on random rows"),
            ("cache", f"{ran.kv}; {layouts}"),
            ("machine", f"{ran.cpu}, {ran.isa}, threads: {ran.threads}"),
        ]
        self.shown.append([*rows, *more, ("figures", f"{figures}, rounds: {ran.rounds}")])

    def fail_if_changed(self, what: str, places: Iterable[str]) -> None:
        """For what promises to change no result."""
        if where := "; ".join(places):
            self.failure = f"{what}, which is a fault in forerun: {where}"

    def section(self, title: str, rows: Iterable[Cells]) -> None:
        self.shown += [f"\n{title}", [("", *row) for row in rows]]

    def table(self, title: str, rows: Iterable[Finding], keys: str = "", /, **headings: str) -> None:
        """A column for each of `keys` and `headings`, or with no keys for all, unless it is always empty."""
        if not (values := [vars(row) for row in rows]):
            return
        wanted = dict.fromkeys([*keys.split(), *headings]) if keys else values[0]
        columns = [x for x in wanted if any(row.get(x) is not None for row in values)]
        cells = [[show(row.get(key), key) for key in columns] for row in values]
        self.section(title, [[headings.get(key, _heading(key)) for key in columns], *cells])


def by_arm(arms: Mapping[str, Finding]) -> list[Finding]:
    return [Finding(arm=name, **vars(found)) for name, found in arms.items()]


def show(value: Any, name: str = "") -> str:
    """As text, in the unit that the value's name implies."""
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "NO"}[value]
    middle = value.median if isinstance(value, Figure) else getattr(value, "value", value)
    if name.endswith("_bytes"):
        return format_size(middle)
    if isinstance(value, str | int):
        return str(value)
    suffix, scale, digits = next(unit for pattern, unit in _UNITS.items() if re.search(pattern, name))
    if "seconds" in name:
        suffix, scale, digits = next((x for x in _TIMES if middle * x[1] >= 1), _TIMES[-1])
    text = f"{middle * scale:{digits}}{suffix}"
    if isinstance(value, Figure | Estimate) and value.low is not None and value.high is not None:
        return f"{text} ({value.low * scale:{digits}} to {value.high * scale:{digits}})"
    return text


def hit_rates(by_layer: Sequence[float]) -> str:
    each = " ".join(f"{100 * rate:.0f}" for rate in by_layer)
    return f"{sum(by_layer) / len(by_layer):.0%} (by layer: {each})"


def plain(value: Any) -> Any:
    """As the dicts and lists that JSON has."""
    if isinstance(value, Finding) or is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def _heading(key: str) -> str:
    words = re.sub("_(seconds|bytes)$", "", key).replace("_per_second", "/s").replace("_", " ")
    return "time" if words == "seconds" else words
