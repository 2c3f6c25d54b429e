"""A split model's one way into the engine: a placement whose backend wraps the CPU's and the GPU's."""

from dataclasses import dataclass, replace

from forerun.backends.cpu import activation_bytes
from forerun.backends.split import SideBackend, SplitBackend
from forerun.options import Options
from forerun.plan.batch import Backend, Capacity
from forerun.plan.ops import Experts, Plan
from forerun.plan.split import Division, GpuShare, Side, SplitPart, layer_starts
from forerun.runtime.costs import CPU_PRICES, CostCurve
from forerun.runtime.devices import Holding, Placement, cache_footprint
from forerun.runtime.memory import CacheLimits
from forerun.runtime.runner import ON_CPU


def shares_within(plan: Plan, options: Options) -> list[GpuShare]:
    """What the options ask for, and then each smaller share. Experts leave the card before layers do."""
    starts = layer_starts(plan)
    count = len(starts) - 1
    layers = min(count if options.gpu_layers is None else options.gpu_layers, count)
    # For each mixture on the card, the count of layers up to it.
    ends = [
        n + 1
        for n in range(count - layers, count)
        if any(isinstance(op, Experts) for op in plan.ops[starts[n] : starts[n + 1]])
    ]
    least = max((n for n in ends if n <= (options.cpu_experts or 0)), default=0)
    experts, last = [least, *(n for n in ends if n > least)], max(ends, default=0)
    fewer = [GpuShare(n, last if last > count - n else 0) for n in range(layers - 1, 0, -1)]
    return [GpuShare(layers, n) for n in experts] + fewer


def split_share(plan: Plan, options: Options) -> GpuShare | None:
    """None if the model lies on one device."""
    if options.device != "cuda" or (options.gpu_layers is None and not options.cpu_experts):
        return None
    share = shares_within(plan, options)[0]
    return None if share == GpuShare(len(layer_starts(plan)) - 1) else share


def described(plan: Plan, options: Options) -> str:
    """Where a model lies, once `device` is settled."""
    if not (share := split_share(plan, options)):
        return "the GPU" if options.device == "cuda" else ON_CPU
    count = len(layer_starts(plan)) - 1
    layers = f"all {count}" if share.layers == count else f"the last {share.layers} of {count}"
    experts = f", without the experts of the first {share.experts}" if share.experts else ""
    return f"the GPU ({layers} layers{experts}) and the CPU"


@dataclass(frozen=True)
class SplitPlacement(Placement):
    division: Division

    def holdings(self) -> dict[Side, Holding]:
        host, card = self.division.split(self.plan).parts
        plans = [plan for plan, _ in host.as_plans()]
        on_host = activation_bytes(plans[0], self.capacity, *plans[1:]) if plans else 0
        on_card = card_activation_bytes(card, self.capacity) if card.stretches else 0
        return {
            Side.CARD: Holding(card.weights, cache_footprint(on_card, card.cache)),
            Side.HOST: Holding(host.weights, cache_footprint(on_host, host.cache)),
        }

    def other(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> Placement:
        if own_cache:
            return SplitPlacement(plan, capacity, self.options, self.division.with_own_cache())
        return replace(self, plan=replace(plan, cache=self.plan.cache), capacity=capacity)

    def costs(self) -> CostCurve:
        return CostCurve(self.plan, CPU_PRICES, self.division.on_card(self.plan))

    def backend(self, threads: int, compute: str, limits: CacheLimits) -> tuple[Backend, CacheLimits]:
        made = SplitBackend.of(self.plan, self.capacity, self.division, threads, card_backend)
        made.configure(compute, self.options.switches)
        return made, limits


def card_backend(part: SplitPart, capacity: Capacity) -> SideBackend:
    from forerun.backends.cuda.relay import RelayBackend  # which imports torch

    return RelayBackend.of(part, capacity)


def card_activation_bytes(part: SplitPart, capacity: Capacity) -> int:
    """What the card's side takes beyond its weights."""
    from forerun.backends.cuda.relay import relay_footprint

    return max(relay_footprint(part, capacity) - sum(x.nbytes for x in part.weights), 0)
