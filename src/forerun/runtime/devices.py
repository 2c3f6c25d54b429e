"""Makes the backend that the options ask for, and says how much memory it takes."""

from functools import partial
from typing import NamedTuple

from forerun.backends.cpu import CpuBackend, activation_bytes
from forerun.backends.reference import ReferenceBackend
from forerun.mesh.local import LocalMesh
from forerun.mesh.ranks import Leader
from forerun.options import Options
from forerun.plan.batch import Backend, Capacity
from forerun.plan.ops import Plan
from forerun.runtime.gpus import cuda_activation_bytes, cuda_backend
from forerun.runtime.meshes import copies, mesh_backend, mesh_kind


class Footprint(NamedTuple):
    """A backend's bytes, as the memory budget counts them."""

    fixed: int  # weights and activations
    page: int
    state: int  # one recurrent state


def target_backend(
    plan: Plan, capacity: Capacity, options: Options, threads: int, compute: str, pages: int = 1 << 30
) -> Backend:
    """`pages` is how many the budget holds, which two ranks tell each other."""
    make = partial(_one_device, plan, capacity, options, compute)
    if (kind := mesh_kind(plan, options)) is None:
        return make(threads)
    backend = mesh_backend(kind, plan, capacity, options, threads, pages, make)
    if isinstance(backend, LocalMesh):
        backend.configure(compute, options.switches)
    return backend


def pages_held(target: Backend, pages: int) -> int:
    """Another rank may have a smaller budget."""
    return min(pages, target.pages) if isinstance(target, Leader) else pages


def failure_of(target: Backend) -> str | None:
    """Why it can run no more steps, if that shows between them."""
    return target.failure if isinstance(target, Leader) else None


def _one_device(plan: Plan, capacity: Capacity, options: Options, compute: str, threads: int) -> Backend:
    if options.device == "reference":
        return ReferenceBackend(plan, capacity)
    on_gpu = options.device == "cuda"
    backend = cuda_backend(plan, capacity) if on_gpu else CpuBackend(plan, capacity, threads)
    backend.configure(compute, options.switches)
    return backend


def draft_backend(target: Backend, plan: Plan, capacity: Capacity, options: Options, compute: str) -> Backend:
    """For a draft model with a cache of its own. It takes turns with the target, on the same threads."""
    backend = target.companion(plan, capacity, own_cache=True)
    if isinstance(backend, CpuBackend):
        backend.configure(compute, options.switches)
    return backend


def target_footprint(plan: Plan, capacity: Capacity, options: Options) -> Footprint:
    one, (programs, caches) = _footprint(plan, capacity, options, 0), copies(mesh_kind(plan, options))
    return Footprint(plan.weight_bytes + programs * one.fixed, caches * one.page, one.state)


def draft_footprint(target: Plan, plan: Plan, capacity: Capacity, options: Options) -> Footprint:
    shared = set(target.weights)
    return _footprint(plan, capacity, options, sum(x.nbytes for x in plan.weights if x not in shared))


def _footprint(plan: Plan, capacity: Capacity, options: Options, weight_bytes: int) -> Footprint:
    state = plan.cache.state.nbytes if plan.cache.state else 0
    activations = cuda_activation_bytes if options.device == "cuda" else activation_bytes
    return Footprint(weight_bytes + activations(plan, capacity), plan.cache.page_bytes, state)
