"""What `bench --mesh` sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError
from forerun.measure.settings import (
    BenchSettings,
    LongContext,
    Workload,
    given,
    listed,
    refuse,
    unused_undrafted,
)
from forerun.options import Options, Spec, check_fields, option

DEPTHS = (2048, 7168)
_TOLERANCES, _WINDOWS = (0.05, 0.1, 0.2, 0.3), (128, 256, 512)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    text: str | None = option(None, str, "For --mesh: a file of real text, longer than the greatest depth.")
    tolerances: Sequence[str] | None = option(
        None, list[str], f"For --mesh: values of --attention-speculation. Default: {str(_TOLERANCES)[1:-1]}."
    )
    windows: Sequence[str] | None = option(
        None, list[str], f"For --mesh: values of --attention-window. Default: {str(_WINDOWS)[1:-1]}."
    )
    scored_tokens: int = option(192, int, "For --mesh: tokens to score at each depth.", low=1)
    facts: int = option(4, int, "For --mesh: facts to plant for each depth, and ask for.", low=0)
    plot: str | None = option(None, str, "For --mesh: draw the quality to a .png, .svg or .pdf file.")

    def __post_init__(self) -> None:
        check_fields(self)
        _ = self.tolerance_values, self.window_values

    @property
    def tolerance_values(self) -> list[float]:
        return _numbers("tolerances", self.tolerances, Spec(float, "", low=0)) or list(_TOLERANCES)

    @property
    def window_values(self) -> list[int]:
        return _numbers("windows", self.windows, Spec(int, "", low=1, high=1 << 24)) or list(_WINDOWS)

    def check_against(
        self, wanted: LongContext, settings: BenchSettings, workload: Workload, options: Options
    ) -> None:
        """Refuses a flag that would have no effect."""
        if not wanted.mesh:
            refuse(given(self), "without --mesh")
            return
        own = [x for x in given(options) if x.startswith("attention_") or x == "devices"]
        usable = ["mesh", "depth"] + (
            ["rounds", "decode_tokens", "trace"] if wanted.mesh != "quality" else []
        )
        others = [*given(wanted), *given(settings), *given(workload), *unused_undrafted(options), *own]
        refuse(others, f"with --mesh {wanted.mesh}", but=usable)
        if wanted.mesh == "speed":
            refuse(given(self), "with --mesh speed", but=("text", "tolerances", "windows"))
        if self.text is None:
            raise ForerunError("hit rates depend on the text; give --mesh a file of real text with --text")


def _numbers(name: str, texts: Sequence[str] | None, spec: Spec) -> list[Any]:
    try:
        return sorted({spec.check(name, spec.kind(text)) for text in listed(texts)})
    except ValueError:
        raise ForerunError(
            f"--{name} takes numbers separated by commas, not {','.join(texts or ())!r}"
        ) from None
