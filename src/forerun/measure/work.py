"""The bytes and multiply-adds that a plan needs, to set beside the machine's limits."""

from collections import Counter

from forerun.plan.ops import Attention, Plan
from forerun.plan.shapes import PAGE
from forerun.plan.weights import QuantType


def step_bytes(plan: Plan, depth: float) -> float:
    """What one step reads for a row that sees `depth` positions."""
    groups = [plan.cache.paged[op.cache.group] for op in plan.ops_of(Attention)]
    seen = sum(min(depth, x.window or depth) * (x.page_bytes // x.layers) for x in groups) / PAGE
    return sum(weight.nbytes for weight in plan.matrices) + plan.cache.state_bytes + seen


def prefill_multiply_adds(plan: Plan, tokens: int) -> int:
    """In the matmuls alone. Past the last attention, only the prompt's last row is computed."""
    return sum(
        weight.rows * weight.columns * (1 if op.out.selected else tokens)
        for op in plan.ops
        for weight in op.matrices()
    )


def main_form(plan: Plan) -> QuantType:
    """The form that most matrices have."""
    return Counter(weight.form for weight in plan.matrices).most_common(1)[0][0]
