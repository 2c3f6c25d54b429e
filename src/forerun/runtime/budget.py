"""What some models take of the host's memory and the card's, and how much cache that leaves them."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from forerun.cache.window import most_held
from forerun.errors import ForerunError
from forerun.options import MAX_GUESSES, Budgets, Options, pair, parse_size
from forerun.plan.batch import Capacity
from forerun.plan.shapes import pages_for
from forerun.plan.split import Division, Side
from forerun.plan.weights import Weight
from forerun.runtime.devices import Placement
from forerun.runtime.gpus import free_gpu_memory
from forerun.runtime.machine import free_memory
from forerun.runtime.memory import CacheLimits, Footprint, divide
from forerun.runtime.meshes import target_placement
from forerun.runtime.runner import MAX_SEQUENCES, Model
from forerun.runtime.split import SplitPlacement, split_share

_FREE_SHARE = 0.9  # of free memory, as the budget when none is given


def memory_budget(options: Options, side: Side | None = None) -> int:
    """Of one side; by default, of the side that `device` names."""
    side = Side(options.device == "cuda") if side is None else side
    stated = None if options.memory is None else parse_size(options.memory)
    if options.budgets:
        return min(options.budgets[side], sys.maxsize if stated is None else stated)
    on_gpu = free_gpu_memory(options) if side is Side.CARD else None
    budget = int((free_memory() if on_gpu is None else on_gpu) * _FREE_SHARE) if stated is None else stated
    # A card has no swap, and `memory` may have been meant for the host.
    return budget if on_gpu is None else min(budget, int(on_gpu * _FREE_SHARE))


def measured_budgets(options: Options) -> Budgets:
    return Budgets(*(memory_budget(replace(options, device="cuda"), side) for side in Side))


def placements(models: Sequence[Model], options: Options) -> list[Placement]:
    """With their KV types. Beside a quantized cache the others' is q8: q4 costs a draft right guesses."""
    rows = options.prefill_chunk + MAX_SEQUENCES + MAX_GUESSES
    placed: list[Placement] = []
    for model in models:
        small = set(pair(options.kv)) != {"f16"} and model.plan.cache.quantizable
        kv = options.kv if not placed else "q8" if small else "f16"
        plan = replace(model.plan, cache=model.plan.cache.stored_as(kv, options.recurrent_state))
        capacity = Capacity(rows, model.top_k)
        if placed:
            placed.append(placed[0].other(plan, capacity, own_cache=True))
        elif not (share := split_share(plan, options)):
            placed.append(target_placement(plan, capacity, options))
        elif options.attention_speculation is None and options.devices is None:
            placed.append(SplitPlacement(plan, capacity, options, Division.of(plan, share)))
        else:
            raise ForerunError(
                "attention speculation needs the whole model on each device; "
                "leave out gpu_layers and cpu_experts"
            )
    return placed


def most_windowed(place: Placement) -> int:
    """The pages that one sequence holds in a sliding-window group."""
    return max(
        (most_held(x.window, place.capacity.rows) for x in place.plan.cache.paged if x.window), default=0
    )


class Demand:
    """The bytes of a target and the models beside it, on each side that they use. It reads no matrix."""

    def __init__(self, models: Sequence[Model], options: Options) -> None:
        self._options, self._name = options, models[0].name
        self._context, self._window = options.context or models[0].context, 0
        self.sizes: dict[Side, list[Footprint]] = {}  # each model's
        counted = {side: set[Weight]() for side in Side}
        for model, place in zip(models, placements(models, options), strict=True):
            own = place.holdings()
            companions = [place.other(*x, own_cache=False).holdings() for x in model.companions]
            for side, (_, size) in own.items():
                weights = {x for held in (own, *companions) for x in held[side].weights} - counted[side]
                counted[side] |= weights
                extra = sum(x.nbytes for x in weights) + sum(x[side].size.fixed for x in companions)
                extra += model.reserved if side is min(own) else 0  # see `beside`
                if not model.own_pages:
                    size = size._replace(page=size.page + size.window_page, window_page=0)
                self.sizes.setdefault(side, []).append(size._replace(fixed=size.fixed + extra))
            self._window = max(self._window, most_windowed(place) if model.own_pages else 0)

    @property
    def beside(self) -> Side:
        """Where a draft or a tower lies. Beside a split model that is the host, since the card is full."""
        return min(self.sizes)

    def spare(self, limits: CacheLimits) -> int:
        """What a split model with a full cache leaves of the host's budget."""
        if len(self.sizes) == 1:
            return 0
        counts = (1, *limits)
        used = {
            side: sum(n * x for size in own for n, x in zip(counts, size, strict=True))
            for side, own in self.sizes.items()
        }
        stated = sys.maxsize if self._options.memory is None else parse_size(self._options.memory)
        left = memory_budget(self._options, Side.HOST) - used[Side.HOST], stated - sum(used.values())
        return max(min(left), 0)

    def limits(self) -> CacheLimits:
        """What every budget holds: each side's, and the `memory` that was stated for both together."""
        options = self._options
        if len(self.sizes) == 1:
            return self._divided(memory_budget(options), None)
        found = [self._divided(memory_budget(options, side), side) for side in self.sizes]
        found += [] if options.memory is None else [self._divided(parse_size(options.memory), None)]
        # A side that has nothing of some kind sets no limit to it.
        return CacheLimits(*(min(filter(None, each), default=0) for each in zip(*found, strict=True)))

    def least(self, tokens: int, states: int = 1, side: Side | None = None) -> int:
        """The smallest budget, of a side or of all, that holds these tokens and, for a hybrid, states."""

        def holds(budget: int) -> bool:
            try:
                limits = self._divided(budget, side)
            except ForerunError:
                return False
            return limits.pages >= pages_for(tokens) and (limits.states >= states or not limits.states)

        return bisect_left(range(sys.maxsize), True, key=holds) if side in (None, *self.sizes) else 0

    def _divided(self, budget: int, side: Side | None) -> CacheLimits:
        sides = self.sizes.values() if side is None else [self.sizes[side]]
        sizes = [Footprint(*map(sum, zip(*own, strict=True))) for own in zip(*sides, strict=True)]
        if not any(x.page or x.window_page for x in sizes):
            sizes[0] = sizes[0]._replace(page=1)
        name, remedy = self._name, ""
        if side is not None and len(self.sizes) > 1:
            device, way = ("GPU", "fewer") if side is Side.CARD else ("CPU", "more")
            name, remedy = f"the {device}'s part of {name}", f", or {way} gpu_layers"
        elif self.beside is Side.CARD and self._options.attention_speculation is None:
            remedy = ", or fewer gpu_layers"
        try:
            return divide(budget, sizes, self._window, self._context, name, self._options)
        except ForerunError as error:
            raise ForerunError(f"{error}{remedy}") from None


def cache_limits(models: Sequence[Model], options: Options) -> CacheLimits:
    """What the budget holds beside the models' weights and activations."""
    return Demand(models, options).limits()
