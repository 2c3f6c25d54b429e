"""GLM-4.7-Flash (Z.ai, 2026): DeepSeek V3 with other defaults. llama.cpp's files call it deepseek2."""

from dataclasses import replace

from forerun.load.gguf_file import Metadata
from forerun.models import deepseek_v3


def _from_ollama(metadata: Metadata) -> Metadata:
    """Its files have a head's sizes in the plain keys, and the latent's where llama.cpp has a head's."""
    swapped = ("glm4moelite.attention.key_length_mla", "glm4moelite.attention.value_length_mla")
    return replace(metadata, values={key: x for key, x in metadata.values.items() if key not in swapped})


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
    gguf={"glm4moelite": replace(deepseek_v3.GGUF, restated=_from_ollama)},
)
