import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import (
    ISAS,
    POISON,
    TOKENS,
    assert_same_bits,
    attention_plan,
    backend,
    outputs,
    path_to,
    random_tree,
    recorder,
    text,
    weight,
)

from forerun import ForerunError
from forerun.options import Switches
from forerun.plan.batch import Segment
from forerun.plan.shapes import PAGE

PAGES = 20
Q4_0 = gguf.GGMLQuantizationType.Q4_0

depths = st.sampled_from([0, 1, 30, 57, 63, 64, 65, 127, 128, 500, 511, 512, 513, 1020])
kv_types = pytest.mark.parametrize("kv", ["f16", "q8", "q4"])


def filled(plan, isa, tokens, pages, **options):
    """A backend whose pages hold NaN, except for `tokens` at the start of `pages`."""
    made = backend(plan, isa, pages=PAGES, **options)
    made.run([text([POISON])._replace(logits=0)])
    made.copy_slots([0] * PAGES * PAGE, list(range(PAGES * PAGE)))
    for start in range(0, len(tokens), 200):
        made.run([text(tokens[start : start + 200], start, pages)._replace(logits=0)])
    return made


@kv_types
@pytest.mark.parametrize("isa", ISAS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    depth=depths,
    nodes=st.sampled_from([2, 9, 20, 150]),
    window=st.sampled_from([None, 3, 70]),
)
def test_a_tree_row_has_the_bits_of_its_path_as_plain_text(isa, kv, seed, depth, nodes, window):
    rng = np.random.default_rng(seed)
    plan, pages = attention_plan(rng, 2, 2, 16 if kv == "f16" else 32, kv, window), list(range(PAGES))
    made = filled(plan, isa, rng.integers(TOKENS, size=depth), pages)
    tokens, parents = rng.integers(TOKENS, size=nodes).tolist(), random_tree(rng, nodes)
    if nodes == 150:  # a branch that spans whole tiles
        parents = [max(node - 2, -1) for node in range(nodes)]
    at_once = outputs(made, Segment(tokens, depth, pages, parents, nodes))

    cut = int(rng.integers(1, nodes))  # a drafter grows its tree over several passes
    made.run([Segment(tokens[:cut], depth, pages, parents[:cut], 0)])
    assert_same_bits(
        outputs(made, Segment(tokens[cut:], depth + cut, pages, parents, nodes - cut)), at_once[cut:]
    )

    for leaf in set(range(nodes)) - set(parents):
        path = path_to(leaf, parents)
        singly = [outputs(made, text([tokens[node]], depth + i, pages)) for i, node in enumerate(path)]
        assert_same_bits(np.concatenate(singly), at_once[path])


@kv_types
@pytest.mark.parametrize("isa", [*ISAS, "reference"])
def test_a_path_copied_into_place_serves_as_plain_text(isa, kv):
    rng = np.random.default_rng(0)
    plan, pages = attention_plan(rng, 2, 1, 32, kv), list(range(PAGES))
    before = rng.integers(TOKENS, size=62).tolist()
    made = filled(plan, isa, before, pages)
    made.run([Segment([POISON, 5, POISON, 6], 62, pages, [-1, -1, 0, 1], 0)])
    made.copy_slots([63, 65], [62, 63])
    plain = filled(plan, isa, [*before, 5, 6], pages)
    assert_same_bits(outputs(made, text([7], 64)), outputs(plain, text([7], 64)))


@kv_types
@pytest.mark.parametrize("isa", [*ISAS, "reference"])
@pytest.mark.parametrize(
    ("side", "fault"), [("key", np.nan), ("value", np.nan), ("value", np.inf), ("value", 1e30)]
)
def test_a_key_or_value_that_is_not_finite_is_never_hidden(isa, kv, fault, side):
    rows = np.random.default_rng(0).standard_normal((3, 32))
    faulty = rows.copy()
    faulty[1, 5] = fault
    f = recorder(32, kv=kv)
    tables = (rows, faulty, rows) if side == "key" else (rows, rows, faulty)
    result = outputs(
        backend(f.finish(f.attend(*map(f.embed, map(weight, tables)), 0.1)), isa), text([0, 1, 2])
    )
    assert np.isfinite(result[0]).all()
    assert not np.isfinite(result[2]).all()


@pytest.mark.parametrize("kv", ["q8", "q4"])
@pytest.mark.parametrize("isa", [*ISAS, "reference"])
def test_heads_of_zeros_give_zeros(isa, kv):
    f = recorder(32, kv=kv)
    x = f.embed(weight(np.zeros((2, 32))))
    assert not outputs(backend(f.finish(f.attend(x, x, x, 1.0)), isa), text([0, 1])).any()


def test_q4_keys_stay_usable_beside_an_outlier_channel():
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 200, 128))
    k[:, [63, 127]] += 20  # unrotated, their groups' other channels would all round to zero
    q[:, [63, 127]] = 0

    def result(kv, keys):
        f = recorder(128, kv=kv)
        plan = f.finish(f.attend(*(f.embed(weight(x)) for x in (q, keys, v)), 128**-0.5))
        return outputs(backend(plan, ISAS[0]), text(range(200)))[100:]

    unrotated = gguf.dequantize(gguf.quantize(k.astype(np.float32), Q4_0), Q4_0)
    exact = result("f16", k)
    assert np.linalg.norm(result("q4-f16", k) - exact) < 0.6 * np.linalg.norm(
        result("f16", unrotated) - exact
    )


def test_a_head_size_that_cannot_be_quantized_is_refused_with_what_is_valid():
    with pytest.raises(ForerunError, match=r"kv=f16-q4 needs .* multiple of 32.* 80.*valid.* f16"):
        attention_plan(np.random.default_rng(0), 2, 1, 80, "f16-q4")


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("kv_heads", "head_size", "threads"), [(4, 64, 1), (11, 128, 1), (19, 64, 2)])
def test_heads_that_are_read_four_at_once_have_the_bits_of_one_at_a_time(isa, kv_heads, head_size, threads):
    rng = np.random.default_rng(0)
    made = backend(attention_plan(rng, kv_heads, 1, head_size), isa, threads=threads, pages=10)
    made.run([text(range(TOKENS))._replace(logits=0)])
    made.copy_slots(rng.integers(TOKENS, size=590).tolist(), list(range(TOKENS, TOKENS + 590)))
    for start in (639, 600, 511, 64, 63):
        made.configure("0213", Switches())
        expected = outputs(made, text([3], start))
        made.configure("0123", Switches())
        assert_same_bits(outputs(made, text([3], start)), expected)


@pytest.mark.parametrize("kv", ["f16", "q4"])
@pytest.mark.parametrize("compute", ["0123", "0213"])
def test_shares_of_several_spans_each_have_the_bits_of_one_thread(kv, compute):
    rng = np.random.default_rng(0)
    plan, held = attention_plan(rng, 2, 2, 32, kv), rng.integers(TOKENS, size=7 * PAGE).tolist()
    deep = Segment([1, 2, 3], 400 * PAGE, [*rng.integers(1, 8, size=400).tolist(), 0], [-1, 0, 0], 3)
    found = []
    for isa, threads in [("reference", 1), (ISAS[0], 1), (ISAS[0], 2), (ISAS[0], 3)]:
        made = backend(plan, isa, threads=threads, pages=8)
        made.run([text(range(TOKENS))._replace(logits=0)])
        made.copy_slots(held, list(range(PAGE, 8 * PAGE)))
        if isa != "reference":
            made.configure(compute, Switches())
        found.append(outputs(made, deep))
    expected, alone, *shared = found
    np.testing.assert_allclose(alone, expected, atol=1e-3)
    for each in shared:
        assert_same_bits(each, alone)


def layered(windows, kv_heads=1):
    f = recorder(32)
    x = f.embed(weight(np.random.default_rng(0).standard_normal((2, 32 * kv_heads))))
    for window in windows:
        x = f.attend(x, x, x, 0.1, window)
    return f.finish(x)


def counts(made, *batch):
    made.run(batch)
    return dict(zip(("scans", "fix_ups", "tiles"), made._program.counts(), strict=True))


def test_layers_with_one_window_share_a_scan_unless_that_is_switched_off():
    made = backend(layered([None, 100, None, 100, None]), ISAS[0])
    assert counts(made, text([0], 200))["scans"] == 2
    made.configure("0213", Switches(scan_once=False))
    assert counts(made, text([0], 200))["scans"] == 5


def test_only_live_tiles_are_listed():
    batch = text([0], 2000, list(range(32))), text([0], 70, [32, 33])
    assert counts(backend(layered([None]), ISAS[0], pages=200), *batch)["tiles"] == 32 + 2
    assert counts(backend(layered([100]), ISAS[0], pages=200), *batch)["tiles"] == 3 + 2


def test_outputs_stay_whole_where_their_partials_would_take_too_much_memory():
    plan = attention_plan(np.random.default_rng(0), 1, 48, 512, "q4")
    made = backend(plan, ISAS[0], threads=16, pages=1)
    few, many = (Segment([0] * rows, 128 * PAGE - rows, [0] * 128, [], 1) for rows in (2, 32))
    assert counts(made, few)["fix_ups"] == 2
    assert counts(made, many)["fix_ups"] == 0


def test_threads_share_a_deep_head_and_aligned_cuts_avoid_fix_ups_where_they_can():
    deep = text([0], 4000)
    assert counts(backend(layered([None]), ISAS[0], pages=64), deep)["fix_ups"] == 1
    assert counts(backend(layered([None]), ISAS[0], pages=64, threads=1), deep)["fix_ups"] == 0
    many = backend(layered([None], kv_heads=21), ISAS[0], pages=64)
    assert counts(many, deep)["fix_ups"] == 0
    many.configure("0213", Switches(alignment=False))
    assert counts(many, deep)["fix_ups"] > 0
