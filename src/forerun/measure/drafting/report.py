"""What `bench` finds about drafting. These fields are its JSON."""

from dataclasses import dataclass

from forerun.measure.drafting.trials import Heat
from forerun.measure.rounds import Figure


@dataclass(frozen=True)
class Estimate:
    """With its 95% confidence interval, if there was more than one thing to resample."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True, kw_only=True)
class Setting:
    model: str
    weights: str
    cpu: str
    isa: str
    threads: int
    arms: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One arm on one task. A task that shared its batches with others has no times of its own."""

    task: str | None  # None for all together
    arm: str
    tokens: int  # after each answer's first
    drafted: int
    accepted: int
    accepted_from: dict[str, float]  # each drafter's share
    acceptance: Estimate | None
    tokens_a_step: Estimate | None
    same_text: bool | None  # None where it is not promised
    tokens_per_second: Estimate | None
    speedups: dict[str, Estimate]  # over off and each peer
    draft_seconds: Estimate | None  # a step, as are the next two
    target_seconds: Estimate | None
    python_seconds: Estimate | None


@dataclass(frozen=True, kw_only=True)
class PromptFacts:
    task: str
    line: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class WorkloadReport:
    setting: Setting
    peers: list[dict[str, str]]
    rounds: int
    concurrency: int
    max_tokens: int
    seed: int
    changed_text: list[str]  # each arm and prompt that broke the promise of the same text
    summaries: list[Summary]
    prompts: list[PromptFacts]
    heats: list[Heat]

    @property
    def fault(self) -> str:
        changed = "; ".join(self.changed_text)
        return changed and f"DRAFTING CHANGED THE TEXT, which is a fault in forerun: {changed}"


@dataclass(frozen=True, kw_only=True)
class FirstTokenReport:
    setting: Setting
    seconds: dict[str, Figure]
    times_off: dict[str, Figure]
