"""GGUF files with the keys and tensor names that Ollama's own converter writes."""

import converted
import converter
import families
import gguf
import numpy as np
import pytest
import tiny
from models.replay import checkpoint_of, replayed, their_logits

from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import record_head, record_plan
from forerun.models.registry import gguf_architecture


def as_gemma3(tensors, metadata):
    del metadata["gemma3.attention.layer_norm_rms_epsilon"], metadata["gemma3.vocab_size"]
    metadata["gemma3.rope.global.freq_base"] = metadata.pop("gemma3.rope.freq_base")
    metadata["gemma3.rope.local.freq_base"] = metadata.pop("gemma3.rope.freq_base_swa")
    metadata["tokenizer.ggml.tokens"].append("<image_soft_token>")
    metadata["tokenizer.ggml.token_type"].append(4)


def as_qwen35(tensors, metadata):
    del metadata["qwen35.full_attention_interval"]
    metadata |= {"qwen35.attention.head_count_kv": [0, 2, 0, 2], "qwen35.ssm.v_head_reordered": True}
    for layer in (0, 2):
        tensors[f"blk.{layer}.ssm_dt"] = tensors.pop(f"blk.{layer}.ssm_dt.bias")
    tensors["mtp.norm.weight"] = np.zeros(64)


ROPES = {"full_attention": {"rope_theta": 5000.0}, "sliding_attention": {"rope_theta": 300.0}}


@pytest.mark.parametrize(
    ("family", "config", "edit"),
    [
        ("gemma3_text", {"rms_norm_eps": 1e-6, "rope_parameters": ROPES}, as_gemma3),
        (families.HYBRID, {}, as_qwen35),
    ],
)
def test_logits_match_transformers(tmp_path, family, config, edit):
    model = families.build(family, **config)
    checkpoint = checkpoint_of(converter.convert(families.save(model, tmp_path), tmp_path / "m", edit=edit))
    assert np.abs(replayed(record_plan(checkpoint)) - their_logits(model)).max() < 0.02
    assert record_head(checkpoint) is None


@pytest.mark.parametrize(("layers", "cap", "factor"), [(26, 30.0, None), (34, None, 8.0)])
def test_what_gemmas_files_misstate_is_known_by_their_depth(tiny_folder, tmp_path, layers, cap, factor):
    stated = {"block_count": layers, "final_logit_softcapping": cap, "rope.freq_base": None}
    metadata = {f"gemma3.{key}": value for key, value in stated.items()}
    file = tiny.write_gguf(tiny_folder, tmp_path / "m", architecture="gemma3", metadata=metadata)
    rope = checkpoint_of(file).config["rope_parameters"]
    assert (rope["rope_theta"], rope.get("factor")) == (1e6, factor)


def rewritten(source, path, kind, keys, names):
    """The file under the architecture `kind`, with `keys` set or dropped, and parts of `names` replaced."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, kind)
    prefix = f"{reader.fields['general.architecture'].contents()}."
    for key, field in reader.fields.items():
        own = key.removeprefix(prefix)
        if not key.startswith(("GGUF.", "general.architecture")) and own not in keys:
            writer.add_key_value(key if own == key else f"{kind}.{own}", field.contents(), *field.types)
    for key, value in keys.items():
        if isinstance(value, tuple):  # it takes that key's value
            value = reader.fields[prefix + value[0]].contents()
        if value is not None:
            name = key if key.startswith("tokenizer.") else f"{kind}.{key}"
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        name = tensor.name
        for old, new in names.items():
            name = name.replace(old, new)
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.add_tensor("model.vision_tower.std_bias", np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


UNSIZED = {"expert_feed_forward_length": None}
MISTRAL = {"rope.scaling_beta": ("attention.temperature_scale",), "attention.temperature_scale": None}
MISTRAL |= {f"rope.scaling.yarn_{key}": None for key in ("beta_fast", "beta_slow", "log_multiplier")}
YARN = {"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}
YARN |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": ("rope.scaling.yarn_log_multiplier",)}
LATENT = {f"attention.{x}_length": (f"attention.{x}_length_mla",) for x in ("key", "value")}
LATENT |= {f"attention.{x}_length_mla": (f"attention.{x}_length",) for x in ("key", "value")}


@pytest.mark.parametrize(
    ("name", "kind", "keys", "names"),
    [
        ("qwen3_5_moe_text", "qwen35moe", {"feed_forward_length": 0}, {}),
        ("gemma4_experts", "gemma4", UNSIZED, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
        (
            "gpt_oss",
            "gptoss",
            UNSIZED | {"rope.scaling.type": None},
            {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
        ),
        ("glm4_moe_lite", "glm4moelite", LATENT, {}),
        ("lfm2", "lfm2", {"feed_forward_length": 12288}, {"token_embd_norm": "output_norm"}),
        (
            "nemotron_h",
            "nemotron_h_omni",
            {"moe_latent_size": None},
            {"latent_down": "latent_in", "latent_up": "latent_out"},
        ),
        ("ministral3", "mistral3", MISTRAL | YARN, {}),
    ],
)
def test_its_form_of_a_converted_file_gives_the_same_bits(tmp_path, name, kind, keys, names):
    source = converted.FOLDER / f"{name}.gguf"
    ours, theirs = map(checkpoint_of, (rewritten(source, tmp_path / "m", kind, keys, names), source))
    assert np.array_equal(replayed(record_plan(ours)), replayed(record_plan(theirs)))


def test_ministrals_first_files_imply_their_yarn(tmp_path):
    keys = MISTRAL | {"rope.scaling.type": None, "rope.scaling.factor": None}
    keys |= {"context_length": 262144, "rope.scaling.original_context_length": 16384}
    file = rewritten(converted.FOLDER / "ministral3.gguf", tmp_path / "m", "mistral3", keys, {})
    rope = checkpoint_of(file).config["rope_parameters"]
    assert (rope["rope_type"], rope["factor"], rope["mscale"], rope["mscale_all_dim"]) == ("yarn", 16, 1, 1)


@pytest.mark.parametrize(("kind", "pre"), [("gptoss", "gpt-4o"), ("lfm2", "lfm2"), ("nemotron_h", "pixtral")])
def test_a_file_that_names_no_pre_tokenizer_splits_as_its_family(kind, pre):
    assert gguf_architecture(kind, "").gguf[kind].pre_tokenizers["default"] == PRE_TOKENIZERS[pre]
