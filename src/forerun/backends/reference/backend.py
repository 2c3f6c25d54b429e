"""Runs a plan one row at a time, so that no row can depend on its neighbours."""

from dataclasses import dataclass

import numpy as np

from forerun.backends.reference import ops as compute
from forerun.backends.reference.cache import stored
from forerun.backends.reference.ops import Floats, Matrix
from forerun.backends.reference.recurrent import State, delta_net
from forerun.plan import ops
from forerun.plan.batch import Batch, Capacity, Logits, Segment
from forerun.plan.ops import Plan, Tensor
from forerun.plan.shapes import PAGE, addresses


@dataclass
class _Memory:
    slots: Floats  # [slot, layer, side, KV head, dimension]
    states: list[State]


@dataclass
class _Row:
    token: int
    path: list[int]
    wanted: bool
    speculative: bool
    hidden: Floats | None
    state: State  # it advances this
    hits: list[int]  # by layer


class ReferenceBackend:
    def __init__(self, plan: Plan, capacity: Capacity) -> None:
        self._plan = plan
        self._top_k = min(capacity.top_k, plan.vocabulary)
        self._weights = {weight: Matrix.of(weight) for weight in plan.weights}
        shape = plan.cache
        self._memory = _Memory(
            np.empty((0, shape.layers, 2, shape.kv_heads, shape.head_size), np.float32), []
        )
        self._nodes: dict[int, list[State]] = {}  # by state: what each node of its last tree left

    def companion(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> "ReferenceBackend":
        other = ReferenceBackend(plan, capacity)
        if not own_cache:
            other._memory = self._memory
        return other

    def add_pages(self, count: int, layout: str = "tiled") -> None:
        unwritten = np.full((count * PAGE, *self._memory.slots.shape[1:]), np.nan, np.float32)
        self._memory.slots = np.concatenate([self._memory.slots, unwritten])

    def copy_slots(self, sources: list[int], targets: list[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._memory.slots[target] = self._memory.slots[source]

    def add_states(self, count: int) -> None:
        self._memory.states += [{} for _ in range(count)]

    def copy_state(self, source: int, target: int) -> None:
        self._memory.states[target] = self._memory.states[source]

    def accept(self, state: int, nodes: list[int]) -> None:
        if nodes:
            self._memory.states[state] = self._nodes.pop(state)[nodes[-1]]

    @np.errstate(all="ignore")  # logits that are not finite are reported by whoever reads them
    def run(self, batch: Batch) -> Logits:
        self._nodes = {}
        plan = self._plan
        done = [pair for segment in batch for pair in self._run_segment(segment)]
        rows = [values[plan.logits] for row, values in done if row.wanted]
        whole = np.array(rows, np.float32).reshape(len(rows), plan.vocabulary)
        ids = np.array([compute.top_k(row, self._top_k) for row in rows], np.int32).reshape(
            len(rows), self._top_k
        )
        log_sums = np.array([compute.log_sum_exp(row) for row in rows])
        hidden = np.array([values[plan.exposed] for _, values in done]) if plan.exposed else None
        chooses = any(isinstance(op, ops.Choose) for op in plan.ops)
        hits = np.array([row.hits for row, _ in done], np.uint8).T if chooses else None
        return Logits(ids, np.take_along_axis(whole, ids, axis=1), log_sums, whole, hidden, hits)

    def _run_segment(self, segment: Segment) -> list[tuple[_Row, dict[Tensor, Floats]]]:
        count, recurrent = len(segment.tokens), self._plan.cache.state is not None
        trunk = self._memory.states[segment.state] if recurrent and segment.start else {}
        nodes = self._nodes[segment.state] = []
        done = []
        for i, token in enumerate(segment.tokens):
            node = i - (count - len(segment.parents))
            parent = segment.parents[node] if recurrent and node >= 0 else -1
            row = _Row(
                token,
                _path(segment, segment.start + i),
                wanted=i >= count - segment.logits,
                speculative=i >= count - segment.speculative,
                hidden=None if segment.hidden is None else segment.hidden[i],
                state=dict(trunk if parent < 0 else nodes[parent]),
                hits=[0] * self._plan.cache.layers,
            )
            done.append((row, self._forward(row)))
            if node < 0:
                trunk = row.state
            else:
                nodes.append(row.state)
        if recurrent:
            self._memory.states[segment.state] = trunk
        return done

    def _forward(self, row: _Row) -> dict[Tensor, Floats]:
        values: dict[Tensor, Floats] = {}
        for op in self._plan.ops:
            if isinstance(op, ops.Select) and not row.wanted:
                break
            values[op.out] = self._apply(op, values, row)
        return values

    def _apply(self, op: ops.Op, values: dict[Tensor, Floats], row: _Row) -> Floats:
        weights, shape, slots = self._weights, self._plan.cache, self._memory.slots
        match op:
            case ops.Embed():
                return np.asarray(weights[op.table].values[row.token] * np.float32(op.scale))
            case ops.Hidden():
                assert row.hidden is not None
                return row.hidden.copy()
            case ops.Norm():
                return compute.norm(values[op.x], weights[op.gain].values, op.eps)
            case ops.Matmul():
                out = compute.matmul(values[op.x], weights[op.weight])
                if op.bias:
                    return out + weights[op.bias].values
                return out + values[op.residual] if op.residual else out
            case ops.GatedMatmul():
                return compute.gated_matmul(values[op.x], weights[op.gate], weights[op.up], op.function)
            case ops.Experts():
                x, out = values[op.x], np.zeros(op.out.width, np.float32)
                for i, share in compute.route(values[op.scores], op.active, op.renormalized):
                    inner = compute.gated_matmul(
                        x, weights[op.gates[i]], weights[op.ups[i]], ops.Activation.SILU
                    )
                    out += share * compute.matmul(inner, weights[op.downs[i]])
                return values[op.residual] + out
            case ops.Add():
                return values[op.a] + values[op.b]
            case ops.Gated():
                return compute.gated(values[op.x], values[op.gate], op.function)
            case ops.Join():
                return np.concatenate([values[part] for part in op.parts])
            case ops.Hadamard():
                signs = weights[op.signs].values if op.signs else np.float32(1)
                x = values[op.x] if op.inverse else values[op.x] * signs
                out = compute.hadamard(x.reshape(-1, op.block)).reshape(-1)
                return out * signs if op.inverse else out
            case ops.RopeCache():
                q, k, v = (values[x].reshape(-1, shape.head_size) for x in (op.q, op.k, op.v))
                q, k = (compute.rope(x, len(row.path) - 1, op.rope) for x in (q, k))
                slots[row.path[-1], op.layer] = stored(k, shape.keys), stored(v, shape.values)
                return q.reshape(-1)
            case ops.Attention():
                first = max(len(row.path) - op.window, 0) if op.window else 0
                first -= first % PAGE if op.sinks else 0
                seen = slots[row.path[: min(op.sinks, first)] + row.path[first:], op.layer]
                return compute.attention(values[op.q], seen[:, 0], seen[:, 1], op.scale, shape)
            case ops.Choose():
                guess, exact = values[op.guess], values[op.exact]
                row.hits[op.layer] = row.speculative and compute.is_close(guess, exact, op.tolerance)
                return guess if row.hits[op.layer] else exact
            case ops.DeltaNet():
                assert shape.state is not None
                inputs = [values[x] for x in op.inputs()] + [weights[w].values for w in op.weights()]
                out, row.state[op.layer] = delta_net(shape.state, row.state.get(op.layer), *inputs)
                return out
            case ops.Select():
                return values[op.x]
        raise NotImplementedError(f"the reference backend lacks {type(op).__name__}")


def _path(segment: Segment, slot: int) -> list[int]:
    """The addresses of the slots that the row in `slot` sees, in the order of the text."""
    trunk = segment.start + len(segment.tokens) - len(segment.parents)
    branch: list[int] = []
    while slot >= trunk:
        branch.insert(0, slot)
        slot = trunk + segment.parents[slot - trunk]
    return addresses(segment.pages, [*range(slot + 1), *branch])
