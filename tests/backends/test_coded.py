"""The forms that are computed in only as a file stores them, on seeded random blocks."""

import gguf
import numpy as np
import pytest
from plans import (
    CODED,
    ISAS,
    WRITABLE,
    assert_same_bits,
    backend,
    on_every_isa,
    on_reference,
    outputs,
    random_weight,
    recorder,
    stored_weight,
    text,
    weight,
    with_scales,
)

from forerun import _native
from forerun.backends.cpu.backend import CpuBackend
from forerun.plan.batch import Capacity
from forerun.plan.ops import Activation
from forerun.plan.shapes import PAGE
from forerun.plan.weights import QuantType, decode, split, ternary

IN_PACKAGE = [form for form in CODED if form.name in gguf.GGMLQuantizationType.__members__]
WITH_CODEBOOK = [form for form in CODED if form.codebook]


def product(x, matrix):
    f = recorder()
    return f.finish(f.matmul(f.embed(weight(x)), matrix))


def lookup(table):
    f = recorder()
    return f.finish(f.embed(table))


@pytest.mark.parametrize("form", [form for form in IN_PACKAGE if form is not QuantType.Q2_0])
def test_blocks_decode_exactly_as_the_gguf_package_does(form):
    matrix = random_weight(np.random.default_rng(0), 8, 512, form)
    expected = gguf.dequantize(matrix.read(0, 8), gguf.GGMLQuantizationType[form.name])
    assert_same_bits(matrix.floats(), expected)


@pytest.mark.parametrize("form", [QuantType.Q2_0, QuantType.PQ2_0])
def test_two_bit_codes_follow_their_scale_lowest_first(form):
    raw = np.frombuffer(
        np.float16(0.5).tobytes() + bytes([0b11100100, 0b00000001] * (form.block // 8)), np.uint8
    )
    assert decode(raw[None], form)[0].tolist() == [-0.5, 0, 0.5, 1, 0, -0.5, -0.5, -0.5] * (form.block // 8)


def test_ptq1_0_holds_five_trits_a_byte_in_runs_of_16_and_8_then_four_in_a_run_of_2():
    trits = np.random.default_rng(0).integers(0, 3, 128)
    runs = trits[:80].reshape(5, 16), trits[80:120].reshape(5, 8), trits[120:].reshape(4, 2)
    numbers = np.concatenate([3 ** np.arange(4, 4 - len(run), -1) @ run for run in runs])
    raw = np.ceil(numbers * 256 / 243).astype(np.uint8).tobytes() + np.float16(3).tobytes()
    np.testing.assert_array_equal(
        decode(np.frombuffer(raw, np.uint8)[None], QuantType.PTQ1_0)[0], 3 * (trits - 1)
    )


@pytest.mark.filterwarnings("ignore:overflow")
def test_mxfp4_keeps_every_exponent():
    raw = np.random.default_rng(0).integers(0, 256, (256, 17), np.uint8)
    raw[:, 0] = np.arange(256)
    table, expected = (
        stored_weight(raw, QuantType.MXFP4),
        gguf.dequantize(raw, gguf.GGMLQuantizationType.MXFP4),
    )
    assert_same_bits(table.floats(), expected)
    assert_same_bits(on_every_isa(lookup(table), 256), expected)


@pytest.mark.parametrize("form", CODED)
def test_an_embedding_gives_back_exactly_what_was_stored(form):
    table = random_weight(np.random.default_rng(1), 37, 3 * form.block, form)
    assert_same_bits(on_every_isa(lookup(table), 37), table.floats())


@pytest.mark.parametrize(
    ("stored", "form"),
    [(QuantType.BF16, QuantType.Q5_0), (QuantType.Q4_K, QuantType.Q5_0), (QuantType.Q6_K, QuantType.Q6_K)],
)
def test_a_row_longer_than_is_packed_at_once_stays_whole(stored, form):
    plan = lookup(random_weight(np.random.default_rng(2), 3, 2048 + 512, stored, form))
    np.testing.assert_array_equal(on_every_isa(plan, 3), on_reference(plan, 3))


@pytest.mark.exhaustive
@pytest.mark.parametrize("stored", CODED)
def test_converting_rounds_exactly_as_the_gguf_package_does(stored):
    for form in WRITABLE:
        plan = lookup(random_weight(np.random.default_rng(2), 5, 2 * stored.block, stored, form))
        np.testing.assert_array_equal(on_every_isa(plan, 5), on_reference(plan, 5))


@pytest.mark.parametrize("form", CODED)
@pytest.mark.parametrize(("rows", "width", "blocks"), [(1, 8, 1), (19, 70, 3)])
def test_matmul_matches_the_reference(form, rows, width, blocks):
    rng, columns = np.random.default_rng(3), blocks * form.block
    x = rng.standard_t(3, (rows, columns)) * 10 ** rng.uniform(-2, 2, (rows, 1))
    plan = product(x, random_weight(rng, width, columns, form))
    expected = on_reference(plan, rows)
    scale = np.abs(expected).max(axis=1, keepdims=True)
    np.testing.assert_allclose(on_every_isa(plan, rows) / scale, expected / scale, atol=3e-6, rtol=0)


@pytest.mark.parametrize("form", [form for form in CODED if not form.codebook])
def test_the_largest_integers_do_not_saturate(form):
    blocks = np.repeat(np.arange(256, dtype=np.uint8)[:, None], form.nbytes(form.block), axis=1)
    if form is QuantType.Q6_K:  # the largest sub-scales, with the largest codes
        blocks[:, 192:208] = 0x80
    matrix = stored_weight(with_scales(blocks, form, 1), form)
    parts = split(matrix.read(0, 256), form)
    assert not parts.codes[0].any()
    assert (parts.codes[255] >= max(len(parts.levels) - 2, 2)).all()
    signs = np.array([[1] * 4, [-1] * 4, [1, -1, 1, -1], [1, 1, -1, -1], [-1, -1, 1, 1]])
    x = 127.0 * np.tile(signs, form.block // 4)
    np.testing.assert_allclose(on_every_isa(product(x, matrix), 5), x @ matrix.floats().T, rtol=1e-6)


@pytest.mark.parametrize("form", WITH_CODEBOOK)
def test_every_entry_of_a_codebook_is_multiplied_exactly(form):
    """Each row has a twin among the inputs, with its signs, so that its sums are as large as they can be."""
    raw = np.random.default_rng(6).integers(0, 256, (2048, form.nbytes(256)), np.uint8)
    raw[:256] = np.arange(256)[:, None]  # so that one entry fills a run
    raw = with_scales(raw, form, 1)
    assert len(np.unique(split(raw, form).indices)) == len(form.codebook.entries)
    values = gguf.dequantize(raw, gguf.GGMLQuantizationType[form.name]).astype(np.float64)
    x = 127 * np.sign(values[:256])
    for rows in (1, 256):
        got = on_every_isa(product(x, stored_weight(raw, form)), rows)
        assert_same_bits(got, (x[:rows] @ values.T + 0.0).astype(np.float32))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("form", [QuantType.MXFP4, *WITH_CODEBOOK])
def test_memory_is_within_a_quarter_of_the_file_and_as_the_budget_counts_it(isa, form):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[form.name]]
    weights, count = _native.Weights(isa), 2048 * 2048
    if form.codebook:
        weights.set_codebook(_native.Form[form.name], form.codebook.grid.reshape(-1))
    weights.add(_native.Form[form.name], 2048, 2048)
    assert weights.size <= 1.25 * count // block * size
    assert 0 <= weights.size - count * form.bits / 8 < 24 << 10


@pytest.mark.parametrize(
    "names", [("IQ2_XS", "IQ2_XS", "IQ3_S"), ("IQ1_S", "IQ3_XXS", "IQ2_S"), ("IQ2_XXS", "IQ1_M", "IQ3_XXS")]
)
def test_an_expert_gives_the_bits_of_its_own_matrices(names):
    """Expert 0 has one row, and expert 1 the others."""
    rng = np.random.default_rng(7)
    x, chosen = rng.standard_normal((12, 256)), np.arange(12) != 5
    x[:, 0], x[:, 1] = ~chosen, chosen
    gates, ups, downs = (
        tuple(random_weight(rng, 256, 256, QuantType[name], size=0.1) for _ in range(2)) for name in names
    )
    f = recorder()
    rows = f.embed(weight(x))
    mixed = f.experts(rows, f.route(f.slice(rows, 0, 2), 1, True), gates, ups, downs, Activation.SILU)
    dense = [f.matmul(f.gated_matmul(rows, gates[i], ups[i], Activation.SILU), downs[i]) for i in range(2)]
    found, first, second = np.hsplit(on_every_isa(f.finish(f.concat(mixed, *dense)), 12), 3)
    assert_same_bits(found.copy(), np.where(chosen[:, None], second, first))


def test_more_rows_than_share_one_lookup_have_the_bits_of_fewer(monkeypatch):
    rng = np.random.default_rng(8)
    plan = product(rng.standard_normal((7, 512)), random_weight(rng, 20, 512, QuantType.IQ2_XS))
    tokens = np.arange(300) % 7
    for isa in ISAS:
        monkeypatch.setenv("FORERUN_ISA", isa)
        made = CpuBackend(plan, Capacity(300, 1), threads=1)
        made.add_pages(300 // PAGE + 1)
        assert_same_bits(outputs(made, text(tokens)), outputs(made, text(range(7)))[tokens])


def test_a_codebook_comes_first_whole_and_once():
    weights, form = _native.Weights(ISAS[0]), _native.Form["IQ2_XXS"]
    with pytest.raises(ValueError, match="needs its codebook"):
        weights.add(form, 1, 256)
    with pytest.raises(ValueError, match="needs its codebook"):
        weights.pack(weights.add(_native.Form.F32, 1, 256), 0, form, np.zeros(66, np.uint8))
    with pytest.raises(ValueError, match="an entry for each index"):
        weights.set_codebook(form, np.zeros(255 * 8, np.uint8))
    weights.set_codebook(form, np.zeros(256 * 8, np.uint8))
    for refused in (form, _native.Form.F32):
        with pytest.raises(ValueError, match="takes no codebook, or has it"):
            weights.set_codebook(refused, np.zeros(256 * 8, np.uint8))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("form", CODED)
def test_a_row_has_the_same_bits_in_any_tile_and_keeps_a_nan_to_itself(isa, form):
    rng = np.random.default_rng(4)
    x = rng.standard_normal((17, 2 * form.block))
    x[1, -3], x[2, 5] = np.nan, np.inf
    made = backend(product(x, random_weight(rng, 20, 2 * form.block, form)), isa, threads=1)
    alone = np.concatenate([outputs(made, text([row])) for row in range(17)])
    finite = np.isfinite(x).all(axis=1)
    assert (np.isfinite(alone) == finite[:, None]).all()
    for rows in (*range(2, 10), 17):
        assert_same_bits(outputs(made, text(range(rows)))[finite[:rows]], alone[:rows][finite[:rows]])


@pytest.mark.parametrize(
    ("columns", "scale", "bits"),
    [
        (256, 0.375, 2.125),
        (192, 0.375, 2.25),
        (256, 0.1, 2.25),
        (192, 1e-9, 2.5),
        (64, 1e9, 2.5),
        (96, 0.1, 32),
    ],
)
def test_a_ternary_matrix_keeps_its_one_scale_exactly(columns, scale, bits):
    trits = np.random.default_rng(5).integers(-1, 2, (6, columns), np.int8)
    matrix = ternary("test", trits.shape, lambda start, stop: trits[start:stop], scale)
    np.testing.assert_array_equal(on_every_isa(lookup(matrix), 6), trits * np.float32(scale))
    assert 8 * matrix.nbytes == bits * trits.size


def test_a_backend_cannot_convert_to_a_coded_form():
    with pytest.raises(ValueError, match="cannot be packed"):
        backend(lookup(weight(np.ones((2, 256)), QuantType.F32, QuantType.Q4_K)), ISAS[0])
