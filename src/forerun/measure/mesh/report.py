"""What `bench --mesh` finds. These fields are its JSON."""

from dataclasses import dataclass

from forerun.measure.cache.report import Conditions
from forerun.measure.quality.likelihood import Mean
from forerun.measure.rounds import Figure


@dataclass(frozen=True, kw_only=True)
class Quality:
    """Against exact attention, on the same cache."""

    depth: int
    window: int
    tolerance: float
    tokens: int
    hit_rate: float
    hit_rates: list[float]  # by layer
    kl: Mean
    top1_agreement: Mean
    facts: int
    facts_found: int
    facts_found_exactly: int


@dataclass(frozen=True, kw_only=True)
class MeshSpeed:
    """Speeds are over that of one device."""

    tolerance: float
    hit_rate: float
    seconds: Figure  # of a step
    speedup: Figure
    predicted: float  # from the times of the ops on a device that runs alone
    predicted_side_by_side: float  # from their times in the mesh, where the devices share a memory bus
    share_of_gain: float | None  # of `predicted`; None where that is no gain to speak of


@dataclass(frozen=True, kw_only=True)
class Speeds:
    depth: int
    window: int
    steps: int
    device_threads: int
    op_seconds: dict[str, float]  # of one step on one device, by phase
    one_device_seconds: Figure
    joined_seconds: Figure  # both devices' threads as one device
    joined_speedup: Figure
    meshes: list[MeshSpeed]
    link_seconds: float  # a layer's time that no op accounts for


@dataclass(frozen=True, kw_only=True)
class Projection:
    """From the cost model, and no measurement."""

    depth: int
    times_as_fast: int  # each device, against one of this machine's
    hit_rate: float
    speedup: float


@dataclass(frozen=True, kw_only=True)
class MeshReport:
    conditions: Conditions
    text: str
    quality: list[Quality]
    speeds: list[Speeds]
    projections: list[Projection]
