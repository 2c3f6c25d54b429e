"""What `tune` finds. These fields are its JSON."""

from dataclasses import dataclass

from forerun.measure.cache.report import Conditions
from forerun.measure.rounds import Figure
from forerun.plan.layout import Layouts


@dataclass(frozen=True, kw_only=True)
class Swept:
    """The attention op's time over the default's, with every page in one layout."""

    compute: str
    layout: str
    prefill: Figure
    decode: Figure


@dataclass(frozen=True, kw_only=True)
class Finalist:
    layouts: Layouts
    single_seconds: Figure
    batch_seconds: Figure
    speedup: Figure  # over the default, in both together
    same_text: bool  # as the default


@dataclass(frozen=True, kw_only=True)
class TuneReport:
    conditions: Conditions  # its layouts are the default
    depth: int
    sweep_depth: int
    sweep: list[Swept]  # best first
    left_out: list[str]  # layouts that the sweep had no time for
    finalists: list[Finalist]  # best first
    winner: Layouts  # the best whose gain is beyond the noise, or else the default
    default_behind: float  # its time over the fastest finalist's, less 1
    profile: str | None  # where the winner was saved

    @property
    def fault(self) -> str:
        changed = ", ".join(label(row.layouts) for row in self.finalists if not row.same_text)
        return changed and f"A LAYOUT CHANGED THE RESULT, which is a fault in forerun: {changed}"


def label(layouts: Layouts) -> str:
    return f"{layouts.compute} {layouts.prompt}-{layouts.decode}"
