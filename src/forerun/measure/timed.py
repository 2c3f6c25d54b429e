"""When a backend ran."""

from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple, cast

from forerun.plan.batch import Backend, Batch, Logits
from forerun.runtime.runner import Runner


class Pass(NamedTuple):
    of_target: bool
    started: float
    ended: float


def timed(runner: Runner, passes: list[Pass], *, of_target: bool = True) -> Runner:
    """The same runner, which adds each of its passes to the list."""
    return replace(runner, backend=cast(Backend, _Timed(runner.backend, passes, of_target)))


@dataclass(frozen=True)
class _Timed:
    backend: Backend
    passes: list[Pass]
    of_target: bool

    def run(self, batch: Batch) -> Logits:
        started = perf_counter()
        logits = self.backend.run(batch)
        self.passes.append(Pass(self.of_target, started, perf_counter()))
        return logits

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)
