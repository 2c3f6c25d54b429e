"""From models to runners: the device, the caches, and one memory budget for them all."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.backends.cpu import CpuBackend
from forerun.cache.hybrid import HybridCache
from forerun.cache.layouts import page_pool
from forerun.cache.pools import StatePool
from forerun.cache.prefix import PrefixCache
from forerun.cache.window import WindowPages, most_held
from forerun.options import Options
from forerun.plan.batch import Backend
from forerun.plan.layout import Layouts
from forerun.plan.shapes import PAGE, pages_for
from forerun.plan.split import Side
from forerun.runtime.budget import Demand, most_windowed, placements
from forerun.runtime.costs import CostCurve
from forerun.runtime.devices import Placement
from forerun.runtime.machine import usable_threads
from forerun.runtime.memory import CacheLimits, divide, give_back_freed
from forerun.runtime.profile import chosen_layouts
from forerun.runtime.runner import Model, Runner
from forerun.runtime.split import described

_KEPT = 16  # idle recurrent states, and idle windows, when no budget is given


def load_runners(models: Sequence[Model], options: Options) -> list[Runner]:
    """The target, then the models beside it. They share threads, and may hold as many pages each.

    The options are those that `sharing.placed` gave.
    """
    context, demand = options.context or models[0].context, Demand(models, options)
    limits, threads = demand.limits(), options.threads or usable_threads()
    spare = demand.spare(limits)  # before the weights have taken their part of the free memory

    runners: list[Runner] = []
    for model, place in zip(models, placements(models, options), strict=True):
        plan, layouts = place.plan, chosen_layouts(place.plan, options, threads)
        if runners:
            backend = place.beside(runners[0].backend, layouts.compute)
        else:
            backend, limits = place.backend(threads, layouts.compute, limits)
        cache = _cache(place, backend, layouts, limits, context) if model.own_pages else runners[0].cache
        held, short = min(context, model.context, limits.pages * PAGE), limits.pages * PAGE < context
        parts = plan, backend, cache, place.costs(), place.capacity
        runners.append(Runner(*parts, held, threads, short, layouts, place.readers()))
    runners[0] = replace(
        runners[0],
        placement=described(models[0].plan, options),
        on_gpu=sum(x.fixed for x in demand.sizes.get(Side.CARD, ())),
        drafts_on="cuda" if demand.beside else "cpu",
        spare=spare,
    )
    give_back_freed()
    return runners


def load_beside(runner: Runner, target: Model, model: Model, options: Options) -> Runner:
    """One more model, in the memory that the target has reserved. On a CPU the target may run meanwhile."""
    first = runner.backend
    options = replace(options, device=runner.drafts_on)
    place = placements([target, model], options)[1]
    size = place.footprint()
    size = size._replace(fixed=size.fixed + place.plan.weight_bytes)
    context, own = min(runner.context, model.context), replace(options, context=None)
    limits = divide(target.reserved, [size], most_windowed(place), context, model.name, own)
    layouts = chosen_layouts(place.plan, options, runner.threads)
    if isinstance(first, CpuBackend):  # it shares the threads and nothing else
        backend: Backend = (made := CpuBackend(place.plan, place.capacity, runner.threads, first.pool))
        made.configure(layouts.compute, options.switches)
    else:
        backend = place.beside(first, layouts.compute)
    cache, held = _cache(place, backend, layouts, limits, context), min(context, limits.pages * PAGE)
    costs = CostCurve(place.plan, runner.costs.prices)
    return Runner(place.plan, backend, cache, costs, place.capacity, held, runner.threads, False, layouts)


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
