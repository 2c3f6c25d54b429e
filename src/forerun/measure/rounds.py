"""Comparing on a noisy machine: arms take turns, and a figure carries its spread."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_SETTLE_SECONDS = 0.03  # a thread pool spins on after its last task, and would rob the next arm


@dataclass(frozen=True)
class Figure:
    median: float
    low: float
    high: float
    samples: tuple[float, ...]  # one a round

    @classmethod
    def of(cls, values: Iterable[float]) -> "Figure":
        samples = tuple(values)
        return cls(statistics.median(samples), min(samples), max(samples), samples)

    def over(self, other: "Figure") -> "Figure":
        """The ratio within each round, so that a slow spell of the machine falls on both sides."""
        return Figure.of(a / b for a, b in zip(self.samples, other.samples, strict=True))

    def times(self, factor: float) -> "Figure":
        return Figure.of(sample * factor for sample in self.samples)


def take_turns(arms: Mapping[str, Callable[[], T]], number: int) -> dict[str, T]:
    """Runs each arm once. The order rotates by one for each `number`."""
    names = list(arms)
    first, results = number % len(names), {}
    for name in names[first:] + names[:first]:
        time.sleep(_SETTLE_SECONDS)
        results[name] = arms[name]()
    return results


@dataclass(frozen=True)
class Rounds:
    count: int
    progress: Callable[[str], None] = lambda text: None

    def run(self, title: str, arms: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Each arm's result in each round, after one round to warm up. The order rotates by one a round."""
        results: dict[str, list[T]] = {name: [] for name in arms}
        for number in range(self.count + 1):
            self.progress(f"{title}: round {number} of {self.count}" if number else f"{title}: warming up")
            for name, result in take_turns(arms, number).items():
                if number:
                    results[name].append(result)
        return results

    def figures(self, title: str, arms: Mapping[str, Callable[[], float]]) -> dict[str, Figure]:
        return {name: Figure.of(samples) for name, samples in self.run(title, arms).items()}
