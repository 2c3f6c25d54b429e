"""Qwen4's mixture: Qwen3.8-Flash-Next with defaults for the indexer."""

from dataclasses import replace

from forerun.models import qwen4_exp

_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}

ARCHITECTURE = replace(
    qwen4_exp.ARCHITECTURE,
    model_type="qwen4_moe_text",
    defaults={**qwen4_exp.ARCHITECTURE.defaults, **_INDEXER},
    gguf={},
)
