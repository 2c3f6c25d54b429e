"""Safetensors checkpoints with a quantization_config."""

import json
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import families
import numpy as np
import pytest
import tiny
import torch
from load.packed import CASES, FILE
from models.replay import checkpoint_of, replayed, their_logits
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8, mxfp4

from forerun.errors import ForerunError
from forerun.load import choose_forms, gptq, stored
from forerun.load.folder import read_config
from forerun.load.safetensors import read_tensors
from forerun.load.weight_file import WeightFile
from forerun.models import open_checkpoint, record_plan
from forerun.plan.weights import QuantType, decode

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
FORMS = {
    "awq": "q5_0",
    "gptq_4": "q4",
    "gptq_4_zeros": "q5_0",
    "gptq_4_v2": "q5_0",
    "gptq_4_desc_act": "f32",
    "gptq_4_by_16": "f32",
    "gptq_2": "q4",
    "gptq_3": "q4",
    "gptq_8": "q8",
    "w4": "q4",
    "w4_zeros": "q5_0",
    "w8": "q8",
    "w8_zeros": "f32",
    "w8a8": "q8",
}


def packed(case, module="m"):
    found = load_file(FILE).items()
    return {module + name.removeprefix(case): x for name, x in found if name.startswith(f"{case}.")}


def opened(folder, tensors, config, renamed=None):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    return read_tensors(folder, renamed or {}, config)


def assert_reads(weight, expected):
    """Whole, and in pieces that fit no block or word, from two threads."""
    expected = np.asarray(expected).reshape(-1, expected.shape[-1])
    np.testing.assert_array_equal(weight.floats(), expected)
    with ThreadPoolExecutor(2) as pool:
        pieces = pool.map(lambda at: weight.read(at, min(at + 5, weight.rows)), range(0, weight.rows, 5))
        np.testing.assert_array_equal(
            decode(np.vstack([weight.read(3, 3), *pieces]), weight.stored), expected
        )


def compressed(kind="pack-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "strategy": "channel"} | weights}}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups}


def eight_bit_floats(*shape):
    """Every finite value, if there is room."""
    codes = np.random.default_rng(0).permutation(np.resize(np.r_[0:127, 128:255], np.prod(shape)))
    return torch.from_numpy(codes.astype(np.uint8).reshape(shape)).view(torch.float8_e4m3fn)


def random_scales(*shape):
    return torch.from_numpy(np.asarray(np.random.default_rng(1).uniform(1e-4, 1e-2, shape), np.float32))


@pytest.mark.parametrize("case", CASES)
def test_integers_read_exactly_in_the_smallest_form(tmp_path, case):
    tensors = opened(tmp_path, packed(case), CASES[case].config())
    assert list(tensors) == ["m.weight"]
    weight = tensors["m.weight"]
    assert weight.stored is QuantType(FORMS[case])
    assert weight.origin == (f"int{CASES[case].bits}" if FORMS[case] == "f32" else None)
    assert_reads(weight, CASES[case].values())


def test_a_zero_point_of_0_survives_gptqs_first_format(tmp_path):
    case, tensors = CASES["gptq_4_v2"], packed("gptq_4_v2")
    assert (case.numbers()[1] == 0).any()
    tensors["m.qzeros"] -= 0x11111111  # as GPTQModel converts
    weight = opened(tmp_path, tensors, case.config() | {"checkpoint_format": "gptq"})["m.weight"]
    assert_reads(weight, case.values())


def test_compressed_tensors_may_list_each_inputs_group(tmp_path):
    codes, zeros, scales, groups = CASES["w4"].numbers()
    groups = np.random.default_rng(0).permutation(groups)
    config = compressed(strategy="group", group_size=32, actorder="group")
    weight = opened(tmp_path, packed("w4") | {"m.weight_g_idx": torch.from_numpy(groups).int()}, config)
    assert_reads(weight["m.weight"], (codes - zeros[:, groups]) * scales[:, groups])
    with pytest.raises(ForerunError, match=r"'m\.weight_g_idx' is missing"):
        opened(tmp_path, packed("w4"), config)


def test_layers_may_differ_in_bits_and_groups(tmp_path):
    config = CASES["gptq_4"].config() | {"dynamic": {"+:b": {"bits": 8, "group_size": -1}, "-:c": {}}}
    tensors = packed("gptq_4", "a") | packed("gptq_8", "b")
    found = opened(tmp_path, {name: x for name, x in tensors.items() if "g_idx" not in name}, config)
    assert_reads(found["a.weight"], CASES["gptq_4"].values())
    assert_reads(found["b.weight"], CASES["gptq_8"].values())


def test_a_scale_that_f16_lacks_makes_floats_of_all_a_layers_experts(tmp_path):
    tensors = packed("w4", "x.experts.0.up") | packed("w4", "x.experts.1.up") | packed("w4", "x.up")
    tensors["x.experts.1.up.weight_scale"] *= 2.0**-20
    found = opened(tmp_path, tensors, CASES["w4"].config())
    assert {name: weight.stored.value for name, weight in found.items()} == {
        "x.experts.0.up.weight": "f32",
        "x.experts.1.up.weight": "f32",
        "x.up.weight": "q4",
    }
    assert_reads(found["x.experts.1.up.weight"], CASES["w4"].values() * 2.0**-20)


def test_autogptqs_biases_of_zeros_are_dropped(tmp_path):
    biases = {"a.bias": torch.zeros(32), "b.bias": torch.ones(32)}
    tensors = packed("gptq_4", "a") | packed("gptq_4", "b") | biases
    assert opened(tmp_path, tensors, CASES["gptq_4"].config()).keys() == {"a.weight", "b.weight", "b.bias"}


@pytest.mark.parametrize("gap", [0, 1 << 20])
@pytest.mark.parametrize("case", ["awq", "gptq_3"])
def test_a_transposed_matrix_is_read_band_by_band(tmp_path, monkeypatch, case, gap):
    monkeypatch.setattr(gptq, "_BAND_BYTES", 1)
    monkeypatch.setattr(stored, "_GAP", gap)
    tensors = {name: x.repeat(1, 5) if x.ndim == 2 else x for name, x in packed(case).items()}
    tensors["m.scales"] *= 2.0 ** torch.arange(5).repeat_interleave(32)
    weight = opened(tmp_path, tensors, CASES[case].config())["m.weight"]
    assert_reads(weight, np.vstack([CASES[case].values() * 2**n for n in range(5)]))


def test_reading_in_pieces_holds_one_band_and_reads_it_once(tmp_path, monkeypatch):
    monkeypatch.setattr(gptq, "_BAND_BYTES", 1 << 17)
    monkeypatch.setattr(stored, "_GAP", 0)
    tensors = {name: x.repeat(2, 1024) for name, x in packed("awq").items()}
    weight = opened(tmp_path, tensors, CASES["awq"].config())["m.weight"]
    size, counts, read = sum(x.nbytes for x in tensors.values()), [], WeightFile.read
    monkeypatch.setattr(WeightFile, "read", lambda file, at, n: counts.append(n) or read(file, at, n))
    tracemalloc.start()
    for start in range(0, weight.rows, 256):
        weight.read(start, start + 256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(counts) == size
    assert len(counts) <= 16 * (128 + 4 + 4)  # bands, and the lines of the three tensors
    assert peak < size / 4


@pytest.mark.parametrize("shape", [(32, 64), (40, 81), (3, 24, 64)])
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu, torch.uint8])
def test_fp8_blocks_read_as_transformers_reads_them(tmp_path, shape, kind):
    codes, scales = (
        eight_bit_floats(*shape),
        random_scales(*shape[:-2], -(-shape[-2] // 16), -(-shape[-1] // 32)),
    )
    scales = scales.to(torch.float8_e8m0fnu if kind is torch.uint8 else kind)
    weight = opened(tmp_path, {"w": codes, "w_scale_inv": scales.view(kind)}, FP8)["w"]
    assert weight.origin == "fp8"
    assert_reads(weight, finegrained_fp8._dequantize_fp8_weight(codes, scales, [16, 32], torch.float32))


@pytest.mark.parametrize(
    ("config", "suffix", "stated", "grid"),
    [
        ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", (), (1, 1)),
        ({"quant_method": "fp8"}, "_scale", (1,), (1, 1)),
        ({"quant_method": "fbgemm_fp8"}, "_scale", (8, 1), (8, 1)),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "_scale", (8,), (8, 1)),
        (compressed("float-quantized", type="float", num_bits=8), "_scale", (8, 1), (8, 1)),
        (
            compressed(
                "float-quantized", type="float", num_bits=8, strategy="block", block_structure=[4, 32]
            ),
            "_scale",
            (2, 2),
            (2, 2),
        ),
        ({"quant_method": "fp8"}, "_scale_inv", (3,), (3, 1, 1)),
        ({"quant_method": "fp8"}, "_scale_inv", (3, 2, 1), (3, 2, 1)),
    ],
)
def test_fp8_takes_each_publishers_scales_and_drops_those_of_activations(
    tmp_path, config, suffix, stated, grid
):
    codes, scales = eight_bit_floats(*grid[:-2], 8, 64), random_scales(*grid)
    tensors = {"m.weight": codes, f"m.weight{suffix}": scales.reshape(stated)}
    for name in ("m.activation_scale", "m.input_scale", "self_attn.k_scale", "up_proj_activation_scale"):
        tensors[name] = torch.ones(())
    found = opened(tmp_path, tensors, config, {r"^m\.weight$": "new"})
    assert list(found) == ["new"]
    assert_reads(found["new"], finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales))


def test_the_shards_of_an_fp8_table_share_one_scale(tmp_path):
    shards = {f"table.shard_{i}.weight": eight_bit_floats(7, 160) for i in range(2)}
    found = opened(tmp_path, shards | {"table.weight_scale": torch.full((1,), 0.25).bfloat16()}, FP8)
    assert found.keys() == shards.keys()
    for name, codes in shards.items():
        assert_reads(found[name], codes.float() / 4)


def test_nvidias_own_file_stands_for_a_quantization_config(tmp_path):
    folder, name = tiny.write_folder(tmp_path), "model.layers.0.mlp.up_proj.weight"
    tensors = load_file(folder / "model.safetensors")
    codes = eight_bit_floats(*tensors[name].shape)
    save_file(tensors | {name: codes, f"{name}_scale": torch.tensor(0.5)}, folder / "model.safetensors")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_reads(open_checkpoint(folder).tensors[name], codes.float() / 2)


def mxfp4_tensors():
    rng = np.random.default_rng(0)
    return {
        "m.up_blocks": torch.from_numpy(rng.integers(0, 256, (3, 6, 2, 16), np.uint8)),
        "m.up_scales": torch.from_numpy(rng.integers(100, 140, (3, 6, 2), np.uint8)),
    }


def test_mxfp4_experts_are_one_tall_matrix_of_transformers_values(tmp_path):
    tensors = mxfp4_tensors()
    found = opened(tmp_path, tensors | {"m.up_bias": torch.ones(3, 6)}, {"quant_method": "mxfp4"})
    assert {name: (x.shape, x.stored.value) for name, x in found.items()} == {
        "m.up.weight": ((18, 64), "mxfp4"),
        "m.up_bias": ((3, 6), "f32"),
    }
    expected = mxfp4.convert_moe_packed_tensors(*tensors.values(), dtype=torch.float32)
    assert_reads(found["m.up.weight"], expected.transpose(1, 2))


def write_fp8(family, folder):
    """Returns the model, with the weights that transformers reads back."""
    model, config = families.build(family), FineGrainedFP8Config(weight_block_size=(32, 32))
    families.save(model, folder, save_original_format=False)
    tensors = load_file(folder / "model.safetensors")
    quantize = finegrained_fp8.Fp8Quantize(SimpleNamespace(quantization_config=config))
    for name, parameter in model.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            tensors |= (both := quantize.convert({name: parameter.data}))
            parameter.data = quantize.reverse_op._dequantize_one(*both.values())
    save_file(tensors, folder / "model.safetensors")
    stated = json.loads((folder / "config.json").read_text()) | {"quantization_config": config.to_dict()}
    (folder / "config.json").write_text(json.dumps(stated))
    return model


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_an_fp8_model_gives_transformers_logits(tmp_path, family):
    expected = their_logits(write_fp8(family, tmp_path))
    exact = replayed(record_plan(open_checkpoint(tmp_path)), "reference")
    assert np.abs(exact - expected).max() < 0.01 * expected.std()
    rounded = replayed(record_plan(checkpoint_of(tmp_path, "auto")))
    assert np.abs(rounded - expected).mean() < 0.05 * expected.std()


def test_the_phrase_says_that_fp8_is_quantized_again(tmp_path):
    write_fp8("qwen3", tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert choose_forms(checkpoint, "auto")[1] == (
        "q8, quantized from fp8 and f32 (weights=bf16 keeps more precision); "
        "no packed type holds the file's fp8, so it is quantized again"
    )
    assert choose_forms(checkpoint, "bf16")[1] == "bf16, converted from fp8 and f32"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"load_in_4bit": True}, "'unnamed'"),
        ({"quant_method": "awq", "version": "gemv"}, "awq with version='gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend='llm-awq'"),
        ({"quant_method": "awq", "bits": 8}, "bits=8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format=True"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation='hadamard'"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "pack_dtype='int16'"),
        ({"quant_method": "gptq", "dynamic": {"x": {"bits": 5}}}, "bits=5"),
        ({"quant_method": "gptq", "dynamic": [1]}, "[1] in place of an object"),
        ({"quant_method": "gptq", "group_size": 0}, "group_size=0"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size=[0, 128]"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo='NVFP4'"),
        ({"quant_method": "bitnet", "use_rms_norm": True}, "use_rms_norm=True"),
        (compressed("marlin-24"), "format='marlin-24'"),
        (compressed("nvfp4-pack-quantized"), "format='nvfp4-pack-quantized'"),
        (compressed("mixed-precision", type="float"), "num_bits=4"),
        (compressed(strategy="tensor_group"), "strategy='tensor_group'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_the_config_alone_refuses_what_we_lack_by_name(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"quantization_config": config}))
    with pytest.raises(ForerunError, match=re.escape(cause)):
        read_config(tmp_path, "model")


@pytest.mark.parametrize("case", ["awq", "gptq_4_desc_act", "w4_zeros", "fp8", "mxfp4"])
def test_a_part_that_is_missing_or_misshapen_is_named(tmp_path, case):
    if case == "fp8":
        whole, config = {"m.weight": eight_bit_floats(48, 64), "m.weight_scale_inv": random_scales(3, 2)}, FP8
    elif case == "mxfp4":
        whole, config = mxfp4_tensors(), {"quant_method": "mxfp4"}
    else:
        whole, config = packed(case), CASES[case].config()
    for name in whole.keys() - {"m.weight"}:
        with pytest.raises(ForerunError, match=f"'{name}' is missing"):
            opened(tmp_path, {key: x for key, x in whole.items() if key != name}, config)
        with pytest.raises(ForerunError, match=f"'{name}' has type 'F64'"):
            opened(tmp_path, whole | {name: whole[name].double()}, config)
        for wrong in (whole[name][..., :-1], whole[name][:1], whole[name][:0], whole[name][None]):
            with pytest.raises(ForerunError, match=r"'m\.\w+' has the shape"):
                opened(tmp_path, whole | {name: wrong}, config)


def test_a_group_that_has_no_scale_is_refused(tmp_path):
    tensors = packed("gptq_4_desc_act")
    tensors["m.g_idx"][3] = 2
    with pytest.raises(ForerunError, match=r"names a group that 'm\.scales' lacks"):
        opened(tmp_path, tensors, CASES["gptq_4_desc_act"].config())
