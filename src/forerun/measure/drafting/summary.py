"""From raw trials to figures for each task and arm: ratios of sums, with bootstrap intervals.

A figure is a ratio of sums, so a long answer weighs more. Its 95% interval is a seeded bootstrap over
prompts, in which all arms take the same resamples. Times are resampled by batch, so a task that shared its
batches has none of its own. A single prompt or batch is resampled by round.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.measure.arm import Trial
from forerun.measure.rounds import Estimate, Finding

T = TypeVar("T")

_RESAMPLES = 2000


@dataclass(frozen=True, kw_only=True)
class Heat:
    """Every arm's trial of the same prompts, one after another."""

    round: int
    prompts: list[int]  # as indexes, in the order of each trial's answers
    trials: dict[str, Trial]


class Bootstrap(Generic[T]):
    """Resamples whole units, and every sum takes the same resamples, so comparisons are paired."""

    def __init__(self, units: Sequence[Sequence[T]]) -> None:
        self._units = units
        count = len(units)
        drawn = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
        self._weights = np.vstack([np.ones(count), drawn])

    def sums(self, value: Callable[[T], float]) -> NDArray[np.float64]:
        """The sum as measured, and then in each resample."""
        return np.asarray(self._weights @ [sum(map(value, unit)) for unit in self._units])

    def ratio(self, above: NDArray[np.float64], below: NDArray[np.float64]) -> Estimate | None:
        if not below[0]:
            return None
        ratios = above[below > 0] / below[below > 0]
        if len(self._units) == 1:
            return Estimate(float(ratios[0]), None, None)
        low, high = np.quantile(ratios[1:], [0.025, 0.975])
        return Estimate(float(ratios[0]), float(low), float(high))


def summarise(
    heats: Sequence[Heat],
    tasks: Sequence[str],
    arms: Sequence[str],
    baselines: Sequence[str],
    changed: Mapping[str, set[int]],
) -> list[Finding]:
    """`tasks` has each prompt's. `changed` has, for each arm that promises the same text, where it failed."""
    names = list(dict.fromkeys(tasks))
    summaries = []
    for task in [*names, None] if len(names) > 1 else [None]:
        prompts = {i for i, own in enumerate(tasks) if task in (own, None)}
        for arm in arms:
            same_text = not changed[arm] & prompts if arm in changed else None
            against = [] if arm in baselines[1:] else [name for name in baselines if name != arm]
            summaries.append(_summary(heats, task, prompts, arm, against, same_text))
    return summaries


def _summary(
    heats: Sequence[Heat],
    task: str | None,
    prompts: set[int],
    arm: str,
    against: list[str],
    same: bool | None,
) -> Finding:
    """One arm on one task, or on all. A task that shared its batches with others has no times of its own."""
    heats = [heat for heat in heats if prompts.intersection(heat.prompts)]
    numbered = [
        (prompt, heat.round, answer)
        for heat in heats
        for prompt, answer in zip(heat.prompts, heat.trials[arm].answers, strict=True)
        if prompt in prompts
    ]
    counts = Bootstrap(_units(numbered))
    tokens = counts.sums(lambda x: max(x.tokens - 1, 0))
    drafted, accepted = counts.sums(lambda x: x.drafted), counts.sums(lambda x: x.accepted)
    sources = sum((Counter(answer.accepted_from) for *_, answer in numbered), Counter[str]())

    times = Bootstrap(_units((heat.prompts[0], heat.round, heat.trials) for heat in heats))
    unshared = all(prompts.issuperset(heat.prompts) for heat in heats)

    def total(name: str, value: Callable[[Trial], float | None]) -> NDArray[np.float64]:
        return times.sums(lambda trials: (value(trials[name]) or 0) if unshared else 0)

    def speed(name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        made = total(name, lambda trial: sum(max(x.tokens - 1, 0) for x in trial.answers))
        return made, total(name, lambda trial: trial.decode_seconds if trial.passes else 0)

    def a_step(value: Callable[[Trial], float | None]) -> Estimate | None:
        return times.ratio(total(arm, value), total(arm, lambda x: 0 if value(x) is None else x.passes))

    made, seconds = speed(arm)
    speedups = {}
    for name in against:
        their_made, their_seconds = speed(name)
        if speedup := times.ratio(made * their_seconds, seconds * their_made):
            speedups[name] = speedup
    return Finding(
        task=task,
        arm=arm,
        tokens=int(tokens[0]),  # after each answer's first
        drafted=int(drafted[0]),
        accepted=int(accepted[0]),
        accepted_from={name: count / sources.total() for name, count in sources.most_common()},
        acceptance=counts.ratio(accepted, drafted),
        tokens_a_step=counts.ratio(tokens, counts.sums(lambda x: x.steps)),
        same_text=same,
        tokens_per_second=times.ratio(made, seconds),
        speedups=speedups,
        draft_seconds=a_step(lambda trial: trial.draft_seconds),
        target_seconds=a_step(lambda trial: trial.target_seconds),
        python_seconds=a_step(lambda trial: trial.python_seconds),
    )


def _units(items: Iterable[tuple[int, int, T]]) -> list[list[T]]:
    """Groups (prompt, round, item) by prompt; or by round, where there is only one prompt or batch."""
    by_prompt, by_round = defaultdict(list), defaultdict(list)
    for prompt, number, item in items:
        by_prompt[prompt].append(item)
        by_round[number].append(item)
    return list((by_prompt if len(by_prompt) > 1 else by_round).values())
