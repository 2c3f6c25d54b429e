"""The language model of Gemma 4's 12B: Gemma 4 with other defaults. Its GGUF files call themselves gemma4."""

from dataclasses import replace

from forerun.models import gemma4

ARCHITECTURE = replace(
    gemma4.ARCHITECTURE,
    model_type="gemma4_unified_text",
    defaults={
        **gemma4.ARCHITECTURE.defaults,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
    },
    gguf={},
)
