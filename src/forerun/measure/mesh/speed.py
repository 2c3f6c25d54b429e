"""The mesh's steps beside one device's, on the same tokens of real text and the same caches."""

import statistics
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu import CpuBackend
from forerun.cache.pools import slab_pages
from forerun.errors import ForerunError
from forerun.measure.mesh.costs import Phases
from forerun.measure.mesh.stage import Stage
from forerun.measure.rounds import Figure, Finding, Rounds
from forerun.mesh.backend import Timeline, guessed_layers, offered
from forerun.mesh.local import Pair, half
from forerun.mesh.rewrite import HITS, Speculation, on_one_device, on_two_devices
from forerun.options import Options
from forerun.plan.batch import Capacity
from forerun.plan.ops import Plan
from forerun.plan.shapes import PAGE, addresses

_LEAST_GAIN = 0.02  # a share of a smaller one is only noise
_DEPTHS, _SPEEDS, _HIT_RATES = (32 << 10, 128 << 10), (1, 10, 100), (0.2, 0.5, 0.9)


@dataclass
class _MeshArm:
    backend: CpuBackend | Pair
    traced: list[CpuBackend]
    phases: list[Phases] = field(default_factory=list)  # of every step at this depth
    hits: list[NDArray[np.uint8]] = field(default_factory=list)
    timelines: list[list[Timeline]] = field(default_factory=list)  # of the last round's steps


class Race:
    """Every arm reads one set of weights, and every mesh the same two caches."""

    def __init__(self, stage: Stage, options: Options, tolerances: list[float], window: int) -> None:
        runner = stage.runner
        if not isinstance(runner.backend, CpuBackend):
            raise ForerunError(
                "the mesh is timed on two CPU devices; add --device cpu, or measure quality alone"
            )
        self._stage, self._options, self._window, self._first = stage, options, window, runner.backend
        self._threads, plan = half(runner.threads), runner.plan
        self._second = self._device(plan, None)
        for pool in runner.cache.pools:
            for _ in range(0, pool.size, slab := slab_pages(pool.page_bytes)):
                self._second.add_pages(slab, runner.layouts.prompt, pool.groups)
        self._copied = 0

        guessing = self._device(on_one_device(plan, Speculation(0, window)), self._first)
        self._arms = {
            "one": _MeshArm(self._device(plan, self._first), []),
            "joined": _MeshArm(self._device(plan, self._first, 2), []),
            "ops": _MeshArm(guessing, [guessing]),
        }
        self._tolerances = sorted({0.0, *tolerances})
        for tolerance in self._tolerances:
            split = on_two_devices(plan, Speculation(tolerance, window))
            first, second = (self._device(split, cache) for cache in (self._first, self._second))
            self._arms[str(tolerance)] = _MeshArm(
                Pair(first, second, options.device_timeout), [first, second]
            )

    @property
    def timelines(self) -> list[list[Timeline]]:
        """Of the last steps at the greatest tolerance."""
        return self._arms[str(self._tolerances[-1])].timelines

    def run(self, steps: int, rounds: Rounds) -> Finding:
        stage = self._stage
        for pool, pages in zip(stage.runner.cache.pools, stage.lists, strict=True):
            slots = addresses(pages, range(self._copied, stage.depth))
            self._second.copy_slots(slots, slots, pool.groups, self._first)
        self._copied = stage.depth - stage.depth % PAGE  # the rest lies in a spare page
        for arm in self._arms.values():
            arm.phases, arm.hits = [], []
        timers = {name: partial(self._time, arm, steps) for name, arm in self._arms.items()}
        seconds = rounds.figures(f"speed at {stage.depth}", timers)
        one, ops = seconds["one"], Phases.median(self._arms["ops"].phases)
        meshes, links = zip(*(self._compare(x, seconds, ops) for x in self._tolerances), strict=True)
        return Finding(
            depth=stage.depth,
            window=self._window,
            steps=steps,
            device_threads=self._threads,
            op_seconds={name: float(times.sum()) for name, times in vars(ops).items()},
            one_device_seconds=one,
            joined_seconds=seconds["joined"],  # both devices' threads as one device
            joined_speedup=one.over(seconds["joined"]),
            meshes=list(meshes),
            link_seconds=max(statistics.median(links), 0),  # a layer's time that no op accounts for
        )

    def project(self, last: Finding) -> list[Finding]:
        """Exact attention follows the depth, every op the device's speed, and the link neither."""
        ops, found = Phases.median(self._arms["ops"].phases), []
        depths = [last.depth, *(depth for depth in _DEPTHS if depth > last.depth)]
        for depth, speed, rate in product(depths, _SPEEDS, _HIT_RATES):
            there = ops.scaled(depth / last.depth, speed)
            speedup = there.alone() / there.meshed(rate, last.link_seconds)
            found.append(Finding(depth=depth, times_as_fast=speed, hit_rate=rate, speedup=speedup))
        return found

    def _compare(self, tolerance: float, seconds: dict[str, Figure], ops: Phases) -> tuple[Finding, float]:
        arm, own = self._arms[str(tolerance)], seconds[str(tolerance)]
        rates, speedup = np.mean(arm.hits, axis=0), seconds["one"].over(own)
        predicted = ops.alone() / ops.meshed(rates)
        each = [step.meshed(hits.astype(float)) for step, hits in zip(arm.phases, arm.hits, strict=True)]
        # Round by round, like the times that it is set beside; the first warmed up.
        side_by_side = np.reshape(each, (len(own.samples) + 1, -1))[1:].mean(axis=1)
        speed = Finding(
            tolerance=tolerance,
            hit_rate=float(rates.mean()),
            seconds=own,
            speedup=speedup,
            predicted=predicted,  # from the times of the ops on a device that runs alone
            predicted_side_by_side=seconds["one"].over(Figure.of(side_by_side.tolist())).median,
            share_of_gain=(speedup.median - 1) / (predicted - 1) if predicted > 1 + _LEAST_GAIN else None,
        )
        return speed, float(np.median(own.samples - side_by_side)) / len(rates)

    def _time(self, arm: _MeshArm, steps: int) -> float:
        stage, seconds, arm.timelines = self._stage, 0.0, []
        guessed = guessed_layers(stage.runner.plan)
        for i in range(steps):
            batch = [stage.segment([stage.tokens[stage.depth + i]], i, 1)]
            step = offered(batch, guessed) if arm.traced else batch
            started = perf_counter()
            logits = arm.backend.run(step)
            seconds += perf_counter() - started
            if arm.traced:
                arm.hits.append(logits.named[HITS][0].astype(np.uint8))
                arm.timelines.append([device.timeline() for device in arm.traced])
        for timelines in arm.timelines:
            phases = [Phases.of(stage.runner.plan, timeline) for timeline in timelines]
            arm.phases.append(Phases.on_main_path(*phases) if len(phases) > 1 else phases[0])
        return seconds / steps

    def _device(self, plan: Plan, cache_of: CpuBackend | None, halves: int = 1) -> CpuBackend:
        runner = self._stage.runner
        capacity = Capacity(1, runner.capacity.top_k)
        device = CpuBackend(plan, capacity, halves * self._threads, weights_of=self._first, cache_of=cache_of)
        device.configure(runner.layouts.compute, self._options.switches)
        device.trace(True)
        return device
