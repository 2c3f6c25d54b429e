"""From models to runners: the device, the caches, and one memory budget for them all."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from forerun.backends.cpu import CpuBackend
from forerun.cache.hybrid import HybridCache
from forerun.cache.layouts import page_pool
from forerun.cache.pools import StatePool
from forerun.cache.prefix import PrefixCache
from forerun.cache.window import WindowPages, most_held
from forerun.errors import ForerunError
from forerun.options import MAX_GUESSES, Options, pair, parse_size
from forerun.plan.batch import Backend, Capacity
from forerun.plan.layout import Layouts
from forerun.plan.shapes import PAGE, pages_for
from forerun.plan.weights import Weight
from forerun.runtime.costs import CPU_PRICES, GPU_PRICES, CostCurve
from forerun.runtime.devices import Placement
from forerun.runtime.gpus import free_gpu_memory, settled
from forerun.runtime.machine import free_memory, usable_threads
from forerun.runtime.memory import CacheLimits, Footprint, divide, give_back_freed
from forerun.runtime.meshes import target_placement
from forerun.runtime.profile import chosen_layouts
from forerun.runtime.runner import MAX_SEQUENCES, Model, Runner

_KEPT = 16  # idle recurrent states, and idle windows, when no budget is given
_FREE_SHARE = 0.9  # of free memory, as the budget when none is given


def load_runners(models: Sequence[Model], options: Options) -> list[Runner]:
    """The target, then the models beside it. They share threads, and may hold as many pages each."""
    target = models[0]
    context = options.context or target.context
    if context > target.context:
        raise ForerunError(
            f"context is {context}, but {target.name} reaches {target.context} tokens; ask for fewer"
        )
    options = _on_device(models, options)
    limits = cache_limits(models, options)
    threads = options.threads or usable_threads()

    runners: list[Runner] = []
    for model, place in zip(models, _placements(models, options), strict=True):
        plan, layouts = place.plan, chosen_layouts(place.plan, options, threads)
        if runners:
            backend = place.beside(runners[0].backend, layouts.compute)
        else:
            backend, limits = place.backend(threads, layouts.compute, limits)
        cache = _cache(place, backend, layouts, limits, context) if model.own_pages else runners[0].cache
        held, short = min(context, model.context, limits.pages * PAGE), limits.pages * PAGE < context
        costs, readers = (
            CostCurve(plan, GPU_PRICES if options.device == "cuda" else CPU_PRICES),
            place.readers(),
        )
        runners.append(
            Runner(plan, backend, cache, costs, place.capacity, held, threads, short, layouts, readers)
        )
    give_back_freed()
    return runners


def load_beside(runner: Runner, target: Model, model: Model, options: Options) -> Runner:
    """One more model, in the memory that the target has reserved. On a CPU the target may run meanwhile."""
    first = runner.backend
    options = replace(options, device="cpu" if isinstance(first, CpuBackend) else "cuda")
    place = _placements([target, model], options)[1]
    size = place.footprint()
    size = size._replace(fixed=size.fixed + place.plan.weight_bytes)
    context, own = min(runner.context, model.context), replace(options, context=None)
    limits = divide(target.reserved, [size], _most_windowed(place), context, model.name, own)
    layouts = chosen_layouts(place.plan, options, runner.threads)
    if isinstance(first, CpuBackend):  # it shares the threads and nothing else
        backend: Backend = (made := CpuBackend(place.plan, place.capacity, runner.threads, first.pool))
        made.configure(layouts.compute, options.switches)
    else:
        backend = place.beside(first, layouts.compute)
    cache, held = _cache(place, backend, layouts, limits, context), min(context, limits.pages * PAGE)
    costs = CostCurve(place.plan, runner.costs.prices)
    return Runner(place.plan, backend, cache, costs, place.capacity, held, runner.threads, False, layouts)


def memory_budget(options: Options) -> int:
    on_gpu = free_gpu_memory(options)
    free = free_memory() if on_gpu is None else on_gpu
    budget = int(free * _FREE_SHARE) if options.memory is None else parse_size(options.memory)
    # A card has no swap, and `memory` may have been meant for the host.
    return budget if on_gpu is None else min(budget, int(on_gpu * _FREE_SHARE))


def cache_limits(models: Sequence[Model], options: Options) -> CacheLimits:
    """What the budget holds beside the models' weights and activations."""
    context = options.context or models[0].context
    return divide(memory_budget(options), *_footprints(models, options), context, models[0].name, options)


def least_budget(models: Sequence[Model], options: Options, tokens: int, states: int = 1) -> int:
    """The smallest budget whose cache holds this many tokens and, for a hybrid, recurrent states."""
    (sizes, window), context = _footprints(models, options), options.context or models[0].context

    def holds(budget: int) -> bool:
        try:
            limits = divide(budget, sizes, window, context, models[0].name, options)
        except ForerunError:
            return False
        return limits.pages >= pages_for(tokens) and (limits.states >= states or not limits.states)

    return bisect_left(range(sys.maxsize), True, key=holds)


def _footprints(models: Sequence[Model], options: Options) -> tuple[list[Footprint], int]:
    """Each model's, and the pages that one sequence holds in a sliding-window group."""
    sizes, counted, window = [], set[Weight](), 0
    for model, place in zip(models, _placements(models, options), strict=True):
        size = place.footprint()
        companions = [Placement(plan, capacity, options) for plan, capacity in model.companions]
        weights = {weight for x in (place, *companions) for weight in x.plan.weights} - counted
        counted |= weights
        extra = sum(x.nbytes for x in weights) + sum(x.footprint().fixed for x in companions)
        if model.own_pages:
            window = max(window, _most_windowed(place))
        else:
            size = size._replace(page=size.page + size.window_page, window_page=0)
        sizes.append(size._replace(fixed=size.fixed + extra + model.reserved))
    return sizes, window


def _most_windowed(place: Placement) -> int:
    """The pages that one sequence holds in a sliding-window group."""
    return max(
        (most_held(x.window, place.capacity.rows) for x in place.plan.cache.paged if x.window), default=0
    )


def _cache(
    place: Placement, backend: Backend, layouts: Layouts, limits: CacheLimits, context: int
) -> PrefixCache:
    """Old prefixes may fill a budget that the user set; unasked, they keep one context's worth."""
    shape, rows, unasked = place.plan.cache, place.capacity.rows, place.options.memory is None
    whole = [i for i, group in enumerate(shape.paged) if not group.window]
    pool = page_pool(backend, whole, sum(shape.paged[i].page_bytes for i in whole), limits.pages, layouts)
    idle = pages_for(context) if unasked else limits.pages
    windows = []
    for i, group in enumerate(shape.paged):
        if group.window:
            own = page_pool(backend, [i], group.page_bytes, limits.window_pages, layouts)
            kept = min(_KEPT * most_held(group.window, rows), idle) if unasked else own.limit
            windows.append(WindowPages(i, group.window, rows, own, kept))
    if not shape.state:
        return PrefixCache(pool, idle, windows, place.lossy_from())
    states, kept = StatePool(backend, limits.states), _KEPT if unasked else limits.states
    return HybridCache(pool, idle, states, kept, windows, place.lossy_from())


def _on_device(models: Sequence[Model], options: Options) -> Options:
    """The options with the device that `auto` stands for."""

    def held(tried: Options) -> int:
        return min(cache_limits(models, tried).pages * PAGE, options.context or models[0].context)

    target = _placements(models, options)[0]
    return settled(options, target.plan, target.capacity.rows, held)


def _placements(models: Sequence[Model], options: Options) -> list[Placement]:
    """With their KV types. Beside a quantized cache the others' is q8: q4 costs a draft right guesses."""
    rows = options.prefill_chunk + MAX_SEQUENCES + MAX_GUESSES
    placements: list[Placement] = []
    for model in models:
        small = set(pair(options.kv)) != {"f16"} and model.plan.cache.quantizable
        kv = options.kv if not placements else "q8" if small else "f16"
        plan = replace(model.plan, cache=model.plan.cache.stored_as(kv, options.recurrent_state))
        place = Placement if placements else target_placement
        placements.append(place(plan, Capacity(rows, model.top_k), options))
    return placements
