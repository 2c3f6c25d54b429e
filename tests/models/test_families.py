import json
import re

import converter
import families
import numpy as np
import pytest
import tiny
import transformers
from families import YARN
from models.replay import checkpoint_of, replayed, their_logits

from forerun import ForerunError
from forerun.models import record_plan, trained_context

TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
VARIANTS = [
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
    ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.7}}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    ("qwen3_moe", {"decoder_sparse_step": 2}),
    ("qwen3_5_text", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "linear_conv_kernel_dim": 3}),
    ("gemma3_text", {"rope_parameters": TWO_ROPES, "query_pre_attn_scalar": 20}),
    ("bitnet", {"hidden_act": "silu"}),
    ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 24}),
    ("smollm3", {"no_rope_layer_interval": 2, "tie_word_embeddings": True}),
    ("granitemoe", {"tie_word_embeddings": True}),
]


def distance(model, path, device="cpu"):
    return np.abs(replayed(record_plan(checkpoint_of(path)), device) - their_logits(model)).max()


@pytest.mark.parametrize("family", families.FAMILIES)
def test_logits_match_transformers_through_prefill_decode_and_rollback(tmp_path, family):
    model = families.build(family)
    families.save(model, tmp_path)
    assert distance(model, tmp_path, "cpu") < 0.02  # the cache is f16
    assert distance(model, tmp_path, "reference") < 0.02
    assert distance(model, converter.convert(tmp_path, tmp_path / "m.gguf")) < 0.02


@pytest.mark.parametrize(("family", "config"), VARIANTS)
def test_settings_that_change_the_arithmetic_match_transformers(tmp_path, family, config):
    model = families.build(family, **config)
    assert distance(model, families.save(model, tmp_path)) < 0.02


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3", {"rope_parameters": YARN}),
        ("gemma3_text", {"rope_parameters": TWO_ROPES}),
        ("bitnet", {"hidden_act": "silu"}),
    ],
)
def test_settings_in_gguf_metadata_match_transformers(tmp_path, family, config):
    model = families.build(family, **config)
    assert distance(model, converter.convert(families.save(model, tmp_path), tmp_path / "m.gguf")) < 0.02


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop}))


@pytest.mark.parametrize("fused", [False, True])
def test_experts_load_one_by_one_or_fused(tmp_path, fused):
    model = families.build("qwen3_moe")
    names = dict(tiny.read_tensors(families.save(model, tmp_path, save_original_format=not fused)))
    assert ("model.layers.0.mlp.experts.gate_up_proj" in names) == fused
    assert distance(model, tmp_path) < 0.02


def test_routers_and_decays_are_not_quantized(tmp_path):
    for family, sensitive in (
        ("qwen3_moe", "mlp.gate.weight"),
        ("granitemoe", "router.weight"),
        (families.HYBRID, ("_a.weight", "_b.weight")),
    ):
        plan = record_plan(checkpoint_of(families.write(family, tmp_path / family), "q4"))
        assert all(weight.form.quantized != weight.name.endswith(sensitive) for weight in plan.matrices)


@pytest.mark.parametrize(
    ("family", "outer", "vision"),
    [
        ("gemma3_text", "gemma3", {"num_hidden_layers": 1, "num_attention_heads": 1}),
        (
            families.HYBRID,
            "qwen3_5",
            {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "num_position_embeddings": 4},
        ),
    ],
)
def test_a_multimodal_checkpoint_runs_its_language_model(tmp_path, family, outer, vision):
    text = families.build(family)
    config = transformers.AutoConfig.for_model(
        outer,
        text_config=text.config.to_dict(),
        vision_config=vision | {"hidden_size": 8, "intermediate_size": 8},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    assert distance(text, families.save(model, tmp_path)) < 0.02


def test_gemmas_older_config_means_the_same(tmp_path):
    ropes = TWO_ROPES | {"full_attention": TWO_ROPES["full_attention"] | {"rope_theta": 1e6}}
    model = families.build("gemma3_text", rope_parameters=ropes, query_pre_attn_scalar=256)
    left_out = ("rope_parameters", "layer_types", "tie_word_embeddings", "query_pre_attn_scalar")
    older = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 300.0}
    families.save(model, tmp_path)
    edit_config(tmp_path, (*left_out, "max_position_embeddings"), sliding_window_pattern=2, **older)
    assert distance(model, tmp_path) < 0.02
    assert trained_context(checkpoint_of(tmp_path)) == 131072


def test_yarn_reaches_past_the_stated_context(tmp_path):
    folder = tiny.write_folder(tmp_path, rope_scaling=YARN, max_position_embeddings=256)
    assert trained_context(checkpoint_of(folder)) == 1024


REFUSED = {
    "gemma3_text": [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"hidden_activation": "gelu"}, "hidden_activation"),
        ({"layer_types": ["chunked_attention"] * 3}, "'chunked_attention'"),
        ({"layer_types": ["full_attention"]}, "must list 3 layers"),
    ],
    "qwen3_moe": [
        ({"attention_bias": True}, "attention_bias"),
        ({"num_experts_per_tok": 7}, "only 6 experts"),
        ({"mlp_only_layers": "0"}, "mlp_only_layers"),
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_parameters": YARN | {"rope_theta": 1}}, "rope_theta"),
    ],
    families.HYBRID: [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"linear_num_key_heads": 4}, "4 key heads"),
        ({"linear_key_head_dim": 24}, "24 (linear_key_head_dim)"),
        ({"linear_num_value_heads": 5000}, "linear_num_value_heads must be an integer from 1 to 4096"),
        ({"linear_value_head_dim": None}, "lacks linear_value_head_dim"),
        ({"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim"),
        ({"layer_types": ["linear_attention"] * 4}, "no full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 1.5}}, "partial_rotary_factor"),
    ],
}


@pytest.mark.parametrize("family", REFUSED)
def test_a_config_that_we_lack_is_refused_by_name(tmp_path, family):
    clean = (families.write(family, tmp_path) / "config.json").read_text()
    for changes, named in REFUSED[family]:
        (tmp_path / "config.json").write_text(clean)
        edit_config(tmp_path, **changes)
        with pytest.raises(ForerunError, match=re.escape(named)):
            record_plan(checkpoint_of(tmp_path))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.causal", False),
        ("final_logit_softcapping", 30.0),
        ("rope.scaling_beta", 0.1),
        ("rope.scaling.yarn_log_multiplier", 1.0),
    ],
)
def test_gguf_metadata_that_we_lack_is_refused_by_name(tiny_folder, tmp_path, key, value):
    with pytest.raises(ForerunError, match=f"llama.{key}={value}"):
        checkpoint_of(tiny.write_gguf(tiny_folder, tmp_path / "m.gguf", metadata={f"llama.{key}": value}))
