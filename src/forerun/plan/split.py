"""The pass that divides a plan between the CPU (the host) and a GPU (the card).

Every op goes where its weights or its layer of the cache lie. Neighbours on one side form a stretch.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple, TypeVar

from forerun.plan import ops
from forerun.plan.ops import LOGITS, CacheLayer, Op, Plan, Tensor
from forerun.plan.shapes import CacheShape, PagedGroup, StateGroup
from forerun.plan.weights import Weight

_Group = TypeVar("_Group", PagedGroup, StateGroup)
_Paged = ops.RopeCache | ops.Attention | ops.Indexer


class Side(IntEnum):
    HOST = 0
    CARD = 1


class GpuShare(NamedTuple):
    """The card has the last `layers` and the output matrix, but not the experts of the first `experts`."""

    layers: int
    experts: int = 0


@dataclass(frozen=True)
class Import(Op):
    """Opens a stretch on the card: its result comes from the host."""


@dataclass(frozen=True)
class Handover(Op):
    """Ends a stretch on the card: these tensors go to the host."""

    parts: tuple[Tensor, ...]

    def width(self) -> int:
        return 0


@dataclass(frozen=True)
class SplitPart:
    """One side's ops, with its own layers of the cache numbered from 0."""

    stretches: tuple[tuple[Op, ...], ...]
    cache: CacheShape
    groups: Mapping[int, int]  # its own number for each of the plan's paged groups that it has layers of
    given: frozenset[Tensor]  # what the other side or the caller reads
    logits: Tensor | None

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(x for run in self.stretches for op in run for x in op.weights()))

    def as_plans(self) -> list[tuple[Plan, dict[str, Tensor]]]:
        """A plan for each stretch, and the tensor that each of its inputs stands for."""
        lacking = [_read_from_outside(run) for run in self.stretches]
        wanted, plans = self.given.union(*lacking), []
        for run, reads in zip(self.stretches, lacking, strict=True):
            inputs, opening = {f"in {i}": x for i, x in enumerate(reads)}, list[Op]()
            for name, x in inputs.items():  # an input comes for every row
                opening.append(fed := ops.Input(name, x.width, out=Tensor(x.width) if x.selected else x))
                opening += [ops.Select(fed.out, out=x)] * x.selected
            outputs = {f"out {i}": op.out for i, op in enumerate(run) if op.out in wanted}
            if self.logits and any(op.out is self.logits for op in run):
                outputs[LOGITS] = self.logits
            cache = self.cache if any(map(_memory_of, run)) else CacheShape()
            plans.append((Plan((*opening, *run), outputs, cache), inputs))
        return plans

    def as_one_plan(self) -> Plan:
        """All the stretches, so that a tensor stays on the card while the host takes its turn."""
        joined: list[Op] = []
        for run in self.stretches:
            held = {op.out for op in joined}
            joined += [Import(out=x) for x in _read_from_outside(run) if x not in held]
            joined += [*run, Handover(tuple(op.out for op in run if op.out in self.given))]
        return Plan(tuple(joined), {LOGITS: self.logits} if self.logits else {}, self.cache)


class SplitPlan(NamedTuple):
    turns: tuple[Side, ...]  # whose each stretch is
    parts: tuple[SplitPart, SplitPart]  # by side


class _Memory(NamedTuple):
    """One layer of a cache."""

    paged: bool
    group: int
    layer: int


@dataclass(frozen=True)
class Division:
    """What lies on the card. It divides a model's plan, and any other that shares its weights or its cache.

    All else is the host's: embeddings, which are only looked up, and the weights of a draft or a head.
    """

    weights: frozenset[Weight]
    common: frozenset[Weight] = frozenset()  # read on both sides, so they decide nothing
    memories: frozenset[_Memory] = frozenset()

    @classmethod
    def of(cls, plan: Plan, share: GpuShare) -> "Division":
        starts = layer_starts(plan)
        first, experts_end = starts[-1 - share.layers], starts[share.experts]
        sides = (
            (op, i >= first and not (i < experts_end and isinstance(op, ops.Experts)))
            for i, op in enumerate(plan.ops)
        )
        return cls.with_ops(plan, (op for op, on_card in sides if on_card))

    @classmethod
    def with_ops(cls, plan: Plan, on_card: Iterable[Op]) -> "Division":
        """A layer of the cache lies with the op that writes it."""
        theirs, weights, memories = {op.out for op in on_card}, (set[Weight](), set[Weight]()), set[_Memory]()
        for op in (op for op in plan.ops if not isinstance(op, ops.Embed)):
            weights[op.out in theirs].update(op.weights())
            if op.out in theirs and op.every_row and (memory := _memory_of(op)):
                memories.add(memory)
        host, card = map(frozenset, weights)
        return cls(card - host, card & host, frozenset(memories))

    def with_own_cache(self) -> "Division":
        return replace(self, memories=frozenset())

    def on_card(self, plan: Plan) -> set[Tensor]:
        """The results of the card's ops. One with no weights of its own follows its inputs."""
        found: set[Tensor] = set()
        for op in (op for op in plan.ops if not isinstance(op, ops.Embed)):
            if memory := _memory_of(op):
                theirs = memory in self.memories
            elif own := [x for x in op.weights() if x not in self.common]:
                theirs = own[0] in self.weights
            else:
                theirs = not found.isdisjoint(op.inputs())
            if theirs:
                found.add(op.out)
        return found

    def split(self, plan: Plan) -> SplitPlan:
        """The plan's `Input` ops are on neither side: their rows are there from the start."""
        on_card = self.on_card(plan)
        ordered = sorted(plan.ops, key=lambda op: not isinstance(op, ops.Embed))
        computed = (op for op in ordered if not isinstance(op, ops.Input))
        runs = [(side, list(run)) for side, run in groupby(computed, lambda op: Side(op.out in on_card))]
        host, card = (self._part(plan, side, runs) for side in Side)
        return SplitPlan(tuple(side for side, _ in runs), (host, card))

    def _part(self, plan: Plan, side: Side, runs: list[tuple[Side, list[Op]]]) -> SplitPart:
        places: dict[_Memory, CacheLayer] = {}

        def own_groups(groups: Iterable[_Group], paged: bool) -> list[_Group]:
            kept: list[_Group] = []
            for number, group in enumerate(groups):
                every = (_Memory(paged, number, layer) for layer in range(group.layers))
                if own := [x for x in every if (x in self.memories) == side]:
                    places.update({x: CacheLayer(len(kept), i) for i, x in enumerate(own)})
                    kept.append(replace(group, layers=len(own)))
            return kept

        def renumbered(op: Op) -> Op:
            if not (memory := _memory_of(op)):
                return op
            if isinstance(op, _Paged):
                return replace(op, cache=places[memory])
            assert isinstance(op, ops.Recurrent)
            return replace(op, group=places[memory].group, layer=places[memory].layer)

        paged, states = own_groups(plan.cache.paged, True), own_groups(plan.cache.states, False)
        stretches = tuple(tuple(map(renumbered, run)) for whose, run in runs if whose is side)
        given = {x for whose, run in runs if whose is not side for op in run for x in op.inputs()}
        given |= {x for name, x in plan.outputs.items() if name != LOGITS}
        made = {op.out for run in stretches for op in run}
        return SplitPart(
            stretches,
            CacheShape(tuple(paged), next(iter(states), None), tuple(states[1:])),
            {x.group: place.group for x, place in places.items() if x.paged},
            frozenset(given & made),
            logits if (logits := plan.outputs.get(LOGITS)) in made else None,
        )


def layer_starts(plan: Plan) -> list[int]:
    """The place of each layer's first op, and then the plan's length."""
    ends = {op.out: i + 1 for i, op in enumerate(plan.ops)}
    return [*(ends[x] for name, x in plan.marks.items() if name.startswith("layer ")), len(plan.ops)]


def _memory_of(op: Op) -> _Memory | None:
    if isinstance(op, _Paged):
        return _Memory(True, *op.cache)
    return _Memory(False, op.group, op.layer) if isinstance(op, ops.Recurrent) else None


def _read_from_outside(run: tuple[Op, ...]) -> list[Tensor]:
    made = {op.out for op in run}
    return list(dict.fromkeys(x for op in run for x in op.inputs() if x not in made))
