"""Multi-head latent attention (DeepSeek-AI, 2024), with the latent in the cache.

The matrix that would expand a latent to each head's key is applied to the query instead, and the one for the
values to the result. So all heads share one cached row: the part with rope, and then the latent.
"""

import math
from typing import Any

import numpy as np

from forerun.load.derived import rearranged, reordered, row_range
from forerun.load.gguf_config import GgufKeys
from forerun.load.gguf_mapping import weight_names
from forerun.models.decoder import Layer
from forerun.models.rope import pairs_in_halves, sharpening
from forerun.plan.ops import Tensor
from forerun.plan.weights import Weight

_EPS = 1e-6  # of the two inner norms, whatever the config says of the others
_MOST_CACHED = 576


def latent_attention(x: Tensor, layer: Layer, residual: Tensor) -> Tensor:
    """The decoder's head size is that of the part with rope."""
    model, reader, f, own = layer.model, layer.model.reader, layer.model.f, layer.within("self_attn")
    heads, turned = model.heads, model.head_size
    rank, plain, size = map(reader.whole_groups, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    if turned + rank > _MOST_CACHED:
        raise reader.refusal(f"forerun needs kv_lora_rank and qk_rope_head_dim to fit in {_MOST_CACHED}")
    order = pairs_in_halves(1, turned) if reader.config.get("rope_interleave", True) else np.arange(turned)

    def normed(h: Tensor, name: str) -> Tensor:
        return f.norm(h, own.weight(f"{name}_layernorm.weight", h.width), _EPS)

    down = own.weight("kv_a_proj_with_mqa.weight", rank + turned, x.width)
    latent, k = f.matmul(x, row_range(down, 0, rank)), f.matmul(x, reordered(down, rank + order))
    if q_rank := reader.count("q_lora_rank", 0, least=0):
        x = normed(own.linear(x, "q_a_proj", q_rank), "q_a")
    queries = own.weight("q_b_proj.weight" if q_rank else "q_proj.weight", heads * (plain + turned), x.width)
    rows = np.arange(queries.rows).reshape(heads, -1)
    q, q_turned = (
        f.matmul(x, reordered(queries, rows[:, part].ravel())) for part in (slice(plain), plain + order)
    )

    keys, values = _expansions(own, rank, plain, size)
    q = f.concat(q_turned, f.matmul(q, keys, heads=heads), heads=heads)
    k, scale = f.concat(k, normed(latent, "kv_a")), _sharpening(layer) / math.sqrt(plain + turned)
    h = f.slice(f.attention(q, k, None, k.width, scale, model.rope), turned, k.width, heads)
    return own.output(f.matmul(h, values, heads=heads), "o_proj", residual)


def _expansions(own: Layer, rank: int, plain: int, size: int) -> tuple[Weight, Weight]:
    """From each head's query to a latent, and from a latent to each head's value."""
    heads = own.model.heads
    if own.has("k_b_proj.weight"):  # as llama.cpp's converter has them ready
        own.model.reader.skip(f"{own.prefix}kv_b_proj.")  # some files hold both
        return own.weight("k_b_proj.weight", heads * rank, plain), own.weight(
            "v_b_proj.weight", heads * size, rank
        )
    both = own.weight("kv_b_proj.weight", heads * (plain + size), rank)
    keys = rearranged(
        both, (heads * rank, plain), lambda x: x.reshape(heads, -1, rank)[:, :plain].swapaxes(1, 2)
    )
    return keys, reordered(both, np.arange(both.rows).reshape(heads, -1)[:, plain:].ravel())


def _sharpening(layer: Layer) -> float:
    """YaRN's scale is for the whole head here, and not only for the part with rope."""
    reader = layer.model.reader
    rope = reader.config["rope_parameters"]
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1
    scale = sharpening(reader.number("factor", within=rope), reader.number("mscale_all_dim", within=rope))
    return scale * scale


def latent_config(keys: GgufKeys, config: dict[str, Any]) -> dict[str, Any]:
    """What changes in a decoder's `config`. Older files state the sizes of expanded heads alone."""
    turned, rope = keys.size("rope.dimension_count"), config["rope_parameters"]
    if stated := keys.number("rope.scaling.yarn_log_multiplier"):
        rope = rope | dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * stated, 6))
    return {
        "rope_parameters": rope,
        "partial_rotary_factor": 1,
        "q_lora_rank": keys.count("attention.q_lora_rank"),
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys.size("attention.key_length_mla", config["head_dim"]) - turned,
        "v_head_dim": keys.count("attention.value_length_mla") or keys.size("attention.value_length"),
    }


LATENT_NAMES = weight_names(
    attn_q_a="self_attn.q_a_proj",
    attn_q_a_norm="self_attn.q_a_layernorm",
    attn_q_b="self_attn.q_b_proj",
    attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa",
    attn_kv_a_norm="self_attn.kv_a_layernorm",
    attn_kv_b="self_attn.kv_b_proj",
    attn_k_b="self_attn.k_b_proj",
    attn_v_b="self_attn.v_b_proj",
)
