"""Measured numbers as text."""

from collections.abc import Iterable, Sequence

from forerun.cli.terminal import write, write_columns
from forerun.measure.drafting.report import Estimate
from forerun.measure.rounds import Figure


def show(figure: Figure | Estimate | None, unit: str = "", scale: float = 1, digits: int = 2) -> str:
    if figure is None:
        return "-"
    middle = figure.median if isinstance(figure, Figure) else figure.value
    text = f"{middle * scale:.{digits}f}{unit}"
    if figure.low is None or figure.high is None:
        return text
    return f"{text} ({figure.low * scale:.{digits}f} to {figure.high * scale:.{digits}f})"


def hit_rates(by_layer: Sequence[float]) -> str:
    each = " ".join(f"{100 * rate:.0f}" for rate in by_layer)
    return f"{sum(by_layer) / len(by_layer):.0%} (by layer: {each})"


def write_section(title: str, rows: Iterable[Sequence[str]]) -> None:
    write(f"\n{title}\n")
    write_columns(("", *row) for row in rows)
