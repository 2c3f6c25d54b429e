import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM, ForerunError, SamplingParams
from forerun.load import choose_forms
from forerun.models import open_checkpoint
from forerun.plan.weights import QuantType

Q = "model.layers.0.self_attn.q_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def folder(tmp_path):
    return tiny.write_folder(tmp_path / "model", tie_word_embeddings=False)


@pytest.fixture
def file(folder):
    return tiny.write_gguf(folder, folder.parent / "model.gguf")


def refusal(model):
    with pytest.raises(ForerunError) as caught:
        open_checkpoint(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def assert_holds(checkpoint, expected):
    assert checkpoint.tensors.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].floats(), values)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_safetensors_read_back_exactly(tmp_path, dtype, shards):
    folder = tiny.write_folder(tmp_path, dtype=dtype, shards=shards)
    checkpoint = open_checkpoint(folder)
    assert_holds(checkpoint, dict(tiny.read_tensors(folder)))
    assert {(w.stored, w.form) for w in checkpoint.tensors.values()} == {(QuantType(dtype), QuantType(dtype))}


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
def test_gguf_weights_have_transformers_names_and_row_order(folder, kind):
    def rounded(name, values):
        stored = gguf.GGMLQuantizationType["Q8_0" if (name, kind) == (EMBEDDING, "Q4_0") else kind]
        return values if values.ndim == 1 else gguf.dequantize(gguf.quantize(values, stored), stored)

    checkpoint = open_checkpoint(tiny.write_gguf(folder, folder / "m.gguf", kind))
    assert_holds(checkpoint, {name: rounded(name, values) for name, values in tiny.read_tensors(folder)})


def test_any_range_of_rows_reads_from_any_thread(file):
    weight = open_checkpoint(file).tensors[Q]
    whole = weight.read(0, weight.rows)
    ranges = [(start, stop) for start in range(0, 65, 3) for stop in range(start, 65, 5)]
    with ThreadPoolExecutor(2) as pool:
        for (start, stop), rows in zip(ranges, pool.map(lambda r: weight.read(*r), ranges), strict=True):
            assert rows.flags.c_contiguous
            np.testing.assert_array_equal(rows, whole[start:stop])


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}])
def test_gguf_metadata_becomes_the_same_config(tmp_path, scaling):
    folder = tiny.write_folder(tmp_path, head_dim=32, rope_scaling=scaling)
    original = open_checkpoint(folder).config
    config = open_checkpoint(tiny.write_gguf(folder, folder / "m.gguf")).config
    assert config == {key: original[key] for key in config}
    assert len(config) == 12


@pytest.mark.parametrize(
    "stated",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}},
    ],
)
def test_every_spelling_of_rope_gives_one_key(tmp_path, stated):
    config = open_checkpoint(tiny.write_folder(tmp_path, **stated)).config
    assert config["rope_parameters"] == {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}
    assert not {"rope_theta", "rope_scaling"} & config.keys()


def test_gguf_passes_on_what_a_model_must_judge(folder):
    metadata = {"llama.rope.scaling.type": "yarn", "llama.rope.dimension_count": 8, "llama.expert_count": 4}
    extra = dict.fromkeys(["rope_freqs.weight", "blk.0.attn_q.bias", "v.patch.weight"], np.ones(8, "f4"))
    checkpoint = open_checkpoint(tiny.write_gguf(folder, folder / "m.gguf", metadata=metadata, extra=extra))
    assert checkpoint.config["rope_parameters"]["rope_type"] == "yarn"
    assert (checkpoint.config["partial_rotary_factor"], checkpoint.config["num_local_experts"]) == (0.5, 4)
    assert extra.keys() - checkpoint.tensors.keys() == {"v.patch.weight"}


def test_a_split_gguf_loads_from_any_part_and_names_a_missing_one(folder):
    first = tiny.write_gguf(folder, folder / "m.gguf", "F32", parts=2)
    second = folder / "m-00002-of-00002.gguf"
    for part in (first, second):
        assert_holds(open_checkpoint(part), dict(tiny.read_tensors(folder)))
    second.unlink()
    assert f"{second} is missing" in refusal(first)


def test_a_gguf_needs_no_extension(file):
    assert Q in open_checkpoint(file.rename(file.with_name("sha256-0a1b"))).tensors


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_checkpoint_gives_its_language_model(tmp_path, prefix):
    def wrap(tensors):
        for name in list(tensors):
            tensors[prefix + name.removeprefix("model.")] = tensors.pop(name)
        for name in ("vision_tower.ids", "model.multi_modal_projector.w", prefix + "rotary_emb.inv_freq"):
            tensors[name] = np.arange(4)

    folder = tiny.write_folder(tmp_path / "a", edit=wrap, model_type="llava", text_config=tiny.CONFIG)
    checkpoint = open_checkpoint(folder)
    assert checkpoint.config["model_type"] == "llama"
    assert_holds(checkpoint, dict(tiny.read_tensors(tiny.write_folder(tmp_path / "b"))))


@pytest.mark.parametrize("take", [dict.get, dict.pop])
def test_a_tied_matrix_may_be_stored_twice_or_only_as_the_head(tmp_path, take):
    tiny.write_folder(
        tmp_path, edit=lambda tensors: tensors.update({"lm_head.weight": take(tensors, EMBEDDING)})
    )
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.config["tie_word_embeddings"]
    assert checkpoint.tensors[EMBEDDING].name == EMBEDDING


def test_end_tokens_and_sampling_defaults_come_from_the_generation_config(tmp_path):
    stated = {"eos_token_id": [7, 8], "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    checkpoint = open_checkpoint(tiny.write_folder(tmp_path, eos_token_id=5, generation_config=stated))
    assert checkpoint.end_tokens == {tiny.EOS, 5, 7, 8}
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20, "repeat_penalty": 1.1}
    edit_json(tmp_path / "generation_config.json", do_sample=False)
    assert open_checkpoint(tmp_path).sampling_defaults["temperature"] == 0


def test_end_tokens_and_sampling_defaults_come_from_gguf_metadata(folder):
    stated = {"tokenizer.ggml.eot_token_id": 9, "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    stated["tokenizer.ggml.eos_token_ids"] = [11, -1]
    checkpoint = open_checkpoint(tiny.write_gguf(folder, folder / "m.gguf", metadata=stated))
    assert checkpoint.end_tokens == {0, tiny.EOS, 9, 11}
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_suppressed_tokens_are_written_only_if_logit_bias_names_them(tmp_path, form):
    banned = [*range(10, 200), 10**6]
    model = tiny.write_folder(tmp_path, generation_config={"suppress_tokens": banned})
    if form == "gguf":
        model = tiny.write_gguf(model, model / "m.gguf", metadata={"tokenizer.ggml.suppress_tokens": banned})
    params = SamplingParams(max_tokens=60, temperature=5, seed=1, ignore_eos=True)
    with LLM(model) as llm:
        assert not {*llm.generate([5], params).token_ids} & {*banned}
        assert 20 in llm.generate([5], replace(params, logit_bias={20: 100})).token_ids


@pytest.mark.parametrize(
    ("kind", "weights", "layer", "embedding", "phrase"),
    [
        (None, "auto", "q8", "q8", "q8, quantized from bf16 (weights=bf16 keeps full precision)"),
        (None, "bf16", "bf16", "bf16", "bf16, as stored"),
        (None, "q4", "q4", "q8", "q4 and q8, quantized from bf16"),
        ("Q4_0", "auto", "q4", "q8", "q4 and q8, as stored"),
        ("F16", "auto", "f16", "f16", "f16, as stored"),
        ("Q8_0", "bf16", "bf16", "bf16", "bf16, converted from q8"),
    ],
)
def test_forms_are_chosen_for_matrices_only(folder, kind, weights, layer, embedding, phrase):
    model = tiny.write_gguf(folder, folder / "m.gguf", kind) if kind else folder
    checkpoint, said = choose_forms(open_checkpoint(model), weights)
    tensors = checkpoint.tensors
    assert (tensors[Q].form.value, tensors[EMBEDDING].form.value, said) == (layer, embedding, phrase)
    assert tensors["model.norm.weight"].form is tensors["model.norm.weight"].stored


@pytest.mark.parametrize("keep", [0, 3, 100, -100])
def test_a_truncated_file_is_named(folder, file, keep):
    for model, path in ((file, file), (folder, folder / "model.safetensors")):
        path.write_bytes(path.read_bytes()[:keep])
        assert f"{path} is truncated" in refusal(model)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "../model.gguf"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(LFS)
    assert f"{name} is a Git LFS pointer" in refusal(folder / name if name.endswith("gguf") else folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("text", ['{"a": ', "[1]", "[" * 100_000], ids=["cut", "list", "deep"])
def test_bad_json_is_named(folder, name, text):
    (folder / name).write_text(text)
    assert name in refusal(folder)


def test_a_missing_shard_is_named(tmp_path):
    (tiny.write_folder(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors is missing" in refusal(tmp_path)


def test_an_index_cannot_leave_its_folder(folder):
    sharded = tiny.write_folder(folder.parent / "sharded", shards=2)
    for name in ("../model/model.safetensors", str(folder / "model.safetensors")):
        edit_json(sharded / "model.safetensors.index.json", weight_map={Q: name})
        assert "outside the model's folder" in refusal(sharded)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled weights (pytorch_model.bin)" in refusal(folder)


def test_what_we_lack_is_refused_by_name(folder, tmp_path):
    def converted(*arguments, **options):
        return tiny.write_gguf(folder, folder / "m.gguf", *arguments, **options)

    assert "'mamba'" in refusal(converted(architecture="mamba"))
    assert "'novel'" in refusal(converted(metadata={"tokenizer.ggml.pre": "novel"}))
    assert "'bert'" in refusal(converted(metadata={"tokenizer.ggml.model": "bert"}))
    assert "'hqq'" in refusal(tiny.write_folder(tmp_path, quantization_config={"quant_method": "hqq"}))
    assert "I64" in refusal(tiny.write_folder(tmp_path, edit=lambda t: t.update(scales=np.arange(4))))
    assert "not a GGUF file" in refusal(folder / "model.safetensors")


def test_a_file_that_shrinks_after_opening_gives_an_error(file):
    weight = open_checkpoint(file).tensors[Q]
    os.truncate(file, 100)
    with pytest.raises(ForerunError, match="shrank"):
        weight.floats()


def test_files_close_with_their_last_weight(file):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    weight = open_checkpoint(file).tensors[Q]
    assert len(os.listdir("/dev/fd")) == before + 1
    del weight
    assert len(os.listdir("/dev/fd")) == before


def test_opening_a_file_imports_no_slow_library(file):
    script = (
        "import sys; from forerun.models import open_checkpoint; open_checkpoint(sys.argv[1]);"
        "print(*{'gguf', 'jinja2', 'huggingface_hub.file_download'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True).strip() == ""


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_corrupt_header_is_refused_or_wholly_readable(folder, file, kind):
    model, path = (file, file) if kind == "gguf" else (folder, folder / "model.safetensors")
    clean = path.read_bytes()
    end = gguf.GGUFReader(file).data_offset if kind == "gguf" else 8 + int.from_bytes(clean[:8], "little")
    junk = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\0" * 4, b"\x09", b"9", b"-"])

    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(st.randoms(use_true_random=True), st.lists(junk, min_size=1, max_size=2))
    def check(random, patches):
        data = bytearray(clean)
        for patch in patches:
            at = random.randrange(end)
            data[at : at + len(patch)] = patch
        path.write_bytes(data)
        try:
            checkpoint = open_checkpoint(model)
        except ForerunError:
            return
        assert all(len(w.read(0, w.rows)) == w.rows for w in checkpoint.tensors.values())

    check()
