"""What `tune` tries, and for how long."""

from dataclasses import dataclass

from forerun.errors import ForerunError
from forerun.measure.settings import ROUNDS, given, refuse, unused_undrafted
from forerun.options import Options, check_fields, option

DEPTH = 4096
LEAST_DEPTH = 128
_MESH = ("attention_speculation", "attention_window", "devices", "device_timeout")


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    seconds: float = option(60, float, "Start no further layout of the sweep after this long.", low=0)
    depth: int | None = option(
        None, int, f"Tokens in the cache. Default: {DEPTH}, or what the context holds.", low=LEAST_DEPTH
    )
    finalists: int = option(3, int, "Layouts to confirm end to end, beside the default.", low=1, high=16)
    rounds: int = option(ROUNDS, int, "Rounds of the confirmation.", low=3, high=1000)
    save: bool = option(True, bool, "Save the winner, for the layout auto to find.")

    def __post_init__(self) -> None:
        check_fields(self)

    def check_against(self, options: Options) -> None:
        if options.device in ("reference", "cuda"):
            raise ForerunError(f"the {options.device} backend has no layouts to tune; leave out --device")
        layouts = [name for name in given(options) if name.endswith("_layout") or name in _MESH]
        refuse([*layouts, *unused_undrafted(options)], "on tune")
