"""What `bench` finds. These fields are its JSON, and a section that was not run is None."""

from dataclasses import dataclass

from forerun.measure.rounds import Figure


@dataclass(frozen=True, kw_only=True)
class Launch:
    python_seconds: Figure  # its start, and imports
    load_seconds: Figure
    prompt_seconds: Figure
    first_token_seconds: Figure  # those three together
    resident_bytes: Figure  # at the first token
    times_peer: Figure | None = None  # the time to the first token, over the faster peer's


@dataclass(frozen=True, kw_only=True)
class Startup:
    """The figures outside `arms` are forerun's, with the draft that was asked for."""

    load_seconds: Figure
    first_token_seconds: Figure
    arms: dict[str, Launch]


@dataclass(frozen=True, kw_only=True)
class Held:
    loaded_bytes: int
    loading_peak_bytes: int
    peak_bytes: int  # after a prefill and a decode as well
    file_backed_bytes: int | None  # of what is resident then, where the system tells


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The figures outside `arms` are forerun's, with no draft."""

    file_bytes: int
    loaded_bytes: int
    loading_peak_bytes: int
    peak_bytes: int
    cache_bytes: int  # of that peak
    arms: dict[str, Held]


@dataclass(frozen=True, kw_only=True)
class Speed:
    """Decode's work is bytes read, and prefill's is multiply-adds."""

    tokens: int
    tokens_per_second: Figure
    work_per_second: Figure
    limit_per_second: Figure
    share_of_limit: Figure
    peer_tokens_per_second: Figure | None
    times_peer: Figure | None


@dataclass(frozen=True, kw_only=True)
class RowCost:
    rows: int
    seconds: Figure
    times_one_row: Figure
    peer_seconds: Figure | None
    peer_times_one_row: Figure | None


@dataclass(frozen=True, kw_only=True)
class PythonTime:
    """Seconds a step."""

    greedy: Figure
    sampled: Figure  # with the model's default sampling


@dataclass(frozen=True, kw_only=True)
class Report:
    model: str
    weights: str
    kv: str
    main_form: str
    cpu: str
    isa: str
    threads: int
    rounds: int
    peer: dict[str, str] | None
    startup: Startup | None
    memory: Memory | None
    decode: Speed | None
    prefill: Speed | None
    rows: list[RowCost] | None
    python: PythonTime | None
