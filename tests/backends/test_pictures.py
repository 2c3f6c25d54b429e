"""What pictures need of a backend: stand-ins, positions on three axes, clamps, and steps in slices."""

import math
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from plans import (
    ISAS,
    TOKENS,
    assert_same_bits,
    attention_plan,
    backend,
    on_every_isa,
    on_reference,
    outputs,
    picture_batch,
    picture_plan,
    recorder,
    text,
    weight,
)
from transformers import Gemma3TextConfig, Gemma4TextConfig
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.gemma4 import modeling_gemma4

from forerun.backends.cpu import CpuBackend
from forerun.mesh.messages import batch_as_message, batch_from, pack, unpack
from forerun.plan.batch import Capacity, Segment
from forerun.plan.ops import Mask
from forerun.plan.shapes import PAGE, pages_for

EVERY = [*ISAS, "reference"]
BOTH = [ISAS[0], "reference"]


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("isa", BOTH)
def test_a_stand_in_replaces_the_scaled_embedding_and_its_later_parts_are_added(isa):
    f, table, other, given = recorder(), noise(TOKENS, 32), noise(TOKENS + 1, 32), noise(3, 96)
    x = f.stand_in(f.embed(weight(table), 4.0))
    own = f.embed(weight(other), stand_in_token=7)
    plan = f.finish(f.concat(f.stand_in(f.scale(x, 2.0), 2), own))
    first = Segment([1, 2, 3, 4, 5], 10, [], [], 4, stand_ins=[(11, given[:2]), (14, given[2:])])
    found = outputs(backend(plan, isa, pages=0), text([9]), first)

    expected = np.hstack([8 * table[[9, 2, 3, 4, 5]], other[[9, 7, 7, 4, 7]]])
    expected[[1, 2, 4], :32] = 2 * given[:, :32] + given[:, 64:]
    assert plan.stand_in_width == 96
    assert_same_bits(found, expected)


@pytest.mark.parametrize("isa", BOTH)
@pytest.mark.parametrize("axes", [(0, 1, 2) * 4, (0,) * 2 + (1,) * 5 + (2,) * 5], ids=["mixed", "sections"])
def test_each_frequency_turns_by_the_position_on_its_own_axis(isa, axes):
    f, tables = recorder(32), noise(3, 20, 32)
    rope = replace(f.rope, frequencies=f.rope.frequencies[:12], axes=axes)
    plan = f.finish(f.attend(*(f.embed(weight(x)) for x in tables), 0.2, rope=rope))
    positions = np.random.default_rng(0).integers(300, size=(20, 3), dtype=np.int32)
    found = outputs(backend(plan, isa), text(range(20))._replace(positions=positions))

    turns = np.exp(1j * positions[:, axes] * rope.frequencies)
    pairs = (tables[:2, :, :12] + 1j * tables[:2, :, 12:24]) * turns
    tables[:2, :, :24] = np.concatenate([pairs.real, pairs.imag], axis=-1)
    attend = torch.nn.functional.scaled_dot_product_attention
    np.testing.assert_allclose(found, attend(*torch.from_numpy(tables), is_causal=True, scale=0.2), atol=3e-3)


def test_pictures_match_the_reference_with_the_same_bits_on_every_set_and_thread_count():
    found = [
        outputs(backend(picture_plan(), isa, threads=i + 1), *picture_batch()) for i, isa in enumerate(EVERY)
    ]
    np.testing.assert_allclose(found[0], found[-1], atol=3e-3)
    for other in found[1:-1]:
        assert_same_bits(other, found[0])


@pytest.mark.parametrize("isa", BOTH)
def test_a_shift_moves_a_trees_rows_as_it_moves_text(isa):
    made, prompt = backend(picture_plan(), isa), picture_batch()[0]
    made.run([prompt])
    start, pages = len(prompt.tokens), prompt.pages
    places = np.repeat(np.arange(start - 5, start - 2, dtype=np.int32), 3).reshape(3, 3)
    as_text = outputs(made, text([1, 2, 3], start, pages)._replace(positions=places))
    as_tree = outputs(made, Segment([1, 9, 2, 9, 3], start, pages, [-1, -1, 1, 1], 5, shift=-5))
    assert_same_bits(as_tree[[0, 2, 4]], as_text)
    assert not np.allclose(outputs(made, text([1, 2, 3], start, pages)), as_text, atol=1e-3)


@pytest.mark.parametrize("isa", BOTH)
@pytest.mark.parametrize("kind", ["full_attention", "sliding_attention"])
@pytest.mark.parametrize("gemma", [3, 4])
def test_spans_are_gemmas_masks_in_transformers(isa, kind, gemma):
    """One picture is longer than the window, and one is shorter."""
    spans, blocks = [(14, 44), (50, 55)], torch.full((1, 60), -1)
    for number, (first, end) in enumerate(spans):
        blocks[0, first:end] = number
    module, config = (
        (modeling_gemma3, Gemma3TextConfig) if gemma == 3 else (modeling_gemma4, Gemma4TextConfig)
    )
    masks = module.create_masks_for_vision_model(
        config(sliding_window=8, attn_implementation="eager"), torch.zeros(1, 60, 1), None, None, None, blocks
    )

    f, tables, slides = recorder(), noise(3, 60, 32).astype(np.float16), kind == "sliding_attention"
    mask = Mask(8 if slides else None, spans=slides or gemma == 3)
    made = backend(f.finish(f.attention(*(f.embed(weight(x)) for x in tables), 32, 0.2, None, mask)), isa)
    found = [outputs(made, text(range(10))), outputs(made, text(range(10, 60), 10)._replace(spans=spans))]
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(*torch.from_numpy(tables).float(), attn_mask=masks[kind][0, 0], scale=0.2)
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)


@pytest.mark.parametrize(("low", "high"), [(-0.5, 1.25), (-math.inf, 0.0), (0.25, math.inf)])
def test_a_clamp_is_numpys_and_keeps_a_nan(low, high):
    f, table = recorder(), noise(4, 32)
    table[3, 5] = np.nan
    plan = f.finish(f.clamp(f.embed(weight(table)), low, high))
    for found in on_every_isa(plan, 4), on_reference(plan, 4):
        np.testing.assert_array_equal(found, np.clip(table, low, high))


@pytest.mark.parametrize("isa", BOTH)
def test_a_step_in_slices_has_the_bits_of_a_whole_one_whatever_runs_between(isa):
    made, batch = backend(picture_plan(), isa), picture_batch()
    other = made.companion(picture_plan(), Capacity(8, 1), own_cache=True)
    other.add_pages(1)
    expected = outputs(made, *batch)
    made.begin([text([1, 2])])
    assert made.resume(0) is None  # and this step is dropped

    made.begin(batch)
    slices = 1
    while (found := made.resume(0)) is None:
        other.run([text([3, 4])])
        slices += 1
    assert slices > 8
    assert_same_bits(found.whole[: len(expected)], expected)
    with pytest.raises(ValueError, match="no step has begun"):
        made.resume(0)
    made.begin(batch)
    assert made.resume(math.inf) is not None


@pytest.mark.parametrize("threads", [1, 3])
def test_a_slice_may_end_inside_a_long_matmul_or_attention(threads):
    f, rows = recorder(), 1200
    x = f.matmul(f.input("x", 128), weight(noise(128, 128) / 12))
    plan = f.finish(out=f.attention(x, x, x, 64, 0.1, None, Mask(spans=True)))
    made = CpuBackend(plan, Capacity(rows, 1), threads)
    made.add_pages(pages_for(rows))
    segment = text([0] * rows)._replace(logits=0, spans=[(0, rows)])
    expected = made.run([segment._replace(inputs={"x": noise(rows, 128)})]).named["out"].copy()
    made.run([segment._replace(inputs={"x": np.zeros((rows, 128), np.float32)})])

    made.begin([segment._replace(inputs={"x": noise(rows, 128)})])
    slices = 1
    while (found := made.resume(0)) is None:
        slices += 1
    assert slices >= 2 * len(plan.ops)
    assert_same_bits(found.named["out"], expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep what discarded memory held")
@pytest.mark.parametrize("layout", ["tiled", "0213", "3120"])
def test_discarding_a_page_spares_its_neighbours(layout):
    made = backend(attention_plan(np.random.default_rng(0), 3, 1, 32), ISAS[0], pages=0)
    made.add_pages(3, layout)
    made.run([text(np.arange(3 * PAGE) % TOKENS, pages=[0, 1, 2])])
    before = [made.read_page(0, page, PAGE) for page in range(3)]
    made.discard_pages([1])
    kept = [np.array_equal(made.read_page(0, page, PAGE), before[page]) for page in range(3)]
    assert kept[0] == kept[2] is True
    if mmap.PAGESIZE == 4096:
        assert kept[1] == (layout == "3120")  # there a page's numbers lie among the others'


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"stand_ins": [(0, noise(1, 32))]}, "must match the plan"),
        ({"stand_ins": [(2, noise(2, 64))]}, "among a trunk's rows"),
        ({"stand_ins": [(1, noise(1, 64)), (0, noise(1, 64))]}, "in order"),
        ({"stand_ins": [(2, noise(1, 64))], "parents": [-1]}, "among a trunk's rows"),
        ({"positions": np.zeros((2, 3), np.int32)}, "three positions for each row"),
        ({"shift": -1}, "negative"),
    ],
)
def test_a_wrong_segment_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        backend(picture_plan(), ISAS[0]).run([text([1, 2, 3])._replace(**fields)])


def test_a_second_rank_is_sent_the_pictures():
    made, batch = backend(picture_plan(), ISAS[0]), picture_batch()
    received = batch_from(*unpack(pack(*batch_as_message(batch))))
    assert_same_bits(outputs(made, *received), outputs(made, *batch))


def test_a_step_may_have_the_patches_of_a_large_picture():
    f, rows, table = recorder(), 16384, noise(TOKENS, 32)
    x = f.embed(weight(table))
    x = f.matmul(x, weight(np.eye(32)))
    made = CpuBackend(
        f.finish(out=f.attention(x, x, x, 32, 0.2, None, Mask(1, spans=True, symmetric=True))),
        Capacity(rows, 1),
        2,
    )
    made.add_pages(pages_for(rows))
    tokens = np.arange(rows) % TOKENS
    found = made.run([Segment(tokens.tolist(), 0, [*range(pages_for(rows))], [], 0, spans=[(0, rows)])])
    np.testing.assert_array_equal(found.named["out"], table[tokens].astype(np.float16))
