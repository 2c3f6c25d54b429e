"""A model ready to run: its backend and its cache, sized to the memory budget."""

from dataclasses import dataclass

from forerun.backends.cpu import CpuBackend, activation_bytes
from forerun.backends.reference import ReferenceBackend
from forerun.cache.pages import PagePool, pages_for
from forerun.cache.prefix import PrefixCache
from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.models import record_plan, trained_context
from forerun.options import Options, format_size, parse_size
from forerun.plan.batch import Backend, Capacity
from forerun.plan.ops import PAGE, Plan
from forerun.runtime.machine import free_memory, usable_threads

MAX_SEQUENCES = 64  # that run at once; more wait their turn
TOP_K = 64  # candidates a row: room for the usual top_k of 40 or 50, and for a few that penalties push out
_FREE_SHARE = 0.9  # of free memory, as the budget when none is given


@dataclass(frozen=True)
class Runner:
    plan: Plan
    backend: Backend
    cache: PrefixCache
    capacity: Capacity
    context: int
    threads: int
    short_of_memory: bool  # the budget set the context, not the model or the user


def load_runner(checkpoint: Checkpoint, options: Options) -> Runner:
    plan = record_plan(checkpoint)
    capacity = Capacity(options.prefill_chunk + MAX_SEQUENCES, TOP_K)
    trained = trained_context(checkpoint)
    context = options.context or trained
    if context > trained:
        raise ForerunError(
            f"context is {context}, but {checkpoint.name} reaches {trained} tokens; ask for fewer"
        )
    pages = _page_limit(checkpoint.name, plan, plan.weight_bytes + activation_bytes(plan, capacity), options)

    threads = options.threads or usable_threads()
    backend: Backend
    if options.device == "reference":
        backend = ReferenceBackend(plan, capacity)
    else:
        backend = CpuBackend(plan, capacity, threads)
    # Old prefixes may fill a budget that the user set; unasked, they keep one context's worth.
    idle_limit = pages_for(context) if options.memory is None else pages
    cache = PrefixCache(PagePool(backend, plan.cache.page_bytes, pages), idle_limit)
    return Runner(plan, backend, cache, capacity, min(context, pages * PAGE), threads, pages * PAGE < context)


def _page_limit(name: str, plan: Plan, fixed: int, options: Options) -> int:
    """How many pages the budget holds beside `fixed` bytes of weights and activations."""
    if options.memory is None:
        budget, remedy = int(free_memory() * _FREE_SHARE), "free some memory"
    else:
        budget, remedy = parse_size(options.memory), "raise memory"
    needed = fixed + pages_for(options.context or 1) * plan.cache.page_bytes
    if needed > budget:
        what = f"{name} with a context of {options.context}" if options.context else name
        smaller = (
            "a smaller context" if options.context and fixed < budget else "weights=q4 or a smaller model"
        )
        raise ForerunError(
            f"{what} needs {format_size(needed)} of memory, and the budget is {format_size(budget)}; "
            f"{remedy}, or try {smaller}"
        )
    return (budget - fixed) // plan.cache.page_bytes
