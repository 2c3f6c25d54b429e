"""Makes any recorded plan speculate on attention: across two devices, or to the same bits on one."""

from dataclasses import dataclass, replace
from itertools import pairwise

from forerun.mesh.script import (
    Script,
    guessed,
    on_sender,
    skip,
    speculative_flash_decode,
    sync_before_spec,
    sync_cache,
)
from forerun.plan.mesh_ops import Choose
from forerun.plan.ops import Attention, Input, Norm, Op, Plan, RopeCache, Tensor

# The input and output of the plans made here: [rows, layers], as a Choose op reads and leaves it.
HITS = "hits"


@dataclass(frozen=True)
class Speculation:
    tolerance: float
    window: int


def on_one_device(plan: Plan, how: Speculation) -> Plan:
    ops: list[Op] = []
    for op in plan.ops:
        if isinstance(op, Attention) and op.mask.window is None:
            ops += guessed(op, how.window, how.tolerance)
        else:
            ops.append(op)
    return _with_hits(plan, ops)


def on_two_devices(plan: Plan, how: Speculation) -> Plan:
    ops, script = plan.ops, Script()
    roles, flags = script.roles, script.flags
    layers = [i for i, op in enumerate(ops) if isinstance(op, RopeCache)]
    head = _head(plan, layers[-1] + 2)

    with on_sender(roles):
        script.run(*ops[: layers[0]])
    for start, end in pairwise([*layers, head]):
        write, attention, *rest = ops[start:end]
        assert isinstance(write, RopeCache)
        assert isinstance(attention, Attention)
        sync_before_spec(roles, flags)
        if attention.mask.window is None:
            sync_cache(roles, write, _live(plan, start))
            speculative_flash_decode(roles, flags, attention, how.window, how.tolerance)
            with skip(flags):
                script.run(*rest)
        else:  # a sliding window is short already, and stays exact
            sync_cache(roles, write)
            with on_sender(roles):
                script.run(attention, *rest)
    sync_before_spec(roles, flags)
    with on_sender(roles):
        script.run(*ops[head:])
    return _with_hits(plan, script.ops)


def _with_hits(plan: Plan, ops: list[Op]) -> Plan:
    hits, layer = Input(HITS, plan.cache.layers), -1
    done: list[Op] = [hits]
    for op in ops:
        layer += isinstance(op, RopeCache)
        done.append(replace(op, hits=hits.out, layer=layer) if isinstance(op, Choose) else op)
    return replace(plan, ops=tuple(done), outputs={**plan.outputs, HITS: hits.out})


def _head(plan: Plan, least: int) -> int:
    """Where the last layer has ended: at the final norm, or else at the op that gives the logits."""
    last = len(plan.ops) - 1
    return max(last - isinstance(plan.ops[last - 1], Norm), least)


def _live(plan: Plan, start: int) -> list[Tensor]:
    """What is written before the layer at `start` caches its rows, and is read after its attention."""
    later = {*plan.outputs.values(), *(x for op in plan.ops[start + 2 :] for x in op.inputs())}
    return [op.out for op in plan.ops[:start] if op.out in later]
