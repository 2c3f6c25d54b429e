"""Decoding and attention as shares of the read bandwidth that the same run measures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import TypeVar

import torch

from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.gpu import Gpu
from forerun.measure.gpu import plans
from forerun.measure.gpu.checks import split
from forerun.measure.gpu.plans import Shape
from forerun.measure.rounds import Figure, Finding, Rounds
from forerun.measure.synthetic import TREE
from forerun.options import Switches
from forerun.plan.batch import Backend, Capacity, Segment
from forerun.plan.shapes import PAGE, pages_for
from forerun.plan.split import GpuShare
from forerun.plan.weights import QuantType
from forerun.runtime.machine import usable_threads
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler

_CAPACITY = Capacity(rows=128, top_k=64)
_Call = Callable[[], object]
_Backend = TypeVar("_Backend", bound=Backend)


@dataclass(frozen=True)
class Timer:
    rounds: int | None
    repeats: int
    read_bytes: int  # of the probe; attention reads at least a quarter as many, which no L2 cache holds

    def times(self, arms: Sequence[_Call]) -> list[Figure]:
        """Each arm's seconds a call. An arm waits for its own work, and a GPU that rests slows its clock."""
        timers = {str(i): partial(self._time, arm) for i, arm in enumerate(arms)}
        return list(Rounds(self.rounds, settle=False).figures("", timers).values())

    def _time(self, arm: _Call) -> float:
        start = perf_counter()
        for _ in range(self.repeats):
            arm()
        return (perf_counter() - start) / self.repeats

    def bandwidth(self) -> float:
        """Bytes a second: the best of a sum, a maximum and a copy, which counts its writes too."""
        source = torch.ones(self.read_bytes // 4, device=Gpu().device)
        target = torch.empty_like(source)
        arms = [
            lambda: source.sum().item(),
            lambda: source.max().item(),
            lambda: target.copy_(source)[0].item(),
        ]
        return max(n * self.read_bytes / x.low for n, x in zip((1, 1, 2), self.times(arms), strict=True))


def _figure(name: str, times: Figure, least: float | None = None, note: str = "") -> Finding:
    """Its spread is a share of the median, and its `share` is of the bandwidth."""
    median, spread = times.median, (times.high - times.low) / times.median
    return Finding(name=name, seconds=median, spread=spread, share=least and least / median, note=note)


def _filled(backend: _Backend, depth: int) -> _Backend:
    """Every page is a copy of the first, which holds seeded text."""
    pages = pages_for(depth)
    for first in range(0, pages, 16):
        backend.add_pages(min(16, pages - first))
    backend.run([Segment(list(range(PAGE)), 0, [0], [], 0)])
    for page in range(1, pages):
        backend.copy_slots(list(range(PAGE)), list(range(page * PAGE, (page + 1) * PAGE)))
    return backend


def _step(depth: int, rows: int) -> list[Segment]:
    pages, parents = list(range(pages_for(depth))), TREE if rows == len(TREE) else []
    return [Segment(list(range(rows)), depth - rows, pages, parents, len(parents) or 1)]


def decoding(shape: Shape, form: QuantType, timer: Timer, bandwidth: float) -> Iterator[Finding]:
    """A step at a depth of 128, from its batch on the host to its top k on the host."""
    plan = plans.transformer(shape, form)
    backend, one = _filled(CudaBackend(plan, _CAPACITY), 128), _step(128, 1)
    least = sum(weight.nbytes for weight in plan.matrices) / bandwidth

    def listing(sampler: Sampler) -> None:
        logits = backend.run(one)
        sampler.raw_logprob(logits, 0, int(logits.top_ids[0, 0]), 5)

    steps = [partial(backend.run, _step(128, rows)) for rows in (1, 4, 128)]
    lists = [partial(listing, Sampler(SamplingParams(), [0], plan.vocabulary, on)) for on in (True, False)]
    plain, tree, chunk, listed, unfiltered = timer.times([*steps, *lists])
    target = {QuantType.BF16: "target: 85%", QuantType.Q4: "target: 80%"}.get(form, "")
    yield _figure(f"{form.value} decode, 1 row", plain, least, target)
    yield _figure(f"{form.value} decode, 4 rows", tree, least)
    yield _figure(f"{form.value} prefill, 128 rows", chunk)
    for name, times, wanted in (("on", listed, "; target: under 1%"), ("off", unfiltered, "")):
        note = f"{times.median / plain.median - 1:+.1%}{wanted}"
        yield _figure(f"{form.value} five log-probabilities, prefilter {name}", times, note=note)
    if (gpu := Gpu(overlap=True)).overlaps:
        other = _filled(CudaBackend(plan, _CAPACITY, gpu, weights_of=backend), 128)
        same = other.run(one).whole[0].tobytes() == backend.run(one).whole[0].tobytes()
        apart, overlapping = timer.times([partial(each.run, one) for each in (backend, other)])
        note = f"{overlapping.median / apart.median - 1:+.1%}; {'the same' if same else 'OTHER'} bits"
        yield _figure(f"{form.value} decode, 1 row, overlapping kernels", overlapping, least, note)


def splitting(shape: Shape, timer: Timer, bandwidth: float) -> Iterator[Finding]:
    """Steps in q4 with part of a model on the CPU, each against the whole model on the card."""
    layers, threads = shape.layers, usable_threads()
    moved = max(layers // 8, 1)
    tiny_experts = replace(shape, inner=32, experts=4, active=1)  # so the time is that of going to and fro
    for name, own, share, count in (
        ("layers", shape, GpuShare(layers - moved), moved),
        ("layers with their tiny experts", tiny_experts, GpuShare(layers, layers), layers),
    ):
        plan = plans.transformer(own, QuantType.Q4)
        backends = CudaBackend(plan, _CAPACITY), split(plan, _CAPACITY, share, threads)
        whole, parted = timer.times([partial(_filled(x, PAGE).run, _step(PAGE, 1)) for x in backends])
        note = f"{1e6 * (parted.median - whole.median) / count:+.0f} us for each; threads: {threads}"
        yield _figure(f"q4 decode, 1 row, {name} on the CPU: {count}", parted, note=note)
        del backends


def attending(
    shape: Shape, kv: str, depths: Sequence[int], timer: Timer, bandwidth: float
) -> Iterator[Finding]:
    """Seconds are a layer's, with its share of the step's overhead. The last depth compares switches."""
    for depth in depths:
        layer_bytes = plans.attention(replace(shape, layers=1), kv).cache.page_bytes * depth // PAGE
        layers = max(min(timer.read_bytes // layer_bytes, shape.layers), 1)
        plan = plans.attention(replace(shape, layers=layers), kv)
        backend = _filled(CudaBackend(plan, _CAPACITY), depth)
        arms: dict[str, _Call] = {}
        for rows in (1, len(TREE)):
            arms[f"rows: {rows}"] = partial(backend.run, _step(depth, rows))
            if kv == "f16":
                arms[f"rows: {rows}, torch's SDPA"] = _sdpa(backend.gpu, shape, layers, depth, rows)
        for switch in ("scan_once", "alignment") if depth == depths[-1] else ():
            other = backend.companion(plan, _CAPACITY, own_cache=False)
            other.configure("0123", Switches(**{switch: False}))
            arms[f"rows: 1, {switch} off"] = partial(other.run, _step(depth, 1))
        for name, times in zip(arms, timer.times(list(arms.values())), strict=True):
            note = "" if "," in name else "target: 80%"
            each = times.times(1 / layers)
            yield _figure(f"attention {kv} at {depth}, {name}", each, layer_bytes / bandwidth, note)
        del backend, arms


def _sdpa(gpu: Gpu, shape: Shape, layers: int, depth: int, rows: int) -> _Call:
    """At its best: unpaged, unmasked, and with a group's heads as rows, so that it reads the cache once."""
    seeded = torch.Generator(gpu.device).manual_seed(0)
    draw = partial(torch.randn, generator=seeded, dtype=torch.float16, device=gpu.device)
    q = draw((1, shape.kv_heads, rows * shape.heads // shape.kv_heads, shape.head_size))
    cache = draw((layers, 2, 1, shape.kv_heads, depth, shape.head_size))
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda: [attend(q, keys, values) for keys, values in cache][-1][0, 0, 0, 0].item()
