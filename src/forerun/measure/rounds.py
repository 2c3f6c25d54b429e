"""Comparing on a noisy machine: arms take turns, and a figure carries its spread."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

from forerun.measure.settings import ROUNDS

T = TypeVar("T")
Progress = Callable[[str], None]

_SETTLE_SECONDS = 0.03  # a thread pool spins on after its last task, and would rob the next arm


class Finding(SimpleNamespace):
    """Measured values by name: an object in a report's JSON, and a row in its tables."""

    def plus(self, **values: Any) -> "Finding":
        return Finding(**vars(self) | values)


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

    def into(self, amount: float) -> "Figure":
        """The amount over each sample, which makes a rate of seconds, or seconds of a rate."""
        return Figure.of(amount / sample for sample in self.samples)


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval, if there was more than one thing to resample."""

    value: float
    low: float | None
    high: float | None


def ratio(above: Figure | None, below: Figure | None) -> Figure | None:
    return above.over(below) if above and below else None


def take_turns(arms: Mapping[str, Callable[[], T]], number: int, settle: bool = True) -> dict[str, T]:
    """Runs each arm once. The order rotates by one for each `number`."""
    names = list(arms)
    first, results = number % len(names), {}
    for name in names[first:] + names[:first]:
        time.sleep(_SETTLE_SECONDS * settle)
        results[name] = arms[name]()
    return results


class Rounds:
    def __init__(
        self, count: int | None, progress: Progress = lambda text: None, settle: bool = True
    ) -> None:
        self.count, self.progress, self._settle = count or ROUNDS, progress, settle

    def run(self, title: str, arms: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Each arm's result in each round, after one round to warm up. The order rotates by one a round."""
        turns = []
        for number in range(self.count + 1):
            self.progress(f"{title}: round {number} of {self.count}" if number else f"{title}: warming up")
            turns.append(take_turns(arms, number, self._settle))
        return {name: [turn[name] for turn in turns[1:]] for name in arms}

    def figures(self, title: str, arms: Mapping[str, Callable[[], float]]) -> dict[str, Figure]:
        return {name: Figure.of(samples) for name, samples in self.run(title, arms).items()}

    def findings(self, title: str, arms: Mapping[str, Callable[[], Finding]]) -> dict[str, Finding]:
        """For arms that give several numbers: a figure of each, or None unless every round gave it."""
        found = {}
        for name, rounds in self.run(title, arms).items():
            samples = {key: [vars(each)[key] for each in rounds] for key in vars(rounds[0])}
            found[name] = Finding(**{key: None if None in x else Figure.of(x) for key, x in samples.items()})
        return found
