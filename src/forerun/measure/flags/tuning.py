"""The settings of `forerun tune`."""

from dataclasses import dataclass

from forerun.errors import ForerunError
from forerun.measure.flags.base import LAYOUTS, MESH, ROUNDS, UNDRAFTED, refuse, unused
from forerun.options import Options, check_fields, option

TUNED_DEPTH, LEAST_TUNED_DEPTH = 4096, 128


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    seconds: float = option(60, float, "Start no further layout of the sweep after this long.", low=0)
    depth: int | None = option(
        None, int, f"Tokens in the cache. Default: {TUNED_DEPTH}, or what fits.", low=LEAST_TUNED_DEPTH
    )
    finalists: int = option(3, int, "Layouts to confirm end to end, beside the default.", low=1, high=16)
    rounds: int = option(ROUNDS, int, "Rounds of the confirmation.", low=3, high=1000)
    save: bool = option(True, bool, "Save the winner, for the layout auto to find.")
    plot: str | None = option(None, str, "Draw the results to a .png, .svg or .pdf file.")

    def __post_init__(self) -> None:
        check_fields(self)

    def check(self, options: Options) -> None:
        if options.device in ("reference", "cuda"):
            raise ForerunError(f"the {options.device} backend has no layouts to tune; leave out --device")
        used = UNDRAFTED - MESH - LAYOUTS - {"device_timeout", "gpu_layers", "cpu_experts"}
        refuse(unused(options, used, undrafted=True), "on tune")
