"""Settles `device`, and sizes what a GPU holds. Nothing here imports torch unless a GPU is in question."""

import ctypes
import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from forerun.backends.cuda import choice
from forerun.errors import ForerunError
from forerun.options import Options
from forerun.plan.batch import Capacity
from forerun.plan.ops import Experts, Plan
from forerun.plan.split import layer_starts
from forerun.runtime.machine import usable_threads

_log = logging.getLogger("forerun")


def settled(
    options: Options,
    plan: Plan,
    rows: int,
    held: Callable[[Options], int],
    fitted: Callable[[Options], Options] = lambda options: options,
    *,
    tried: bool = True,
) -> Options:
    """With `auto` replaced. `held` gives the context on a device, and raises if the model does not fit it.

    `fitted` may leave part of the model on the CPU.
    """
    on_gpu, named = replace(options, device="cuda"), options.devices or ""
    if options.gpu_layers == 0 and options.device in ("auto", "cuda"):
        return replace(options, device="cpu")
    if options.device == "cuda" or (options.device == "auto" and named.startswith("cuda")):
        _require_gpu()
        return on_gpu
    if options.device != "auto":
        return options
    if has_gpu() and not named.startswith("cpu"):
        if options.attention_speculation is not None:  # the trial has no mesh, and two ranks must agree
            found: Options | str = "attention speculation takes a GPU only with device=cuda"
        else:
            found = choice.obstacle() or _on_gpu(on_gpu, plan, rows, held, fitted, tried)
        if isinstance(found, Options):
            return found
        _log.warning("running on the CPU and not the GPU: %s (device=cpu turns this notice off)", found)
    return replace(options, device="cpu")


def has_gpu() -> bool:
    """Whether `auto` has a card to consider."""
    return choice.has_driver() and not choice.interpreted()


def _on_gpu(
    options: Options,
    plan: Plan,
    rows: int,
    held: Callable[[Options], int],
    fitted: Callable[[Options], Options],
    tried: bool,
) -> Options | str:
    """Or why not."""
    try:
        context = held(options := fitted(options))
        with suppress(ForerunError):  # the host may have no room at all
            if context < (on_cpu := held(replace(options, device="cpu"))):
                return f"it holds a context of {context} tokens, and the CPU {on_cpu}; set a smaller context"
        if not tried:
            return options
        from forerun.backends.cuda.trial import fault

        for split in _trials(plan, options):
            found = fault(plan, rows, options.threads or usable_threads(), split)
            gc.collect()  # the trial's memory is part of the budget
            if found:
                return found
        return options
    except Exception as error:  # whatever torch, Triton or the driver raise, the CPU still works
        if "CUDA" in str(error):
            # After a kernel's fault, freeing pinned memory aborts the process. The error's frames keep it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
        return choice.first_line(error)


def _trials(plan: Plan, options: Options) -> list[bool]:
    """Whether each is of a split. That tries the crossings, but leaves all experts on the CPU."""
    if options.gpu_layers is None:
        return [False]
    starts = layer_starts(plan)
    if options.gpu_layers == len(starts) - 1 and not options.cpu_experts:
        return [False]
    whole_layers = plan.ops[max(starts[-1 - options.gpu_layers], starts[options.cpu_experts or 0]) :]
    return [True, False] if any(isinstance(op, Experts) for op in whole_layers) else [True]


def unless_asked(options: Options) -> Options:
    """For what is measured against the CPU's limits, or saved as its profile: there `auto` is the CPU."""
    unasked = options.device == "auto" and not (options.devices or "").startswith("cuda")
    device = "cuda" if options.gpu_layers or options.cpu_experts else "cpu"  # a share asks for the card
    return replace(options, device=device) if unasked and choice.has_driver() else options


def free_gpu_memory(options: Options) -> int | None:
    """None for the host's memory. Drafts are weighed against that until `auto` is settled."""
    if options.device != "cuda":
        return None
    _require_gpu()
    return None if choice.interpreted() else choice.free_bytes()


def _require_gpu() -> None:
    if obstacle := choice.obstacle():
        raise ForerunError(f"device is cuda, but {obstacle}")


def cuda_activation_bytes(plan: Plan, capacity: Capacity) -> int:
    """What a backend takes beyond `plan.weight_bytes`."""
    from forerun.backends.cuda.backend import footprint

    return max(footprint(plan, capacity) - plan.weight_bytes, 0)
