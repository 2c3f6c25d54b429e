"""Makes the backend that the options ask for, and says how much memory it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from forerun.backends.cpu import CpuBackend, activation_bytes
from forerun.backends.reference import ReferenceBackend
from forerun.cache.prefix import NEVER
from forerun.options import Options
from forerun.plan.batch import Backend, Capacity
from forerun.plan.ops import Plan
from forerun.plan.shapes import CacheShape
from forerun.plan.split import Side
from forerun.plan.weights import Weight
from forerun.runtime.costs import CPU_PRICES, GPU_PRICES, CostCurve
from forerun.runtime.gpus import cuda_activation_bytes
from forerun.runtime.memory import CacheLimits, Footprint
from forerun.runtime.runner import KeptRows


class Holding(NamedTuple):
    """What a plan has on one side."""

    weights: list[Weight]
    size: Footprint  # of all else


def cache_footprint(fixed: int, shape: CacheShape) -> Footprint:
    windowed = sum(group.page_bytes for group in shape.paged if group.window)
    return Footprint(fixed, shape.page_bytes - windowed, windowed, shape.state_bytes)


@dataclass(frozen=True)
class Placement:
    """A plan on one device."""

    plan: Plan
    capacity: Capacity
    options: Options

    def footprint(self) -> Footprint:
        """Of all but the weights, which plans may share."""
        activations = cuda_activation_bytes if self.options.device == "cuda" else activation_bytes
        return cache_footprint(activations(self.plan, self.capacity), self.plan.cache)

    def holdings(self) -> dict[Side, Holding]:
        return {Side(self.options.device == "cuda"): Holding(self.plan.weights, self.footprint())}

    def other(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> "Placement":
        """Of a plan that runs as this one's companion."""
        return Placement(plan, capacity, self.options)

    def costs(self) -> CostCurve:
        return CostCurve(self.plan, GPU_PRICES if self.options.device == "cuda" else CPU_PRICES)

    def backend(self, threads: int, compute: str, limits: CacheLimits) -> tuple[Backend, CacheLimits]:
        """The backend, and how much of the budget's cache it can hold."""
        if self.options.device == "reference":
            return ReferenceBackend(self.plan, self.capacity), limits
        if self.options.device == "cuda":
            from forerun.backends.cuda.backend import CudaBackend  # which imports torch

            made: CpuBackend | CudaBackend = CudaBackend(self.plan, self.capacity)
        else:
            made = CpuBackend(self.plan, self.capacity, threads)
        made.configure(compute, self.options.switches)
        return made, limits

    def beside(self, first: Backend, compute: str) -> Backend:
        """A backend with a cache of its own, which takes turns with `first` on the same threads."""
        made = first.companion(self.plan, self.capacity, own_cache=True)
        if isinstance(made, CpuBackend):
            made.configure(compute, self.options.switches)
        return made

    def lossy_from(self) -> int:
        """The position from which the backend may approximate an answer's rows."""
        return NEVER

    def readers(self) -> list[Callable[[KeptRows], None]]:
        return []
