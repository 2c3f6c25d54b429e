"""Perplexity, and how far one stream of distributions is from another."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.measure.internals import Row

_BLOCK = 32  # neighbouring tokens err together, so a standard error counts runs of them as its samples


@dataclass(frozen=True)
class Mean:
    value: float
    error: float | None  # the standard error, if there are samples enough for one

    @classmethod
    def of(cls, values: Sequence[float], block: int = _BLOCK) -> "Mean":
        samples = np.asarray(values, np.float64)
        mean = float(samples.mean())
        sums = np.add.reduceat(samples - mean, np.arange(0, len(samples), block))
        if len(sums) < 2:
            return cls(mean, None)
        return cls(mean, math.sqrt(float(sums @ sums) * len(sums) / (len(sums) - 1)) / len(samples))

    def exp(self) -> "Mean":
        value = math.exp(self.value) if self.value < 700 else math.inf
        return Mean(value, None if self.error is None else value * self.error)


@dataclass(frozen=True)
class Divergence:
    """KL is that of the candidate from the baseline, in nats: the sum of p log(p / q), p the baseline's."""

    baseline_perplexity: Mean
    perplexity_ratio: Mean  # token by token, so its error is far smaller than either side's
    kl: Mean
    kl_p99: float
    kl_max: float
    top1_agreement: Mean


@dataclass(frozen=True)
class Likelihood:
    tokens: int
    perplexity: Mean
    divergence: Divergence | None


def likelihood(
    targets: Iterable[int], candidate: Iterable[Row], baseline: Iterable[Row] | None = None
) -> Likelihood:
    """Reads a row of each side for each target, and keeps four numbers of them."""
    losses, baseline_losses, divergences, agreements = [], [], [], []
    sides = [candidate] if baseline is None else [candidate, baseline]
    for target, *rows in zip(targets, *sides, strict=True):
        q = _log_softmax(rows[0])
        losses.append(-float(q[target]))
        if baseline is not None:
            p = _log_softmax(rows[1])
            baseline_losses.append(-float(p[target]))
            if len(p) != len(q):  # one head is padded past the tokenizer
                p, q = _log_softmax(p[: len(q)]), _log_softmax(q[: len(p)])
            divergences.append(max(float((np.exp(p) * (p - q)).sum()), 0.0))
            agreements.append(float(p.argmax() == q.argmax()))
    divergence = None
    if baseline is not None:
        divergence = Divergence(
            baseline_perplexity=Mean.of(baseline_losses).exp(),
            perplexity_ratio=Mean.of([a - b for a, b in zip(losses, baseline_losses, strict=True)]).exp(),
            kl=Mean.of(divergences),
            kl_p99=float(np.percentile(divergences, 99)),
            kl_max=max(divergences),
            top1_agreement=Mean.of(agreements),
        )
    return Likelihood(len(losses), Mean.of(losses).exp(), divergence)


def _log_softmax(row: Row | NDArray[np.float64]) -> NDArray[np.float64]:
    if not np.isfinite(row).all():
        raise ForerunError("a model gave logits that are not finite; its weights may be damaged")
    shifted: NDArray[np.float64] = row.astype(np.float64) - row.max()
    return shifted - math.log(np.exp(shifted).sum())
