"""Makes a plan right for weights that are stored in a rotated basis, whatever its architecture."""

from dataclasses import replace

from forerun.load import Checkpoint
from forerun.models.reader import CheckpointReader
from forerun.plan import ops
from forerun.plan.ops import Op, Plan, Tensor


def rotated_where_shared(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """For a plan with weights of two checkpoints, whose names may be alike. Only this one's are rotated."""
    if checkpoint.rotation is None:
        return plan
    names = checkpoint.rotation.names & {x.name for x in plan.weights if x is checkpoint.tensors.get(x.name)}
    return rotated(plan, replace(checkpoint, rotation=replace(checkpoint.rotation, names=names)))


def rotated(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """A rotation keeps dot products, so a matrix's input turns as its rows did. A table's row turns back."""
    rotation = checkpoint.rotation
    if rotation is None:
        return plan
    done: list[Op] = []
    turned: dict[Tensor, Tensor] = {}

    def turn(out: Tensor, x: Tensor, inverse: bool) -> ops.Hadamard:
        return ops.Hadamard(x, rotation.block, rotation.signs.get(x.width), inverse, out=out)

    for op in plan.ops:
        matrices = [weight.name for weight in op.weights() if len(weight.shape) > 1]
        folded = [name for name in matrices if name in rotation.names]
        if not folded:
            done.append(op)
        elif isinstance(op, ops.Embed):
            stored = replace(op.out)
            done += [replace(op, out=stored), turn(op.out, stored, inverse=True)]
        elif isinstance(op, ops.Matmul | ops.GatedMatmul) and folded == matrices:
            if op.x not in turned:
                turned[op.x] = replace(op.x)
                done.append(turn(turned[op.x], op.x, inverse=False))
            done.append(replace(op, x=turned[op.x]))
        else:
            raise CheckpointReader(checkpoint).refusal(
                f"{folded[0]} is rotated; forerun cannot rotate an expert, or half of a gated MLP"
            )
    return replace(plan, ops=tuple(done))
