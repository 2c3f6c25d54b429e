"""A GGUF file's metadata as the config that transformers would have."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from forerun.errors import ForerunError
from forerun.load.gguf_file import Metadata, TensorInfo
from forerun.load.text import printable

# Keys that change the arithmetic, each with the values that leave it alone.
_ARITHMETIC = {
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
_YARN = ("beta_fast", "beta_slow", "attn_factor")
_SCALING = {
    f"rope.scaling.{key}"
    for key in ("type", "factor", "original_context_length", "finetuned", *(f"yarn_{x}" for x in _YARN))
}
_MOST_BLOCKS = 1 << 16

_log = logging.getLogger("forerun")


class GgufKeys:
    """The keys under the architecture's name. It notes which of them were read."""

    def __init__(self, metadata: Metadata, architecture: str, tensors: Sequence[TensorInfo]) -> None:
        self.metadata = metadata
        self._tensors = tensors
        self._prefix = f"{architecture}."
        self._read: set[str] = set()

    def full_name(self, key: str) -> str:
        self._read.add(key)
        return self._prefix + key

    def raw(self, key: str) -> Any:
        return self.metadata.values.get(self.full_name(key))

    def number(self, key: str) -> float | None:
        return self.metadata.get(self.full_name(key), float)

    def count(self, key: str) -> int:
        return self.metadata.get(self.full_name(key), int) or 0

    def size(self, key: str, default: int | None = None) -> int:
        name = self.full_name(key)
        value = self.metadata.need(name, int) if default is None or name in self.metadata.values else default
        if value <= 0:
            raise ForerunError(f"{self.metadata.path}: {name!r} must be positive, not {value}")
        return value

    def has(self, tensor: str) -> bool:
        return any(x.name == tensor for x in self._tensors)

    def rows_of(self, module: str) -> int:
        """The outputs of the first block's matrix of this name, or 0. For files that misstate a size."""
        shapes = (x.shape for x in self._tensors if x.name.endswith(f".{module}.weight"))
        return next((shape[-2] for shape in shapes if len(shape) > 1), 0)

    def by_layer(self, key: str, default: int = 0) -> list[int]:
        """The key's value for each block, whether it states one for all or lists them."""
        blocks, name = min(self.size("block_count"), _MOST_BLOCKS), self.full_name(key)
        if type(self.raw(key)) is not list:
            return [self.count(key) or default] * blocks
        values = self.metadata.list_of(name, int)
        if len(values) != blocks:
            raise ForerunError(f"{self.metadata.path}: {name!r} must list {blocks} layers, not {len(values)}")
        return values

    def largest(self, key: str, default: int | None = None) -> int:
        """A size that may differ by layer. A layer that differs unawares is refused for its shapes."""
        return max(1, *self.by_layer(key)) if type(self.raw(key)) is list else self.size(key, default)

    def layer_types(self, key: str, kind: str, layers: int) -> list[str] | None:
        """If the key lists a flag for each layer, `kind` where it is set."""
        flags = self.raw(key)
        return [kind if x else "full_attention" for x in flags[:layers]] if type(flags) is list else None

    def refuse_unread(self) -> None:
        """Refuses a key that changes the arithmetic, unless the architecture has read it."""
        for name, value in self.metadata.values.items():
            key = name.removeprefix(self._prefix)
            if key == name or key in self._read or key in _SCALING:
                continue
            matters = key in _ARITHMETIC or key.startswith("rope.scaling")
            if matters and value not in (None, *_ARITHMETIC.get(key, (0,))):
                raise ForerunError(f"{self.metadata.path}: forerun lacks {printable(name)}={value!r:.40}")


def decoder_config(keys: GgufKeys, eps: float | None = None) -> dict[str, Any]:
    """What the keys that all decoders have say. Where a file is silent, llama.cpp's code decides.

    `eps` is for a family whose norms are not RMSNorm.
    """
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim, experts = keys.size("attention.key_length", hidden // heads), keys.count("expert_count")
    no_mlp = experts and not keys.raw("feed_forward_length")  # Ollama's converter then writes 0
    config: dict[str, Any] = {
        "hidden_size": hidden,
        "intermediate_size": 1 if no_mlp else keys.largest("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count") - keys.count("nextn_predict_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.largest("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "vocab_size": len(keys.metadata.list_of("tokenizer.ggml.tokens", str)),
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": eps or keys.metadata.need(keys.full_name("attention.layer_norm_rms_epsilon"), float),
        "rope_parameters": _rope(keys),
    }
    if (rotated := keys.size("rope.dimension_count", head_dim)) != head_dim:
        config["partial_rotary_factor"] = rotated / head_dim
    if experts:
        config["num_local_experts"] = experts
    if head_layers := keys.count("nextn_predict_layers"):
        config["mtp_num_hidden_layers"] = head_layers
    if type(labels := keys.raw("classifier.output_labels")) is list:
        config["id2label"] = {str(number): label for number, label in enumerate(labels)}
    return config


def _rope(keys: GgufKeys) -> dict[str, Any]:
    """llama3 scaling is not here: a GGUF file carries it as the tensor rope_freqs.weight."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base") or 10000.0}
    factor = keys.number("rope.scaling.factor") or keys.number("rope.scale_linear")
    kind = keys.metadata.get(keys.full_name("rope.scaling.type"), str) or "linear"
    if kind == "none" or (kind == "linear" and factor in (None, 0.0, 1.0)):
        return rope
    rope |= {"rope_type": kind, "factor": factor or 1.0}
    if original := keys.count("rope.scaling.original_context_length"):
        rope["original_max_position_embeddings"] = original
    rope |= {name: value for name in _YARN if (value := keys.number(f"rope.scaling.yarn_{name}"))}
    # The converter writes transformers' attention_factor here, or else an attn_factor, which transformers
    # ignores. llama.cpp ignores both. Published files hold the usual scale, or its inverse.
    if (stated := rope.pop("attn_factor", None)) and kind == "yarn":
        usual = 1 + 0.1 * math.log(max(rope["factor"], 1))
        if not any(math.isclose(stated, x, rel_tol=1e-3) for x in (usual, 1 / usual)):
            _log.warning(
                "%s: its yarn_attn_factor of %.4g is ambiguous; as in llama.cpp, the usual %.4g is taken",
                *(keys.metadata.path, stated, usual),
            )
    return rope
