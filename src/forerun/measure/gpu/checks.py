"""Each kind of op against the reference backend, and the same bits from any batch, tree and layout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.gpu import Gpu
from forerun.backends.cuda.relay import RelayBackend
from forerun.backends.reference import ReferenceBackend
from forerun.backends.split import SplitBackend
from forerun.measure.gpu import plans
from forerun.measure.gpu.plans import TOY
from forerun.options import Switches
from forerun.plan.batch import Backend, Capacity, Segment
from forerun.plan.ops import Mamba2, Plan, ShortConvolution
from forerun.plan.shapes import PAGE, StateGroup, addresses, pages_for
from forerun.plan.split import Division, GpuShare
from forerun.plan.weights import QuantType

_CAPACITY = Capacity(rows=128, top_k=5)
_TREE = [-1, 0, 0, 2, 1, 3]
_PATH = [0, 2, 3, 5]
_HYBRID = StateGroup(layers=2, key_heads=2, value_heads=4, key_size=16, value_size=16, taps=4)


@dataclass(frozen=True)
class Case:
    plan: Callable[[], Plan]
    tolerance: float  # of the largest error, as a share of the largest result
    depth: int = 33  # of the text before the rows that are compared
    share: GpuShare | None = None  # of the card, if the CPU runs the rest


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    faults: list[str]


def cases(span: int) -> dict[str, Case]:
    """Attention's trees lie across the end of a span of this many positions."""
    deep, odd = span - 2, replace(TOY, heads=6, kv_heads=1, head_size=96)
    halved = replace(_HYBRID, form=QuantType.F16, cyclic=True)
    narrow = replace(TOY, heads=2, kv_heads=1)
    wide, latent = replace(narrow, head_size=512), replace(narrow, heads=20, head_size=576)
    headless = StateGroup(layers=2, key_heads=1, value_heads=1, key_size=0, value_size=96, taps=3)
    normed = replace(narrow, layers=2, normed_heads=True)
    mixture = replace(narrow, layers=2, experts=4, active=2)
    return {
        **{f"matmul {form.value}": Case(partial(plans.product, form), 1e-4) for form in QuantType},
        "matmul q5_0 in uneven parts": Case(partial(plans.product, QuantType.Q5_0, 1376), 1e-4),
        "matmul q4_k in uneven parts": Case(partial(plans.product, QuantType.Q4_K, 1280), 1e-4),
        "attention f16": Case(partial(plans.attention, TOY, "f16"), 3e-3, deep),
        "attention q8-q4": Case(partial(plans.attention, odd, "q8-q4"), 3e-3, deep),
        "attention q4-q8 in a window": Case(partial(plans.attention, TOY, "q4-q8", 50), 3e-3, deep),
        "shared attention with sinks": Case(partial(plans.shared_attention, narrow), 3e-3, deep),
        "attention q8 in heads of 512": Case(partial(plans.attention, wide, "q8"), 3e-3, 2),
        "latent attention": Case(partial(plans.shared_attention, latent, latent=True), 3e-3, 2),
        "deltanet f32": Case(partial(plans.recurrent, _HYBRID), 1e-4, 2),
        "deltanet f16": Case(partial(plans.recurrent, halved), 5e-3, 5),
        "mamba-2": Case(partial(plans.recurrent, _HYBRID, Mamba2), 1e-4, 2),
        "short convolution": Case(partial(plans.recurrent, headless, ShortConvolution), 1e-4, 2),
        "experts and row ops": Case(plans.other_ops, 1e-4),
        "transformer": Case(partial(plans.transformer, TOY, QuantType.BF16), 5e-3),
        "transformer q8 with normed heads": Case(partial(plans.transformer, normed, QuantType.Q8), 5e-2),
        "a mixture split with the CPU": Case(
            partial(plans.transformer, mixture, QuantType.BF16), 5e-3, share=GpuShare(1, 2)
        ),
    }


def split(plan: Plan, capacity: Capacity, share: GpuShare, threads: int) -> SplitBackend:
    return SplitBackend.of(plan, capacity, Division.of(plan, share), threads, RelayBackend.of)


def _backend(plan: Plan, share: GpuShare | None) -> CudaBackend | SplitBackend:
    return split(plan, _CAPACITY, share, 2) if share else CudaBackend(plan, _CAPACITY)


def check(name: str, case: Case) -> Check:
    plan, faults = case.plan(), []
    tokens = np.random.default_rng(1).integers(TOY.vocabulary, size=case.depth + len(_PATH) + 1).tolist()
    expected = _as_text(ReferenceBackend(plan, _CAPACITY), plan, tokens)
    backend = _backend(plan, case.share)
    found = _as_text(backend, plan, tokens)
    error = float(np.abs(found - expected).max() / np.abs(expected).max())
    if not error <= case.tolerance:
        faults.append(f"it differs from the reference by {error:.1e}")
    other = _backend(plan, case.share)
    other.configure("0213", Switches(scan_once=False, alignment=False))
    if _as_tree(other, plan, tokens, faults).tobytes() != found.tobytes():
        faults.append("a tree in another layout gave other bits than the same text")
    if isinstance(backend, CudaBackend) and (overlapping := Gpu(overlap=True)).overlaps:
        again = CudaBackend(plan, _CAPACITY, overlapping, weights_of=backend)
        if _as_tree(again, plan, tokens, []).tobytes() != found.tobytes():
            faults.append("overlapping kernels gave other bits")
    return Check(name, error, faults)


def _chunks(tokens: list[int], pages: list[int], wanted: int) -> Iterator[Segment]:
    """The last is the longest."""
    for end in reversed(range(len(tokens), 0, -_CAPACITY.rows)):
        start = max(end - _CAPACITY.rows, 0)
        yield Segment(tokens[start:end], start, pages, [], wanted * (end == len(tokens)), state=0)


def _as_text(backend: Backend, plan: Plan, tokens: list[int]) -> NDArray[np.float32]:
    pages = list(range(pages_for(len(tokens))))
    backend.add_pages(len(pages))
    if plan.cache.state:
        backend.add_states(1)
    wanted = 33 if len(tokens) in range(33, PAGE) else len(_PATH) + 1  # so many take the prefill tile
    *_, last = [backend.run([segment]) for segment in _chunks(tokens, pages, wanted)]
    return np.array(last.whole[wanted - len(_PATH) - 1 : wanted])


def _as_tree(backend: Backend, plan: Plan, tokens: list[int], faults: list[str]) -> NDArray[np.float32]:
    """The last tokens go as a path of a tree, beside another sequence, and then one by itself."""
    depth, count = len(tokens) - len(_PATH) - 1, pages_for(len(tokens) + len(_TREE))
    backend.add_pages(1, "1032")
    backend.add_pages(count, "0123")
    if plan.cache.state:
        backend.add_states(3)
    spare, *pages = reversed(range(count + 1))
    for segment in _chunks(tokens[:depth], pages, 0):
        backend.run([segment])
    nodes = [tokens[depth + _PATH.index(node)] if node in _PATH else node for node in range(len(_TREE))]
    tree = Segment(nodes, depth, pages, _TREE, len(nodes), 0)
    logits = backend.run([Segment([7, 8], 0, [spare], [], 0, 1), tree])
    rows = np.array(logits.whole[: len(nodes)])
    best = np.argsort(-rows, axis=1, kind="stable")[:, : _CAPACITY.top_k]
    if not np.array_equal(logits.top_ids[: len(rows)], best):
        faults.append("the top k are not the best")
    if not np.array_equal(logits.top_values[: len(rows)], np.take_along_axis(rows, best, 1)):
        faults.append("the top k have other values than the row")
    log_sums = np.logaddexp.reduce(rows.astype(np.float64), 1)
    if not np.allclose(logits.log_sums[: len(rows)], log_sums, 1e-6, 1e-5):
        faults.append("the log-sum-exp is wrong")

    slots = addresses(pages, range(depth, depth + len(_TREE)))
    backend.copy_slots([slots[node] for node in _PATH], slots[: len(_PATH)])
    if plan.cache.state:
        backend.accept(0, _PATH)
        backend.copy_state(0, 2)
    after = backend.run([Segment(tokens[-1:], len(tokens) - 1, pages, [], 1, 2)])
    return np.vstack([rows[_PATH], after.whole[0]])
