"""Settles `device`, and makes the CUDA backend. Nothing here imports torch unless a GPU is in question."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from forerun.backends.cuda import choice
from forerun.errors import ForerunError
from forerun.options import Options
from forerun.plan.batch import Capacity
from forerun.plan.ops import Plan
from forerun.runtime.machine import usable_threads

if TYPE_CHECKING:
    from forerun.backends.cuda.backend import CudaBackend

_log = logging.getLogger("forerun")


def settled(options: Options, plan: Plan, rows: int, fit: Callable[[Options], object]) -> Options:
    """With `auto` replaced. `fit` raises if the models do not fit the device that it is given."""
    on_gpu, named = replace(options, device="cuda"), options.devices or ""
    if options.device == "cuda" or (options.device == "auto" and named.startswith("cuda")):
        _require_gpu()
        return on_gpu
    if options.device != "auto":
        return options
    if choice.has_driver() and not choice.interpreted() and not named.startswith("cpu"):
        if (reason := choice.obstacle() or _failure(on_gpu, plan, rows, fit)) is None:
            return on_gpu
        _log.warning("running on the CPU and not the GPU: %s (device=cpu turns this notice off)", reason)
    return replace(options, device="cpu")


def _failure(options: Options, plan: Plan, rows: int, fit: Callable[[Options], object]) -> str | None:
    try:
        from forerun.backends.cuda.trial import fault

        fit(options)
        return fault(plan, rows, options.threads or usable_threads())
    except Exception as error:  # whatever torch, Triton or the driver raise, the CPU still works
        return (str(error).strip() or type(error).__name__).splitlines()[0]


def free_gpu_memory(options: Options) -> int | None:
    """None if the model is bound for the host's memory. Drafts are weighed before `auto` is settled."""
    if options.device == "cuda":
        _require_gpu()
    elif options.device != "auto" or not choice.has_driver() or choice.obstacle():
        return None
    return None if choice.interpreted() else choice.free_bytes()


def _require_gpu() -> None:
    if obstacle := choice.obstacle():
        raise ForerunError(f"device is cuda, but {obstacle}")


def cuda_backend(plan: Plan, capacity: Capacity) -> "CudaBackend":
    from forerun.backends.cuda.backend import CudaBackend

    return CudaBackend(plan, capacity)


def cuda_activation_bytes(plan: Plan, capacity: Capacity) -> int:
    """What a backend takes beyond `plan.weight_bytes`."""
    from forerun.backends.cuda.backend import footprint

    return max(footprint(plan, capacity) - plan.weight_bytes, 0)
