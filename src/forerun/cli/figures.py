"""Measured numbers as text."""

from forerun.measure.drafting_report import Estimate
from forerun.measure.rounds import Figure


def show(figure: Figure | Estimate | None, unit: str = "", scale: float = 1, digits: int = 2) -> str:
    if figure is None:
        return "-"
    middle = figure.median if isinstance(figure, Figure) else figure.value
    text = f"{middle * scale:.{digits}f}{unit}"
    if figure.low is None or figure.high is None:
        return text
    return f"{text} ({figure.low * scale:.{digits}f} to {figure.high * scale:.{digits}f})"
