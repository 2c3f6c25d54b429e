"""What `bench` finds with --attention, --depth and --ab. These fields are its JSON."""

from dataclasses import dataclass

from forerun.measure.report import Speed
from forerun.measure.rounds import Figure
from forerun.plan.layout import Layouts


@dataclass(frozen=True, kw_only=True)
class Conditions:
    model: str | None  # None where the cache is synthetic
    weights: str | None
    kv: str
    layouts: Layouts
    cpu: str
    isa: str
    threads: int
    rounds: int


@dataclass(frozen=True, kw_only=True)
class AttentionCost:
    kv: str
    depth: int
    rows: int
    seconds: Figure  # of one layer
    bytes_per_second: Figure
    seconds_per_position: Figure
    limit: str  # "bandwidth" or "arithmetic", whichever allows less
    share_of_limit: Figure
    times_f16: Figure | None  # as a speed
    times_one_row: Figure | None  # as a cost


@dataclass(frozen=True, kw_only=True)
class IdleCost:
    """A short sequence alone, and in a pool whose other pages are full and idle."""

    kv: str
    depth: int
    idle_positions: int
    alone_seconds: Figure
    beside_seconds: Figure
    times_alone: Figure


@dataclass(frozen=True, kw_only=True)
class ShapeCosts:
    kv_heads: int
    head_size: int
    group: int
    cache_bytes: dict[str, int]  # by KV type
    bandwidth: Figure
    peaks: dict[str, Figure]  # multiply-adds a second, by the kind of number
    costs: list[AttentionCost]
    idle: list[IdleCost]


@dataclass(frozen=True, kw_only=True)
class AttentionReport:
    conditions: Conditions
    last_level_cache_bytes: int
    shapes: list[ShapeCosts]


@dataclass(frozen=True, kw_only=True)
class Fill:
    """The whole prompt from an empty cache, taken once."""

    seconds: float
    peer_seconds: float | None
    token_bytes: int  # of keys and values
    resident_growth_bytes: int


@dataclass(frozen=True, kw_only=True)
class DepthReport:
    conditions: Conditions
    main_form: str
    depth: int
    peer: dict[str, str] | None
    fill: Fill | None  # None if the caches are copies of one block
    decode: Speed | None
    prefill: Speed | None
    attention_hit_rates: list[float]  # by layer, in decode; empty where attention is exact


@dataclass(frozen=True, kw_only=True)
class Comparison:
    work: str
    on_seconds: Figure
    off_seconds: Figure
    speedup: Figure  # of on over off
    same_result: bool


@dataclass(frozen=True, kw_only=True)
class SwitchReport:
    conditions: Conditions
    switch: str
    comparisons: list[Comparison]

    @property
    def fault(self) -> str:
        changed = "; ".join(row.work for row in self.comparisons if not row.same_result)
        return changed and f"{self.switch} CHANGED THE RESULT, which is a fault in forerun: {changed}"
