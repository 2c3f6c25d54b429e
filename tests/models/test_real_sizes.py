"""Configs modelled on published ones, with fewer layers.

They are not copies, and may lack keys of the real files. Tensors are names and shapes alone.
"""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forerun.load.derived import as_matrix
from forerun.models import open_checkpoint, record_plan, trained_context
from forerun.plan import ops
from forerun.plan.shapes import PAGE
from forerun.plan.weights import QuantType, Weight


def sizes(kind, width, inner, heads, kv_heads, vocabulary, **others):
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    stated = dict(zip(keys, (width, inner, heads, kv_heads, vocabulary), strict=True))
    return {"model_type": kind, "num_hidden_layers": 6} | {k: v for k, v in stated.items() if v} | others


QWEN = {
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "use_sliding_window": False,
}
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
CONFIGS = {
    "Mistral-7B-v0.1": sizes(
        "mistral", 4096, 14336, 32, 8, 32000, sliding_window=4096, max_position_embeddings=32768
    ),
    "Qwen2.5-0.5B": sizes(
        "qwen2",
        896,
        4864,
        14,
        2,
        151936,
        sliding_window=32768,
        max_window_layers=2,
        tie_word_embeddings=True,
        **QWEN,
    ),
    "Qwen3-0.6B": sizes("qwen3", 1024, 3072, 16, 8, 151936, head_dim=128, sliding_window=None, **QWEN),
    "Qwen3-30B-A3B": sizes("qwen3_moe", 2048, 6144, 32, 4, 151936, head_dim=128, sliding_window=None, **QWEN)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "mlp_only_layers": []},
    "Qwen3.5-27B": sizes(
        "qwen3_5_text", 5120, 17408, 24, 4, 248320, head_dim=256, max_position_embeddings=262144
    )
    | {"attn_output_gate": True, "output_gate_type": "swish", "full_attention_interval": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "mamba_ssm_dtype": "float32"}
    | {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    | {"rope_parameters": MROPE | {"rope_type": "default", "rope_theta": 10000000}},
    "gemma-3-4b": sizes("gemma3_text", 2560, 10240, None, None, None, sliding_window=1024)
    | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    "bitnet-b1.58-2B-4T": sizes("bitnet", 2560, 6912, 20, 5, 128256, hidden_act="relu2", rope_theta=500000.0)
    | {"max_position_embeddings": 4096, "tie_word_embeddings": True},
}


def shapes_alone(folder, model):
    def one(start, stop):
        return np.ones((1, 1), np.float32).view(np.uint8)  # a layer's scalar is read with the plan

    tensors = {
        key: Weight(key, as_matrix(x.shape), QuantType.F32, QuantType.BF16, one)
        for key, x in model.state_dict().items()
    }
    return replace(open_checkpoint(folder), tensors=tensors)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_of_real_sizes_means_what_it_does_to_transformers(tmp_path, name):
    (tiny.write_folder(tmp_path) / "config.json").write_text(json.dumps(CONFIGS[name]))
    config = AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    checkpoint = shapes_alone(tmp_path, model)
    plan = record_plan(checkpoint)

    theirs = [layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")]
    window = getattr(config, "sliding_window", None)
    ours = [op for op in plan.ops if isinstance(op, ops.Attention)]
    assert [op.mask.window for op in ours] == [getattr(x, "sliding_window", window) for x in theirs]
    assert [op.scale for op in ours] == pytest.approx([x.scaling for x in theirs])
    assert trained_context(checkpoint) == config.max_position_embeddings

    rotary = type(model.model.rotary_emb)(config)
    ropes = [op.rope for op in plan.ops if isinstance(op, ops.RopeCache)]
    for rope, op in zip(ropes, ours, strict=True):
        kind = "sliding" if op.mask.window else "full"
        expected = (
            rotary.inv_freq if hasattr(rotary, "inv_freq") else getattr(rotary, f"{kind}_attention_inv_freq")
        )
        assert rope.frequencies == pytest.approx(expected.numpy(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "cache_bytes"),
    [
        ("deepseek_v3", {"num_hidden_layers": 4}, 4 * 576 * 2),  # the latent, and not 128 heads of it
        ("glm4_moe_lite", {"num_hidden_layers": 2}, 2 * 576 * 2),
        ("gpt_oss", {"num_hidden_layers": 2}, 2 * 8 * 64 * 4),
        ("gemma4_text", {"num_hidden_layers": 12, "num_kv_shared_layers": 6}, 4 * (5 * 256 + 512) * 4),
        ("qwen3_5_moe_text", {"num_hidden_layers": 4}, 2 * 256 * 4),
        ("ministral3", {"num_hidden_layers": 1}, 8 * 128 * 4),
    ],
)
def test_transformers_default_config_which_has_real_sizes_loads(tmp_path, family, changes, cache_bytes):
    config = AutoConfig.for_model(family, **changes)
    config.save_pretrained(tiny.write_folder(tmp_path))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert record_plan(shapes_alone(tmp_path, model)).cache.page_bytes == cache_bytes * PAGE
