"""Attention speculation's one way into the engine: a placement whose backend wraps the plain one."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from forerun.backends.cpu import CpuBackend
from forerun.errors import ForerunError
from forerun.mesh.backend import Emulation, guessed_layers
from forerun.mesh.greeting import greet, identity
from forerun.mesh.local import LocalMesh, half
from forerun.mesh.ranks import Follower, Leader
from forerun.mesh.rewrite import HITS, Speculation
from forerun.mesh.transport import TorchLink
from forerun.options import Options
from forerun.plan.batch import Backend, Capacity
from forerun.plan.ops import Attention, Plan, RopeCache
from forerun.runtime.devices import Placement
from forerun.runtime.memory import CacheLimits, Footprint
from forerun.runtime.runner import KeptRows

LOCAL, TORCHRUN = "cpu,cpu", "torchrun"


def target_placement(plan: Plan, capacity: Capacity, options: Options) -> Placement:
    """Refuses a mesh that cannot work."""
    if options.attention_speculation is None:
        if options.devices is not None:
            raise ForerunError(
                "devices are for attention speculation; set attention_speculation, such as 0.1"
            )
        return Placement(plan, capacity, options)
    refuse_unfit(plan)
    kind = options.devices or ("cuda" if options.device == "cuda" else LOCAL)
    if options.device == "reference" and kind != "cpu":
        raise ForerunError("device=reference cannot be one of two devices; set devices=cpu, or device=cpu")
    if kind != TORCHRUN and options.device not in ("auto", "reference", kind.partition(",")[0]):
        raise ForerunError(f"device is {options.device}, but devices is {kind}; leave one of them out")
    how = Speculation(options.attention_speculation, options.attention_window)
    return MeshPlacement(plan, capacity, options, kind, how)


def refuse_unfit(plan: Plan) -> None:
    if plan.cache.state:
        raise ForerunError(
            "attention speculation cannot run a model with recurrent layers, whose state a "
            "wrong guess would spoil; leave out attention_speculation"
        )
    if any(op.v is None for op in plan.ops_of(RopeCache)) or any(op.sinks for op in plan.ops_of(Attention)):
        raise ForerunError(
            "attention speculation cannot run a model with a latent cache, sinks, or layers that share "
            "keys and values; leave out attention_speculation"
        )
    if not guessed_layers(plan).any():
        raise ForerunError(
            "every layer of this model has a sliding window, so there is no attention to guess; "
            "leave out attention_speculation"
        )


@dataclass(frozen=True)
class MeshPlacement(Placement):
    kind: str  # a value of `devices`
    how: Speculation

    def footprint(self) -> Footprint:
        one = super().footprint()
        programs, caches = (4, 2) if "," in self.kind else (3, 1) if self.kind == TORCHRUN else (2, 1)
        return Footprint(programs * one.fixed, caches * one.page, caches * one.window_page, one.state)

    def backend(self, threads: int, compute: str, limits: CacheLimits) -> tuple[Backend, CacheLimits]:
        """On rank 1 this follows rank 0, and then exits."""
        if self.kind == TORCHRUN:
            return self._rank(threads, compute, limits)
        plain, _ = super().backend(threads, compute, limits)
        parts, timeout = (self.plan, self.capacity, self.how), self.options.device_timeout
        if self.kind.startswith("cuda") and isinstance(plain, CpuBackend):
            raise ForerunError(f"devices is {self.kind}, but the model runs on the CPU; set devices=cpu,cpu")
        if "," not in self.kind:
            return Emulation(plain, *parts), limits
        if isinstance(plain, CpuBackend):
            mesh = LocalMesh(plain, *parts, threads, timeout)
        else:
            from forerun.mesh.streams import StreamMesh

            mesh = StreamMesh(cast(Any, plain), *parts, timeout)
        mesh.configure(compute, self.options.switches)
        return mesh, limits

    def lossy_from(self) -> int:
        """Up to here a guess sees every position. A tree's row in a later slot is then exact too."""
        return 2 * self.how.window

    def readers(self) -> list[Callable[[KeptRows], None]]:
        return [self._count_hits]

    def _count_hits(self, kept: KeptRows) -> None:
        """Of the rows that led to a token. Earlier ones were counted before they were preempted."""
        exact = max(kept.table.prompt, self.lossy_from()) - kept.table.length
        if rows := kept.rows[max(exact, len(kept.rows) - kept.answered) :]:
            stats, hits = kept.stats, kept.outputs.named[HITS][rows].sum(axis=0, dtype=np.float64)
            hits += np.rint(np.multiply(stats.attention_hit_rates or 0, stats.attention_rows))
            stats.attention_rows += len(rows)
            stats.attention_hit_rates = (hits / stats.attention_rows).tolist()

    def _rank(self, threads: int, compute: str, limits: CacheLimits) -> tuple[Leader, CacheLimits]:
        options = self.options
        link = TorchLink.only(options.device_timeout)
        if options.threads is None and os.environ.get("LOCAL_WORLD_SIZE") == "2":
            threads = half(threads)
        plain, _ = super().backend(threads, compute, limits)
        agreed = identity(self.plan) | {
            "attention_speculation": self.how.tolerance,
            "attention_window": self.how.window,
            "prefill_chunk": options.prefill_chunk,
            "device_timeout": options.device_timeout,
            "device": type(plain).__name__.removesuffix("Backend").lower(),
        }
        limits = CacheLimits(*greet(link, agreed, limits))
        if link.rank == 0:
            return Leader(plain, self.plan, self.capacity, self.how, link), limits
        Follower(plain, self.plan, self.capacity, self.how, link).follow()
        raise SystemExit(0)
