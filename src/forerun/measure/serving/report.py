"""What `bench --url` finds. These fields are its JSON."""

from dataclasses import dataclass

from forerun.measure.rounds import Figure


@dataclass(frozen=True)
class Ratio:
    to: str
    total: Figure
    decode: Figure | None


@dataclass(frozen=True)
class Throughput:
    arm: str
    clients: int
    total_tokens_per_second: Figure
    decode_tokens_per_second: Figure | None
    first_token_seconds: Figure
    ratios: tuple[Ratio, ...] = ()

    def over(self, other: "Throughput") -> Ratio:
        own, others = self.decode_tokens_per_second, other.decode_tokens_per_second
        total = self.total_tokens_per_second.over(other.total_tokens_per_second)
        return Ratio(other.arm, total, own.over(others) if own and others else None)


@dataclass(frozen=True)
class SecondTurn:
    arm: str
    prompt_tokens: Figure
    new_tokens: Figure
    prefilled_tokens: Figure | None
    first_token_seconds: Figure


@dataclass(frozen=True)
class Interruption:
    arm: str
    longest_pause_seconds: Figure | None
    first_token_seconds: Figure  # the long prompt's


@dataclass(frozen=True)
class ServingReport:
    model: str
    rounds: int
    max_tokens: int
    long_prompt: int
    one: list[Throughput] | None
    many: list[Throughput] | None
    turn: list[SecondTurn] | None
    pause: list[Interruption] | None
