"""Makes the backend that the options ask for, and says how much memory it takes."""

from typing import NamedTuple

from forerun.backends.cpu import CpuBackend, activation_bytes
from forerun.backends.reference import ReferenceBackend
from forerun.options import Options
from forerun.plan.batch import Backend, Capacity
from forerun.plan.ops import Plan


class Footprint(NamedTuple):
    """A backend's bytes, as the memory budget counts them."""

    fixed: int  # weights and activations
    page: int
    state: int  # one recurrent state


def target_backend(plan: Plan, capacity: Capacity, options: Options, threads: int, compute: str) -> Backend:
    if options.device == "reference":
        return ReferenceBackend(plan, capacity)
    backend = CpuBackend(plan, capacity, threads)
    backend.configure(compute, options._switches)
    return backend


def draft_backend(target: Backend, plan: Plan, capacity: Capacity, options: Options, compute: str) -> Backend:
    """For a draft model with a cache of its own. It takes turns with the target, on the same threads."""
    backend = target.companion(plan, capacity, own_cache=True)
    if isinstance(backend, CpuBackend):
        backend.configure(compute, options._switches)
    return backend


def target_footprint(plan: Plan, capacity: Capacity, options: Options) -> Footprint:
    return _footprint(plan, capacity, plan.weight_bytes)


def draft_footprint(target: Plan, plan: Plan, capacity: Capacity, options: Options) -> Footprint:
    shared = set(target.weights)
    return _footprint(plan, capacity, sum(x.nbytes for x in plan.weights if x not in shared))


def _footprint(plan: Plan, capacity: Capacity, weight_bytes: int) -> Footprint:
    state = plan.cache.state.nbytes if plan.cache.state else 0
    return Footprint(weight_bytes + activation_bytes(plan, capacity), plan.cache.page_bytes, state)
