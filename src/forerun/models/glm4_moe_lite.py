"""GLM-4.7-Flash (Z.ai, 2026): DeepSeek V3 with other defaults. Its GGUF files call themselves deepseek2."""

from dataclasses import replace

from forerun.models import deepseek_v3

ARCHITECTURE = replace(
    deepseek_v3.ARCHITECTURE,
    model_type="glm4_moe_lite",
    defaults={
        "first_k_dense_replace": 1,
        "q_lora_rank": 768,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.8,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
    },
    gguf={},
)
