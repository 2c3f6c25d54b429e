"""GGUF files with the keys and tensor names that Ollama's own converter writes."""

import converter
import families
import numpy as np
import pytest
import tiny
from models.replay import checkpoint_of, replayed, their_logits

from forerun.models import record_head, record_plan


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
