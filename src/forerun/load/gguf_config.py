"""A GGUF file's metadata as the config that transformers would have."""

from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError
from forerun.load.gguf_file import Metadata
from forerun.load.gguf_vocabulary import LLAMA3_BOS
from forerun.load.text import printable

# Keys that would change the arithmetic, each with the values that leave it alone.
_LACKED = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.indexer.head_count": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}
_SCALING = {
    f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length", "finetuned", *_YARN)
}


@dataclass(frozen=True)
class _Keys:
    """The keys under the architecture's name."""

    metadata: Metadata
    family: str

    def raw(self, key: str) -> Any:
        return self.metadata.values.get(f"{self.family}.{key}")

    def number(self, key: str) -> float | None:
        return self.metadata.get(f"{self.family}.{key}", float)

    def count(self, key: str) -> int:
        return self.metadata.get(f"{self.family}.{key}", int) or 0

    def size(self, key: str, default: int | None = None) -> int:
        name = f"{self.family}.{key}"
        value = self.metadata.need(name, int) if default is None or name in self.metadata.values else default
        if value <= 0:
            raise ForerunError(f"{self.metadata.path}: {name!r} must be positive, not {value}")
        return value

    def layer_types(self, key: str, kind: str, layers: int) -> list[str]:
        return [kind if flag else "full_attention" for flag in self.raw(key)[:layers]]


def read_config(metadata: Metadata, family: str) -> dict[str, Any]:
    keys = _Keys(metadata, family)
    stated = (key.removeprefix(f"{family}.") for key in metadata.values)
    unknown = {key: (0,) for key in stated if key.startswith("rope.scaling") and key not in _SCALING}
    for key, harmless in (unknown | _LACKED).items():
        if keys.raw(key) not in (None, *harmless):
            name = f"{family}.{printable(key)}"
            raise ForerunError(f"{metadata.path}: forerun lacks {name}={keys.raw(key)!r:.40}")
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim, experts = keys.size("attention.key_length", hidden // heads), keys.count("expert_count")
    config: dict[str, Any] = {
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length", 1 if experts else None),
        "num_hidden_layers": keys.size("block_count") - keys.count("nextn_predict_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "vocab_size": len(metadata.list_of("tokenizer.ggml.tokens", str)),
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": metadata.need(f"{family}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(keys),
    }
    if (rotated := keys.size("rope.dimension_count", head_dim)) != head_dim or family == "qwen35":
        config["partial_rotary_factor"] = rotated / head_dim
    if experts:
        config["num_local_experts"] = experts
    if head_layers := keys.count("nextn_predict_layers"):
        config["mtp_num_hidden_layers"] = head_layers
    return config | _own(keys, config)


def _own(keys: _Keys, config: dict[str, Any]) -> dict[str, Any]:
    """What one architecture adds. Where a file is silent, llama.cpp's code decides."""
    layers, window = config["num_hidden_layers"], keys.count("attention.sliding_window")
    match keys.family:
        case "llama" | "mistral3" if window:
            return {"model_type": "mistral", "sliding_window": window}
        case "qwen3moe":
            active = keys.size("expert_used_count")
            inner = keys.size("expert_feed_forward_length", config["intermediate_size"] // active)
            return {"num_experts_per_tok": active, "moe_intermediate_size": inner, "norm_topk_prob": True}
        case "qwen35":
            value_heads = keys.size("ssm.time_step_rank")
            own: dict[str, Any] = {
                "full_attention_interval": keys.size("full_attention_interval", 4),
                "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
                "linear_num_key_heads": keys.size("ssm.group_count"),
                "linear_key_head_dim": keys.size("ssm.state_size"),
                "linear_num_value_heads": value_heads,
                "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
                "cyclic_value_heads": keys.raw("ssm.v_head_reordered") is not False,
            }
            if type(keys.raw("attention.recurrent_layers")) is list:
                own["layer_types"] = keys.layer_types(
                    "attention.recurrent_layers", "linear_attention", layers
                )
            return own
        case "gemma3":
            # Only the 27B, known by its depth, does not scale by its head size.
            scalar = config["hidden_size"] // config["num_attention_heads"] if layers == 62 else None
            own = {
                "query_pre_attn_scalar": scalar or config["head_dim"],
                "sliding_window": window,
                "local_rope_parameters": {"rope_theta": keys.number("rope.freq_base_swa") or 10000.0},
            }
            pattern = "attention.sliding_window_pattern"
            if window and type(keys.raw(pattern)) is list:
                return own | {"layer_types": keys.layer_types(pattern, "sliding_attention", layers)}
            return own | {"sliding_window_pattern": keys.size(pattern, 6) if window else 1}
        case "bitnet":  # Microsoft's model has Llama 3's vocabulary; the reproductions before it use SiLU
            official = LLAMA3_BOS in keys.metadata.list_of("tokenizer.ggml.tokens", str)
            return {"hidden_act": keys.raw("hidden_activation") or ("relu2" if official else "silu")}
    return {}


def _rope(keys: _Keys) -> dict[str, Any]:
    """llama3 scaling is not here: a GGUF file carries it as the tensor rope_freqs.weight."""
    rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base") or 10000.0}
    factor = keys.number("rope.scaling.factor") or keys.number("rope.scale_linear")
    kind = keys.metadata.get(f"{keys.family}.rope.scaling.type", str) or "linear"
    if kind == "none" or (kind == "linear" and factor in (None, 0.0, 1.0)):
        return rope
    rope |= {"rope_type": kind, "factor": factor or 1.0}
    if original := keys.count("rope.scaling.original_context_length"):
        rope["original_max_position_embeddings"] = original
    return rope | {
        ours: value for key, ours in _YARN.items() if (value := keys.number(f"rope.scaling.{key}"))
    }
