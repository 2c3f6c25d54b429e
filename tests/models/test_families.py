import converter
import families
import numpy as np
import pytest
from models.replay import YARN, checkpoint_of, replayed, their_logits

from forerun.models import record_plan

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
