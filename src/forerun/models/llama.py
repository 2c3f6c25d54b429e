"""Llama (Touvron et al., 2023), and the models that share its shape, such as SmolLM2."""

import math

from forerun.models.rope import rope_frequencies
from forerun.models.source import Source
from forerun.plan.ops import Plan, Rope, Tensor
from forerun.plan.record import Recorder
from forerun.plan.shapes import CacheShape
from forerun.plan.weights import Weight


def llama(source: Source) -> Plan:
    source.require(hidden_act="silu", attention_bias=False, mlp_bias=False, partial_rotary_factor=1)
    source.require(num_local_experts=0)  # GGUF files of Mixtral call themselves llama
    width, inner = source.count("hidden_size"), source.count("intermediate_size")
    layers, vocabulary = source.count("num_hidden_layers"), source.count("vocab_size")
    heads = source.count("num_attention_heads")
    kv_heads, head_size = source.count("num_key_value_heads", heads), source.count("head_dim", width // heads)
    eps = source.number("rms_norm_eps", 1e-6)
    if heads % kv_heads:
        raise source.refusal(f"its {heads} attention heads do not divide among {kv_heads} KV heads")
    if head_size % 16 or head_size > 512:
        raise source.refusal(f"its head size is {head_size}; forerun needs a multiple of 16, up to 512")

    f = Recorder(CacheShape(layers, kv_heads, head_size), Rope(rope_frequencies(source, head_size)))

    def block(x: Tensor, layer: int) -> Tensor:
        def weight(name: str, *shape: int) -> Weight:
            return source.weight(f"model.layers.{layer}.{name}.weight", *shape)

        h = f.norm(x, weight("input_layernorm", width), eps)
        q = f.matmul(h, weight("self_attn.q_proj", heads * head_size, width))
        k = f.matmul(h, weight("self_attn.k_proj", kv_heads * head_size, width))
        v = f.matmul(h, weight("self_attn.v_proj", kv_heads * head_size, width))
        h = f.attention(q, k, v, layer, scale=1 / math.sqrt(head_size))
        x = f.matmul(h, weight("self_attn.o_proj", width, heads * head_size), residual=x)

        h = f.norm(x, weight("post_attention_layernorm", width), eps)
        h = f.gated_matmul(h, weight("mlp.gate_proj", inner, width), weight("mlp.up_proj", inner, width))
        return f.matmul(h, weight("mlp.down_proj", width, inner), residual=x)

    table = source.weight("model.embed_tokens.weight", vocabulary, width)
    x = f.embed(table)
    for layer in range(layers):
        x = block(x, layer)
    x = f.norm(x, source.weight("model.norm.weight", width), eps)

    if source.config.get("tie_word_embeddings"):
        source.skip("lm_head.weight")
        return f.finish(f.matmul(x, table))
    return f.finish(f.matmul(x, source.weight("lm_head.weight", vocabulary, width)))
