"""GGUF files whose matrices are seeded random blocks of every type."""

import itertools
from dataclasses import replace

import gguf
import numpy as np
import pytest
import tiny
from plans import CODED, ISAS, random_weight

from forerun import LLM, ForerunError, SamplingParams
from forerun.load import choose_forms
from forerun.load.forms import no_larger
from forerun.load.gguf_file import read_gguf
from forerun.models import open_checkpoint
from forerun.plan.weights import QuantType

Type = gguf.GGMLQuantizationType
NAMES = [form.name for form in CODED if form.name in Type.__members__]
NUMBERS = {QuantType[name]: Type[name] for name in NAMES} | {
    QuantType.Q2_0: 42,
    QuantType.PQ2_0: 142,
    QuantType.PTQ1_0: 143,
}
PROMPT = [5, 6, 7, 8, 9] * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "head_dim": 64}
    return tiny.write_folder(tmp_path_factory.mktemp("wide"), **sizes)


def retyped(folder, path, encode):
    """Writes F32, then gives each matrix the type number and the bytes that `encode` returns for it."""
    reader = gguf.GGUFReader(tiny.write_gguf(folder, path, "F32"), "r+")
    offset = 0
    for tensor in reader.tensors:
        raw = np.array(tensor.data)
        if raw.ndim == 2:
            tensor.field.parts[4][0], raw = encode(raw)
        tensor.field.parts[5][0] = offset
        reader.data[reader.data_offset + offset :][: raw.nbytes] = raw.ravel().view(np.uint8)
        offset += raw.nbytes + -raw.nbytes % 32
    reader.data.flush()
    return path


@pytest.fixture(scope="module")
def mixed(folder):
    rng, forms, written = np.random.default_rng(0), itertools.cycle(NUMBERS), []

    def encode(values):
        written.append(random_weight(rng, *values.shape, next(forms), size=0.06))
        return NUMBERS[written[-1].stored], written[-1].read(0, len(values))

    return retyped(folder, folder / "mixed.gguf", encode), written


def test_every_type_is_read_as_it_was_written(mixed):
    path, written = mixed
    read = [entry.weight("") for entry in read_gguf(path)[1] if len(entry.shape) == 2]
    assert {weight.form for weight in read} == set(NUMBERS)
    for got, expected in zip(read, written, strict=True):
        np.testing.assert_array_equal(got.floats(), expected.floats())
    assert choose_forms(open_checkpoint(path), "auto")[1].endswith(", as stored")


def test_every_type_gives_the_same_bits_however_it_is_run(mixed, monkeypatch):
    def run(**options):
        out = LLM(mixed[0], **options).generate(
            PROMPT, SamplingParams(max_tokens=12, seed=1, logprobs=2, ignore_eos=True)
        )
        return out.token_ids, [entry.top for entry in out.logprobs]

    expected = run(device="cpu", threads=1, draft="off")
    for isa in ISAS:
        monkeypatch.setenv("FORERUN_ISA", isa)
        assert run(device="cpu", threads=2, draft="recycle", draft_rows=4, prefill_chunk=16) == expected


@pytest.mark.parametrize("weights", ["auto", "bf16", "q8", "q4"])
def test_a_file_of_every_type_scores_as_the_reference_does(mixed, weights):
    got, expected = (
        LLM(mixed[0], weights=weights, device=d, draft="off").score(PROMPT[:6]) for d in ("cpu", "reference")
    )
    np.testing.assert_allclose(got, expected, atol=0.05)


def test_a_weight_is_converted_only_if_that_shrinks_it(mixed):
    shrunk = {
        weight.stored for weight in mixed[1] if no_larger(weight, QuantType.Q4).form is not weight.stored
    }
    assert shrunk == {
        QuantType.Q4_1,
        QuantType.Q5_0,
        QuantType.Q5_1,
        QuantType.Q4_K,
        QuantType.Q5_K,
        QuantType.Q6_K,
    }


def test_auto_leaves_a_quantized_matrix_alone_in_any_container(mixed):
    checkpoint = replace(open_checkpoint(mixed[0]), format="safetensors")
    assert all(
        weight.form is weight.stored for weight in choose_forms(checkpoint, "auto")[0].tensors.values()
    )


def test_another_type_is_read_through_q8_with_a_notice(folder, tmp_path):
    rng, values = np.random.default_rng(1), []

    def encode(matrix):
        raw = rng.integers(0, 64, (len(matrix), 4 * gguf.GGML_QUANT_SIZES[Type.NVFP4][1]), np.uint8)
        values.append(gguf.dequantize(raw, Type.NVFP4))
        return Type.NVFP4, raw

    path = retyped(folder, tmp_path / "m.gguf", encode)
    first = next(entry.weight("") for entry in read_gguf(path)[1] if len(entry.shape) == 2)
    np.testing.assert_array_equal(first.read(3, 9), gguf.quantize(values[0][3:9], Type.Q8_0))
    assert "nvfp4 read through q8" in choose_forms(open_checkpoint(path), "auto")[1]


@pytest.mark.parametrize(("number", "named"), [(Type.Q8_K, "Q8_K"), (Type.I32, "I32"), (201, "201")])
def test_a_type_that_nothing_reads_is_refused_by_name(folder, tmp_path, number, named):
    path = retyped(folder, tmp_path / "m.gguf", lambda _: (number, np.zeros(0, np.uint8)))
    with pytest.raises(ForerunError, match=f"has type {named}, which is not supported"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("number", "row_bytes", "said"),
    [
        (42, 34, "groups of 128"),
        (42, 56, "another type"),
        (142, 33, "another type"),
        (Type.Q8_0, 72, "damaged"),
        (Type.Q4_K, 144, "impossible shape"),
    ],
)
def test_blocks_that_do_not_fit_their_tensor_are_refused(tmp_path, number, row_bytes, said):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for name in "ab":
        writer.add_tensor_info(name, (64, 128), np.dtype(np.float32), 64 * row_bytes, raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with pytest.raises(ForerunError, match=said):
        read_gguf(tmp_path / "m.gguf")[1][0].weight("a")
