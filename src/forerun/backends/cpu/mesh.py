"""The CPU's instructions for attention speculation."""

from forerun import _native
from forerun.plan.mesh_ops import Choose, Guard, Handshake, MeshOp, Send, Share, When


def lower_mesh_op(op: MeshOp, mesh: _native.MeshOps, out: int, x: list[int]) -> None:
    match op:
        case Guard():
            mesh.guard(op.when is When.SENDER, op.when is When.UNSKIPPED)
        case Choose():
            mesh.choose(out, x[0], x[1], x[2], op.tolerance, op.layer)
        case Handshake():
            mesh.handshake()
        case Share():
            mesh.share(x)
        case Send():
            mesh.send(x[0])
