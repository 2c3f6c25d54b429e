"""Which tensors may lie in one buffer."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from forerun.plan.ops import Tensor


def assign_buffers(
    steps: Sequence[tuple[Iterable[Tensor], Iterable[Tensor]]], kept: Container[Tensor]
) -> tuple[dict[Tensor, int], list[Tensor]]:
    """Each tensor's buffer, and each buffer's shape, for steps given as (what it reads, what it writes).

    A buffer is used again once its last reader has run, unless its tensor is kept.
    """
    last_read = {tensor: i for i, (reads, _) in enumerate(steps) for tensor in reads}
    ending = defaultdict(list)
    for tensor, i in last_read.items():
        if tensor not in kept:
            ending[i].append(tensor)

    buffer: dict[Tensor, int] = {}
    shapes: list[Tensor] = []
    free: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for i, (_, writes) in enumerate(steps):
        for out in (out for out in writes if out.width):
            if not free[out.width, out.selected]:
                free[out.width, out.selected].append(len(shapes))
                shapes.append(out)
            buffer[out] = free[out.width, out.selected].pop()
        for tensor in ending[i]:
            free[tensor.width, tensor.selected].append(buffer[tensor])
    return buffer, shapes
