"""Ollama converts Gemma 3 and Qwen3.5 itself. What its files mean follows its own loader."""

from dataclasses import replace
from typing import Any

from forerun.load.gguf_file import Metadata


def restated(metadata: Metadata, family: str) -> Metadata:
    """The metadata as llama.cpp's converter would have written it."""
    values = metadata.values
    if family == "gemma3" and "gemma3.rope.freq_base" not in values:
        return replace(metadata, values=_gemma3(values))
    kv_heads = values.get("qwen35.attention.head_count_kv")
    if type(kv_heads) is list and len(counts := set(filter(_is_count, kv_heads))) == 1:
        own = {"head_count_kv": counts.pop(), "recurrent_layers": [count == 0 for count in kv_heads]}
        return replace(metadata, values=values | {f"qwen35.attention.{key}": x for key, x in own.items()})
    return metadata


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _gemma3(values: dict[str, Any]) -> dict[str, Any]:
    implied = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": values.get("gemma3.rope.global.freq_base", 1e6),
        "gemma3.rope.freq_base_swa": values.get("gemma3.rope.local.freq_base"),
        "tokenizer.ggml.add_space_prefix": False,
    }
    match values.get("gemma3.block_count"):
        case 26:  # the 1B's file states a cap that the model does not have
            return implied | values | {"gemma3.final_logit_softcapping": None}
        case 34 | 48 | 62:  # the larger ones' files leave out their linear scaling
            implied["gemma3.rope.scaling.factor"] = 8.0
    return implied | values
