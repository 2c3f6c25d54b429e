import json
import math
import re

import converter
import families
import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch
import transformers
from converted import GEMMA_EXPERTS, LONGROPE
from families import YARN
from models.replay import TOKENS, checkpoint_of, replayed, their_logits
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gemma4 import modeling_gemma4

from forerun import LLM, ForerunError
from forerun.models import record_plan, trained_context
from forerun.plan.ops import Experts, RopeCache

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
    ("granitemoehybrid", {"num_local_experts": 0, "mamba_n_groups": 2, "position_embedding_type": "rope"}),
    ("gemma4_text", GEMMA_EXPERTS),
    ("gemma4_text", {"num_kv_shared_layers": 1, "use_double_wide_mlp": False, "attention_k_eq_v": True}),
    ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2}),
    ("deepseek_v3", {"rope_interleave": False}),
    (
        "deepseek_v3",
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}, "norm_topk_prob": False},
    ),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
    ("lfm2", {"block_auto_adjust_ff_dim": False, "intermediate_size": 160, "conv_L_cache": 4}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5}),
    ("nemotron_h", {"moe_latent_size": 32, "n_routed_experts": 6, "n_group": 2, "topk_group": 1}),
    ("ministral3", {"tie_word_embeddings": True, "sliding_window": 24}),
    ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32, "sliding_window": 4096}),
]


def distance(model, path, device="cpu"):
    return np.abs(replayed(record_plan(checkpoint_of(path)), device) - their_logits(model)).max()


@pytest.mark.parametrize("family", families.FAMILIES)
def test_logits_match_transformers_through_prefill_decode_and_rollback(tmp_path, family):
    model = families.build(family)
    families.save(model, tmp_path)
    assert distance(model, tmp_path, "cpu") < 0.02  # the cache is f16
    assert distance(model, tmp_path, "reference") < 0.02


@pytest.mark.parametrize(("family", "config"), VARIANTS)
def test_settings_that_change_the_arithmetic_match_transformers(tmp_path, monkeypatch, family, config):
    # Gemma 4 does not scale its scores, so the cache's rounding shows. Give transformers the same.
    attend = modeling_gemma4.eager_attention_forward
    monkeypatch.setattr(
        modeling_gemma4,
        "eager_attention_forward",
        lambda own, q, k, v, *more, **named: attend(
            own, q, k.half().float(), v.half().float(), *more, **named
        ),
    )
    model = families.build(family, **config)
    assert distance(model, families.save(model, tmp_path)) < 0.02


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3", {"rope_parameters": YARN}),
        ("gemma3_text", {"rope_parameters": TWO_ROPES}),
        ("bitnet", {"hidden_act": "silu"}),
        ("bitnet", {}),
        ("mistral", {}),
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
        ("qwen3_5_moe_text", ("_a.weight", "_b.weight", "mlp.gate.weight", "expert_gate.weight")),
        ("gpt_oss", "router.weight"),
        ("deepseek_v3", "mlp.gate.weight"),
        ("lfm2_moe", "mlp.gate.weight"),
    ):
        plan = record_plan(checkpoint_of(families.write(family, tmp_path / family), "q4"))
        assert all(weight.form.quantized != weight.name.endswith(sensitive) for weight in plan.matrices)


@pytest.mark.parametrize(
    ("family", "outer", "vision"),
    [
        ("gemma3_text", "gemma3", {"num_hidden_layers": 1, "num_attention_heads": 1}),
        ("gemma4_text", "gemma4", {"num_hidden_layers": 1, "position_embedding_size": 4}),
        (
            "ministral3",
            "mistral3",
            {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1},
        ),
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


@pytest.mark.parametrize(
    ("family", "left_out", "published"),
    [
        (
            "gemma4_unified_text",
            ["per_layer_config"],
            {"global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        ("granitemoehybrid", ["time_step_limit"], {"layer_types": ["mamba", "attention", "mamba"]}),
        ("granitemoehybrid", [], {"mamba_d_head": "auto", "time_step_limit": [0.0, math.inf]}),
        ("lfm2", ["layer_types", "intermediate_size"], {"full_attn_idxs": [1], "block_ff_dim": 130}),
        (
            "nemotron_h",
            ["layers_block_type", "head_dim"],
            {"hybrid_override_pattern": "M-*ME", "num_hidden_layers": 5, "attention_head_dim": 32},
        ),
    ],
)
def test_a_config_as_its_publisher_spells_it_means_the_same(tmp_path, family, left_out, published):
    model = families.build(family)
    edit_config(families.save(model, tmp_path), left_out, **published)
    assert distance(model, tmp_path) < 0.02


def test_the_layers_that_predict_further_tokens_are_left_out(tmp_path):
    model = families.build("glm4_moe_lite")
    tensors = dict(tiny.read_tensors(families.save(model, tmp_path)))
    tiny.write_safetensors(
        tmp_path / "model.safetensors", tensors | {"model.layers.2.enorm.weight": np.ones(64)}
    )
    assert distance(model, tmp_path) < 0.02


def test_gpt_osss_experts_in_mxfp4_match_transformers_own_reading_of_them(tmp_path):
    model, rng = families.build("gpt_oss"), np.random.default_rng(0)
    packed = {}
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
            blocks, scales = rng.integers(256, size=(*shape, 16)), rng.integers(122, 125, shape)
            packed |= {f"{name}_blocks": blocks.astype(np.uint8), f"{name}_scales": scales.astype(np.uint8)}
            parts = (torch.from_numpy(packed[f"{name}_{part}"]) for part in ("blocks", "scales"))
            stack.data = convert_moe_packed_tensors(*parts).float()
    tensors = {
        name: x for name, x in tiny.read_tensors(families.save(model, tmp_path)) if name[-5:] != "_proj"
    }
    safetensors.numpy.save_file(tensors | packed, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert distance(model, tmp_path) < 0.02
    experts = record_plan(checkpoint_of(tmp_path, "auto")).ops_of(Experts)[0]
    assert {weight.form.value for weight in experts.matrices()} == {"mxfp4"}


def test_longrope_takes_its_short_factors_within_the_original_context(tmp_path):
    model = families.build("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=128)
    expected = torch.from_numpy(their_logits(model)).log_softmax(1)[range(75), TOKENS[1:]].numpy()

    def gap(context):
        with LLM(tmp_path, weights="bf16", draft="off", context=context) as llm:
            return np.abs(llm.score(TOKENS) - expected).max()

    edit_config(families.save(model, tmp_path), rope_scaling={"type": "su"})
    assert gap(128) < 0.02 < gap(129) == gap(None)


@pytest.mark.parametrize(("stated", "warns"), [(0.8782488, False), (1.1386294, False), (0.7, True)])
def test_a_gguf_files_yarn_attn_factor_is_not_the_scale(tiny_folder, tmp_path, caplog, stated, warns):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 64, "yarn_attn_factor": stated}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    plan = record_plan(checkpoint_of(tiny.write_gguf(tiny_folder, tmp_path / "m.gguf", metadata=metadata)))
    assert plan.ops_of(RopeCache)[0].rope.scale == pytest.approx(1.1386, abs=1e-4)
    assert ("yarn_attn_factor of 0.7" in caplog.text) == warns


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
    "gemma4_text": [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps"),
    ],
    "gpt_oss": [
        ({"swiglu_limit": 5.0}, "swiglu_limit"),
        ({"per_layer_config": {"0": {}}}, "per_layer_config"),
    ],
    "deepseek_v3": [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"n_group": 4}, "n_group of 4"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank"),
        ({"v_head_dim": 48}, "v_head_dim is 48"),
    ],
    "lfm2": [({"conv_bias": True}, "conv_bias")],
    "nemotron_h": [
        ({"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ({"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ({"n_groups": 5}, "5 groups"),
        ({"layers_block_type": ["mamba"]}, "no full_attention"),
    ],
    "phi3": [({"rope_parameters": LONGROPE | {"short_factor": [1.0]}}, "short_factor must list 6")],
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
