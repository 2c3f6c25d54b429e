"""Cache groups, masks, named inputs and outputs, and the small ops, each against the reference backend."""

from dataclasses import replace

import numpy as np
import pytest
from plans import (
    TOKENS,
    assert_same_bits,
    outputs,
    picture_batch,
    picture_plan,
    recorder,
    sparse_plan,
    text,
    weight,
)

from forerun.backends.cuda import trial
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.reference import ReferenceBackend
from forerun.mesh.rewrite import HITS, Speculation, on_one_device
from forerun.plan.batch import Capacity, Segment
from forerun.plan.ops import Activation, Attention, CacheLayer, Mask, RopeCache
from forerun.plan.shapes import PAGE, StateGroup, addresses
from forerun.plan.weights import QuantType

CAPACITY = Capacity(160, 4)


def both(plan, pages=0):
    made = CudaBackend(plan, CAPACITY), ReferenceBackend(plan, CAPACITY)
    for backend in made if pages else ():
        backend.add_pages(pages)
    return made


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def two_groups(head=False):
    """One head of 32 in a window, and then two of 16 that see all and have no rope."""
    f = recorder()
    x = f.embed(weight(noise(TOKENS, 32)))
    x = f.add(x, f.attention(x, x, x, 32, 0.1, f.rope, Mask(40)))
    x = f.add(x, f.attention(x, x, x, 16, 0.1, None))
    return f.finish(f.scale(f.matmul(x, weight(noise(20, 32))), 0.5) if head else x)


def test_groups_have_their_own_pages_and_none_behind_the_window_is_read():
    tokens, pages, found = np.random.default_rng(0).integers(TOKENS, size=2 * PAGE - 2), [2, 0, 1], []
    windows, depth = {0: [-1, 0, 1]}, len(tokens)  # the third page takes the place of the first
    for backend in both(two_groups()):
        backend.add_pages(2, "0123", groups=[0])
        backend.add_pages(3, groups=[1])
        rows = [outputs(backend, text(tokens, 0, pages)._replace(windows={0: [1, 0]}, logits=2))]
        rows.append(outputs(backend, Segment([1, 2, 3, 4], depth, pages, [-1, -1, 1, 2], 4, windows=windows)))
        for group, own in enumerate([windows[0], pages]):
            slots = addresses(own, range(depth, depth + 4))
            backend.copy_slots(slots[1:3], slots[:2], [group])
        rows.append(outputs(backend, text([4], depth + 2, pages)._replace(windows=windows)))
        found.append(np.vstack(rows))
    np.testing.assert_allclose(*found, atol=3e-3)
    assert_same_bits(found[0][-1], found[0][-2])


def test_masks_with_and_without_spans_read_a_layer_that_another_op_wrote():
    f, first = recorder(), CacheLayer(0, 0)
    x, y = (f.embed(weight(noise(TOKENS + i, 32))) for i in range(2))
    f.attention(x, x, x, 32, 0.2, None)
    q = f.append(RopeCache(y, x, x, first, None))
    f.attention(y, y, y, 32, 0.2, None)
    masks = Mask(spans=True), Mask(5, spans=True), Mask(5), Mask(5, spans=True, symmetric=True)
    plan = f.finish(f.concat(*(f.append(Attention(q, first, 0.2, mask)) for mask in masks)))
    plan = replace(
        plan, ops=plan.ops[:2] + plan.ops[4:6] + plan.ops[7:]
    )  # the two writes, and the four reads
    tokens, found = np.random.default_rng(1).integers(TOKENS, size=75).tolist(), []
    for backend in both(plan, 2):
        spans = [(2, 4), (10, 70), (70, 72)]
        found.append(outputs(backend, Segment(tokens, 0, [1, 0], [-1, -1], len(tokens), spans=spans)))
    np.testing.assert_allclose(*found, atol=3e-3)


def test_stand_ins_and_positions_on_three_axes():
    made, reference = both(picture_plan(), 2)
    for batch in [text([1, 2])], picture_batch():  # the second outgrows the room for stand-ins
        made.begin(batch)
        expected = outputs(reference, *batch)
        np.testing.assert_allclose(made.resume(0).whole[: len(expected)], expected, atol=5e-3)


def test_a_layer_that_shares_a_cache_runs_only_the_rows_that_want_logits():
    f = recorder()
    x = f.embed(weight(noise(TOKENS, 32)))
    first = f.attention(x, x, x, 32, 0.2, f.rope, Mask(9))
    plan, tokens = f.finish(f.attention_like(first, f.add(x, first))), list(range(40))
    made, reference = both(plan, 3)
    whole = outputs(made, text(tokens))
    np.testing.assert_allclose(whole, outputs(reference, text(tokens)), atol=3e-3)
    batch = [
        Segment(tokens, 0, [0], [], 18),
        Segment(tokens[:9], 0, [1], [], 0),
        Segment([*tokens[:20], 0, 20], 0, [2], [-1, -1], 1),
    ]
    assert_same_bits(outputs(made, *batch), whole[[*range(22, 40), 20]])


@pytest.mark.parametrize("fault", [np.nan, 1e6])
def test_a_spoilt_latent_reaches_only_the_rows_that_see_it(fault):
    f, table = recorder(), noise(TOKENS, 32)
    table[2, 7] = fault
    q, latents = f.embed(weight(noise(TOKENS, 64))), f.embed(weight(table))
    made, _ = both(f.finish(f.attention(q, latents, None, 32, 0.2, None, Mask(2))), 1)
    spoilt = np.isnan(outputs(made, text(range(5))))
    assert spoilt.all(axis=1).tolist() == spoilt.any(axis=1).tolist() == [False, False, True, True, False]
    assert sum(slab.nbytes for slab in made.groups[0].slabs) == made.cache.shape.page_bytes


def test_small_ops_on_named_inputs_with_no_cache_and_no_logits():
    f = recorder()
    x, y = f.input("x", 96), f.input("y", 96)
    gain, bias, gate, up = map(weight, (noise(24), noise(96), noise(32, 96) / 9, noise(96, 32).T / 9))
    scores = f.slice(x, 3, 8)
    named = {
        **{each.value: f.elementwise(x, each, 30.0) for each in Activation},
        **{f"gated {each.value}": f.gated_matmul(y, gate, up, each) for each in Activation},
        "cap, times and plus": f.elementwise(x, Activation.SOFTCAP, 2.0, times=y, plus=x),
        "heads' norms": f.layer_norm(x, gain, 1e-5),
        "row's norm": f.layer_norm(y, bias, 1e-5, bias),
        "joined": f.concat(scores, f.slice(y, 5, 12, heads=4), x),
        "joined by heads": f.concat(f.slice(y, 5, 12, heads=4), x, heads=4),
        "one number gates": f.elementwise(f.slice(x, 3, 4), Activation.SIGMOID, times=y, plus=x),
        "clamped times": f.gated(f.scale(y, 3), x, Activation.CLAMPED_SWIGLU),
        "norm in groups": f.matmul(f.norm(x, bias, 1e-5, groups=2), gate),
        "by heads": f.matmul(x, weight(noise(96, 32), QuantType.Q8), y, heads=3),
        "routes": f.concat(f.route(scores, 3, False), f.route(scores, 2, True, weight(noise(5)))),
        "sigmoid routes": f.concat(
            f.route(scores, 3, False, sigmoid=True),
            f.route(scores, 2, True, sigmoid=True, groups=5, kept=3),
            f.route(y, 8, True, bias, sigmoid=True, bias=bias, groups=8, kept=3),
        ),
    }
    rows = {"x": 3 * noise(5, 96), "y": noise(96, 5).T + 2}
    rows["x"][0, 3:8] = 1, 2, 2, 0, 2
    batch = [
        Segment([0] * (stop - start), 0, [], [], 0, inputs={k: v[start:stop] for k, v in rows.items()})
        for start, stop in ((0, 2), (2, 5))
    ]
    found, expected = (backend.run(batch) for backend in both(f.finish(**named)))
    assert found.whole.shape[1] == found.top_ids.shape[1] == 0
    assert found.named.keys() == named.keys()
    for name, values in expected.named.items():
        np.testing.assert_allclose(found.named[name][:5], values, 2e-5, 2e-5, err_msg=name)


def test_a_choice_overwrites_its_own_column_of_the_hits():
    segment = text([1, 2, 3])._replace(inputs={HITS: np.float32([[7, 0], [7, 1], [7, 1]])})
    for tolerance, hits in ((1e9, [0, 1, 1]), (-1.0, [0, 0, 0])):
        plan = on_one_device(two_groups(), Speculation(tolerance, 2))
        for backend in both(plan, 1):
            assert backend.run([segment]).named[HITS][:3].T.tolist() == [[7, 7, 7], hits]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokens": []}, "has no tokens"),
        ({"tokens": [1] * 161}, "more rows than the program"),
        ({"tokens": [TOKENS]}, "token id is out of range"),
        ({"start": -1}, "start is out of range"),
        ({"logits": 2}, "rows that it lacks"),
        ({"inputs": {"x": np.zeros((1, 32), np.float32)}}, "inputs must match the plan"),
        ({"parents": [-1] * 105}, "too many nodes"),
        ({"parents": [0]}, "before its child"),
        ({"spans": [(102, 104)]}, "spans lie in order"),
        ({"spans": [(103, 104)], "parents": [-1]}, "spans lie in order"),
        ({"pages": [0]}, "too short"),
        ({"windows": {0: [-1]}}, "too short"),
        ({"pages": [0, 2]}, "page is out of range"),
        ({"pages": [-1, 1]}, "page is out of range"),
        ({"start": 102}, "page is out of range"),
        ({"parents": [-1, -1]}, "page is out of range"),  # a tree's row sees from its position
    ],
)
def test_a_bad_segment_reaches_no_kernel(changes, words):
    sound = Segment([1], PAGE + 39, [0, 1], [], 1, windows={0: [-1, 1]})
    backend, _ = both(two_groups(), 2)
    backend.program.step.prepare([sound])
    with pytest.raises(ValueError, match=words):
        backend.run([sound._replace(**changes)])


@pytest.mark.parametrize("mask", [Mask(), Mask(41), Mask(8, prefix=8)])
def test_a_mask_may_not_see_what_its_group_frees(mask):
    plan = two_groups()
    ops = tuple(replace(op, mask=mask) if isinstance(op, Attention) else op for op in plan.ops)
    with pytest.raises(ValueError, match="sees more than its group keeps"):
        CudaBackend(replace(plan, ops=ops), CAPACITY)


def test_the_trial_reaches_each_shape_of_cache():
    plan = two_groups(head=True)
    assert [op.cache.group for op in trial._first_layers(plan).ops_of(Attention)] == [0, 1]
    assert trial.fault(plan, 64, 1) is None


@pytest.mark.parametrize(("kv", "layout"), [("f16", "tiled"), ("q8-q4", "0132")])
def test_sparse_attention_picks_as_the_reference_does_in_a_text_and_in_a_tree(kv, layout):
    rng, found = np.random.default_rng(0), []
    plan, tokens = sparse_plan(rng, 2, 3, 32, 3, 12, kv), rng.integers(0, TOKENS, 68).tolist()
    for backend in both(plan):
        backend.add_pages(3, layout)
        backend.run([text(tokens[:62], 0, [1, 0])._replace(logits=0)])
        tree = Segment([7, *tokens[62:]], 62, [1, 0], [-1, -1, 1, 2, 3, 4, 5], 7)
        for batch in ([text(tokens[:4], 0, [2]), tree], [text(tokens[62:], 62, [1, 0])]):
            out, rows = backend.run(batch), sum(len(x.tokens) for x in batch)
            found.append(np.hstack([out.whole[:rows], out.named["picks"][:rows]]))
    in_tree, in_text, truth, _ = found
    assert_same_bits(in_tree[5:], in_text)
    np.testing.assert_allclose(in_tree, truth, atol=0.02)


def test_a_long_convolution_beside_a_recurrent_layer_follows_a_tree():
    f, found = recorder(), []
    x = f.embed(weight(noise(TOKENS, 32)))
    x = f.short_convolution(f.recurrent_layer(StateGroup(1, 1, 1, 0, 32, 2)), x, weight(noise(64)))
    for backend in both(f.finish(f.convolution(f.concat(x, x), weight(noise(64 * 13))))):
        backend.add_states(1)
        backend.run([Segment(list(range(17)), 0, [], [-1, -1, 1], 0, 0)])
        backend.accept(0, [1, 2])
        found.append(outputs(backend, Segment([5, 6], 16, [], [], 2, 0)))
    np.testing.assert_allclose(*found, atol=1e-4)
