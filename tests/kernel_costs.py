"""Counts what the GPU's compiled kernels cost, with no card: `python tests/kernel_costs.py [TYPE...]`.

Instructions are those of the innermost loop, for each thread. The shares of bandwidth are estimates from
them and from the makers' figures. Nothing here is measured.
"""

import sys
from dataclasses import replace
from typing import NamedTuple

from cubins import MIXTURE, compile_launch, launches_of

from forerun.measure.gpu import plans
from forerun.plan.shapes import PAGE
from forerun.plan.weights import QuantType

LATENCY = 0.7e-6  # assumed, of a read from memory under load
LAUNCH = 2e-6  # assumed: for so long each launch in a graph leaves the memory idle


class CardFigures(NamedTuple):
    name: str
    architecture: int
    processors: int
    clock: float
    bandwidth: float
    warps: int  # that a processor can hold


CARDS = [
    CardFigures("A100", 80, 108, 1.41e9, 2.039e12, 64),
    CardFigures("H100", 90, 132, 1.755e9, 3.35e12, 64),
    CardFigures("RTX 4090", 89, 128, 2.52e9, 1.008e12, 48),
]


def matmul(name, launch, card):
    """Each bound is a share of the bandwidth, so one above 100% does not bind."""
    cubin, sizes = compile_launch(name, launch, card.architecture), launch.constants
    weights = sizes["TILES"] * 16 * sizes["RUN"] * 32  # of a warp's turn through the loop
    read = sizes["TILES"] * sizes["RUN"] // sizes["FORM"].groups * sizes["FORM"].size
    issue = 4 * card.processors * card.clock / cubin.loop.total() * read
    held = min(2048 // (-(-cubin.registers // 8) * 8), card.warps) // launch.warps * launch.warps
    live = launch.grid[1] * min(launch.grid[2], MIXTURE.active) * launch.warps
    warps = min(held * card.processors, live)
    in_flight = warps * launch.arguments[-1] * read  # a warp asks for so many turns ahead
    print(
        f"  {name:8} {card.name:8} {32 * cubin.loop.total() / weights:4.1f} instructions a weight;"
        f" issue {issue / card.bandwidth:4.0%}; {warps / card.processors:2.0f} warps a processor;"
        f" {in_flight / 1e6:4.1f} MB in flight, {in_flight / LATENCY / card.bandwidth:4.0%}"
    )


def decoding(form):
    dense, mixture = (plans.transformer(x, form) for x in (plans.EIGHT_BILLION, MIXTURE))
    own, mixed = (list(launches_of(x, rows=8, branches=False)) for x in (dense, mixture))
    print(f"{form.value}: {len(own)} launches a token for Llama-3.1-8B, {len(mixed)} for Qwen3-30B-A3B")
    for card in CARDS:
        reading = sum(weight.nbytes for weight in dense.matrices) / card.bandwidth
        share = reading / (reading + len(own) * LAUNCH)
        print(f"  launches {card.name:8} leave {share:.0%} of the time for reading")
    _, _, gated, down, *_ = (x for x in own if x.kernel.__name__ == "matmul")
    experts = next(x for x in mixed if x.kernel.__name__ == "matmul" and x.grid[2] > 1)
    for name, launch in (("gate, up", gated), ("down", down), ("experts", experts)):
        for card in CARDS:
            matmul(name, launch, card)


def attention(kv):
    plan = plans.attention(replace(plans.EIGHT_BILLION, layers=1), kv)
    for rows in (8, 128):
        launch = next(launches_of(plan, "attend", rows))
        cubin, pairs = compile_launch("attend", launch, 90), launch.constants["QUERIES"] * PAGE
        read = plan.cache.page_bytes / plans.EIGHT_BILLION.kv_heads
        print(
            f"attention {kv}, {rows} rows: {32 * launch.warps * cubin.loop.total() / pairs:.0f} instructions"
            f" and {read / pairs:.1f} bytes for a query and a key; {cubin.shared_bytes} bytes shared"
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["q4", "bf16"]:
        decoding(QuantType(name))
    for kv in ("f16", "q8"):
        attention(kv)
