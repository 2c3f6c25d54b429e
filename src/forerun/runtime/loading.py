"""From models to runners: the device, the layouts, and one memory budget for them all."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.cache.hybrid import HybridCache
from forerun.cache.mirror import Mirror
from forerun.cache.pages import PagePool, pages_for
from forerun.cache.prefix import NEVER, PrefixCache
from forerun.cache.states import StatePool
from forerun.errors import ForerunError
from forerun.options import MAX_GUESSES, Options, pair, parse_size
from forerun.plan.batch import Capacity
from forerun.plan.layout import Layouts
from forerun.plan.ops import Plan
from forerun.plan.shapes import PAGE
from forerun.plan.weights import QuantType
from forerun.runtime.costs import CostCurve
from forerun.runtime.devices import (
    draft_backend,
    draft_footprint,
    pages_held,
    target_backend,
    target_footprint,
)
from forerun.runtime.gpus import free_gpu_memory, settled
from forerun.runtime.machine import free_memory, usable_threads
from forerun.runtime.memory import Limits, divide, give_back_freed
from forerun.runtime.profile import tuned_layouts
from forerun.runtime.runner import DRAFT_TOP_K, GUESSING, MAX_SEQUENCES, TOP_K, Model, Runner

_KEPT_STATES = 16  # checkpoints, when no budget is given
_FREE_SHARE = 0.9  # of free memory, as the budget when none is given


def load_runners(models: Sequence[Model], options: Options) -> list[Runner]:
    """The target, then its draft models. They share threads, and each may hold the same count of pages."""
    target = models[0]
    context = options.context or target.context
    if context > target.context:
        raise ForerunError(
            f"context is {context}, but {target.name} reaches {target.context} tokens; ask for fewer"
        )
    options = _on_device(models, options)
    limits = cache_limits(models, options)
    threads = options.threads or usable_threads()
    guess_from = NEVER if options.attention_speculation is None else 2 * options.attention_window
    # Old prefixes may fill a budget that the user set; unasked, they keep one context's worth.
    idle = Limits(pages_for(context), _KEPT_STATES) if options.memory is None else limits

    runners: list[Runner] = []
    for model, plan in zip(models, _plans(models, options), strict=True):
        capacity = _capacity(options, DRAFT_TOP_K if runners else TOP_K)
        layouts = _layouts(plan, options, threads)
        if runners:
            backend = draft_backend(runners[0].backend, plan, capacity, options, layouts.compute)
        else:
            backend = target_backend(plan, capacity, options, threads, layouts.compute, limits.pages)
            limits = limits._replace(pages=pages_held(backend, limits.pages))
        pool = PagePool(backend, plan.cache.page_bytes, limits.pages, layouts)
        if model.is_head:
            cache = runners[0].cache
            by_page = options.verify == "specinfer" and not cache.recurrent  # a guess then decides the text
            cache.pool.mirror = Mirror(backend, capacity.rows, by_page)
        elif plan.cache.state:
            cache = HybridCache(pool, idle.pages, StatePool(backend, limits.states), idle.states, guess_from)
        else:
            cache = PrefixCache(pool, idle.pages, guess_from)
        held, short = min(context, model.context, limits.pages * PAGE), limits.pages * PAGE < context
        runners.append(Runner(plan, backend, cache, CostCurve(plan), capacity, held, threads, short, layouts))
        guess_from = NEVER
    give_back_freed()
    return runners


def _on_device(models: Sequence[Model], options: Options) -> Options:
    """The options with the device that `auto` stands for."""

    def held(tried: Options) -> int:
        return min(cache_limits(models, tried).pages * PAGE, options.context or models[0].context)

    return settled(options, _plans(models, options)[0], _capacity(options, TOP_K).rows, held)


def cache_limits(models: Sequence[Model], options: Options) -> Limits:
    """What the budget holds beside the models' weights and activations."""
    on_gpu = free_gpu_memory(options)
    free = free_memory() if on_gpu is None else on_gpu
    budget = int(free * _FREE_SHARE) if options.memory is None else parse_size(options.memory)
    if on_gpu is not None:  # a card has no swap, and `memory` may have been meant for the host
        budget = min(budget, int(on_gpu * _FREE_SHARE))
    capacity = _capacity(options, TOP_K)
    target, *drafts = _plans(models, options)
    sizes = [target_footprint(target, capacity, options)]
    sizes += [draft_footprint(target, plan, capacity, options) for plan in drafts]
    for i, model in enumerate(models):
        if model.guesser:
            extra = draft_footprint(model.plan, model.guesser, GUESSING, options).fixed
            sizes[i] = sizes[i]._replace(fixed=sizes[i].fixed + extra)
    return divide(budget, sizes, models[0].name, options)


def _plans(models: Sequence[Model], options: Options) -> list[Plan]:
    """With their KV types. Beside a quantized cache a draft's is q8: q4 would cost it right guesses."""
    target, *drafts = (_with_state(model.plan, options.recurrent_state) for model in models)
    shape = target.cache.stored_as(options.kv)
    small = shape.keys.quantized or shape.values.quantized
    return [
        replace(target, cache=shape),
        *(replace(x, cache=x.cache.stored_as("q8")) if small and x.cache.quantizable else x for x in drafts),
    ]


def _with_state(plan: Plan, form: str) -> Plan:
    state = plan.cache.state
    return (
        replace(plan, cache=replace(plan.cache, state=replace(state, form=QuantType(form))))
        if state
        else plan
    )


def _layouts(plan: Plan, options: Options, threads: int) -> Layouts:
    asks = "auto" in (options.kv_layout, options.compute_layout) and options.device in ("auto", "cpu")
    auto = (asks and tuned_layouts(plan, threads)) or Layouts()
    prompt, decode = (auto.prompt, auto.decode) if options.kv_layout == "auto" else pair(options.kv_layout)
    return Layouts(
        auto.compute if options.compute_layout == "auto" else options.compute_layout, prompt, decode
    )


def _capacity(options: Options, top_k: int) -> Capacity:
    return Capacity(options.prefill_chunk + MAX_SEQUENCES + MAX_GUESSES, top_k)
