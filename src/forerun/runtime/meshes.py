"""Which kind of mesh the options ask for, and how it is put together."""

import os
from collections.abc import Callable
from typing import Any, cast

from forerun.backends.cpu import CpuBackend
from forerun.errors import ForerunError
from forerun.mesh.backend import Emulation
from forerun.mesh.greeting import greet, identity
from forerun.mesh.local import LocalMesh, half
from forerun.mesh.ranks import Follower, Leader
from forerun.mesh.rewrite import Speculation
from forerun.mesh.transport import TorchLink
from forerun.options import Options
from forerun.plan.batch import Backend, Capacity
from forerun.plan.ops import Attention, Plan

LOCAL, TORCHRUN = "cpu,cpu", "torchrun"


def mesh_kind(plan: Plan, options: Options) -> str | None:
    """A value of `devices`, or None if attention is exact. Refuses what cannot work."""
    if options.attention_speculation is None:
        if options.devices is not None:
            raise ForerunError(
                "devices are for attention speculation; set attention_speculation, such as 0.1"
            )
        return None
    refuse_unfit(plan)
    kind = options.devices or ("cuda" if options.device == "cuda" else LOCAL)
    if options.device == "reference" and kind != "cpu":
        raise ForerunError("device=reference cannot be one of two devices; set devices=cpu, or device=cpu")
    if kind != TORCHRUN and options.device not in ("auto", "reference", kind.partition(",")[0]):
        raise ForerunError(f"device is {options.device}, but devices is {kind}; leave one of them out")
    return kind


def copies(kind: str | None) -> tuple[int, int]:
    """How many sets of activations this process holds, and how many caches."""
    if kind is None:
        return 1, 1
    return (4, 2) if "," in kind else (3, 1) if kind == TORCHRUN else (2, 1)


def refuse_unfit(plan: Plan) -> None:
    if plan.cache.state:
        raise ForerunError(
            "attention speculation cannot run a model with recurrent (Gated DeltaNet) layers, whose state a "
            "wrong guess would spoil; leave out attention_speculation"
        )
    if not any(isinstance(op, Attention) and op.window is None for op in plan.ops):
        raise ForerunError(
            "every layer of this model has a sliding window, so there is no attention to guess; "
            "leave out attention_speculation"
        )


def mesh_backend(
    kind: str,
    plan: Plan,
    capacity: Capacity,
    options: Options,
    threads: int,
    pages: int,
    make: Callable[[int], Backend],
) -> Backend:
    """`make` gives the plain backend, on so many threads. On rank 1 this follows rank 0, and then exits."""
    assert options.attention_speculation is not None
    how = Speculation(options.attention_speculation, options.attention_window)
    if kind == TORCHRUN:
        return _rank(plan, capacity, how, options, threads, pages, make)
    plain = make(threads)
    if kind.startswith("cuda") and isinstance(plain, CpuBackend):
        raise ForerunError(f"devices is {kind}, but the model runs on the CPU; set devices=cpu,cpu")
    if "," not in kind:
        return Emulation(plain, plan, capacity, how)
    if not isinstance(plain, CpuBackend):
        from forerun.mesh.streams import StreamMesh

        return StreamMesh(cast(Any, plain), plan, capacity, how, options.device_timeout)
    return LocalMesh(plain, plan, capacity, how, threads, options.device_timeout)


def _rank(
    plan: Plan,
    capacity: Capacity,
    how: Speculation,
    options: Options,
    threads: int,
    pages: int,
    make: Callable[[int], Backend],
) -> Leader:
    link = TorchLink.only(options.device_timeout)
    if options.threads is None and os.environ.get("LOCAL_WORLD_SIZE") == "2":
        threads = half(threads)
    plain = make(threads)
    agreed = identity(plan) | {
        "attention_speculation": how.tolerance,
        "attention_window": how.window,
        "prefill_chunk": options.prefill_chunk,
        "device_timeout": options.device_timeout,
        "device": type(plain).__name__.removesuffix("Backend").lower(),
    }
    pages = greet(link, agreed, pages)
    if link.rank == 0:
        return Leader(plain, plan, capacity, how, link, pages)
    Follower(plain, plan, capacity, how, link).follow()
    raise SystemExit(0)
