"""Makes the backend that the options ask for, and says how much memory it takes."""

from collections.abc import Callable
from dataclasses import dataclass

from forerun.backends.cpu import CpuBackend, activation_bytes
from forerun.backends.reference import ReferenceBackend
from forerun.cache.prefix import NEVER
from forerun.options import Options
from forerun.plan.batch import Backend, Capacity
from forerun.plan.ops import Plan
from forerun.runtime.gpus import cuda_activation_bytes
from forerun.runtime.memory import CacheLimits, Footprint
from forerun.runtime.runner import KeptRows


@dataclass(frozen=True)
class Placement:
    """A plan on one device."""

    plan: Plan
    capacity: Capacity
    options: Options

    def footprint(self) -> Footprint:
        """Of all but the weights, which plans may share."""
        shape = self.plan.cache
        activations = cuda_activation_bytes if self.options.device == "cuda" else activation_bytes
        windowed = sum(group.page_bytes for group in shape.paged if group.window)
        return Footprint(
            activations(self.plan, self.capacity), shape.page_bytes - windowed, windowed, shape.state_bytes
        )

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
