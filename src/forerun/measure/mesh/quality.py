"""What each setting costs in quality. The text is given, so many speculative rows share a step."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from forerun.measure.mesh.stage import Fact, Stage
from forerun.measure.quality.likelihood import likelihood
from forerun.measure.rounds import Finding, Progress
from forerun.measure.settings import MeshSettings
from forerun.mesh.backend import Emulation
from forerun.mesh.rewrite import HITS, Speculation
from forerun.plan.batch import Backend

_Read = tuple[NDArray[np.float32], NDArray[np.uint8]]  # logits [rows, vocabulary], and hits [layers, rows]


def measure_quality(
    stage: Stage, settings: MeshSettings, facts: Sequence[Fact], progress: Progress
) -> list[Finding]:
    """Against exact attention, on the same cache."""
    runner, depth, count = stage.runner, stage.depth, settings.scored_tokens
    inputs, targets = stage.tokens[depth : depth + count], stage.tokens[depth + 1 : depth + count + 1]
    progress(f"quality at {depth}: exact")
    exact = _read(stage, runner.backend, inputs, count)[0]
    found_exactly = _recalled(stage, runner.backend, facts)
    results = []
    for window, tolerance in product(settings.window_values, settings.tolerance_values):
        progress(f"quality at {depth}: window {window}, tolerance {tolerance:g}")
        backend = Emulation(runner.backend, runner.plan, runner.capacity, Speculation(tolerance, window))
        logits, hits = _read(stage, backend, inputs, count)
        apart = likelihood(targets, logits, exact).divergence
        assert apart is not None
        results.append(
            Finding(
                depth=depth,
                window=window,
                tolerance=tolerance,
                tokens=count,
                hit_rate=float(hits.mean()),
                hit_rates=hits.mean(axis=1).tolist(),
                kl=apart.kl,
                top1_agreement=apart.top1_agreement,
                facts=len(facts),
                facts_found=_recalled(stage, backend, facts),
                facts_found_exactly=found_exactly,
            )
        )
    return results


def _recalled(stage: Stage, backend: Backend, facts: Sequence[Fact]) -> int:
    """Greedy decoding gives an answer just when each of its tokens is the likeliest after those before."""
    rows = (_read(stage, backend, x.question + x.answer[:-1], len(x.answer))[0] for x in facts)
    return sum(own.argmax(axis=1).tolist() == fact.answer for own, fact in zip(rows, facts, strict=True))


def _read(stage: Stage, backend: Backend, tokens: list[int], wanted: int) -> _Read:
    """The logits of the last `wanted` rows, and the hits of all."""
    runner, logits = stage.runner, []
    hits = np.zeros((runner.plan.cache.layers, len(tokens)), np.uint8)
    for start in range(0, len(tokens), runner.capacity.rows):
        end = min(start + runner.capacity.rows, len(tokens))
        count = max(end - max(start, len(tokens) - wanted), 0)
        found = backend.run([stage.segment(tokens[start:end], start, count)])
        logits.append(np.array(found.whole[:count]))
        if HITS in found.named:
            hits[:, start:end] = found.named[HITS][: end - start].T
    return np.concatenate(logits), hits
