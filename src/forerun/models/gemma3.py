"""Gemma 3's language model (Gemma Team, 2025): five local layers to a global one, and norms on both sides."""

import math

from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.models.rope import read_rope
from forerun.plan.ops import Activation, Plan, Tensor


def gemma3(reader: CheckpointReader) -> Plan:
    # The published multimodal configs leave out whatever equals transformers' default.
    reader.assume(vocab_size=262208, num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    reader.assume(sliding_window=4096, tie_word_embeddings=True, rope_theta=1e6)
    reader.require(hidden_activation="gelu_pytorch_tanh", attention_bias=False, partial_rotary_factor=1)
    reader.require(final_logit_softcapping=0, attn_logit_softcapping=0, use_bidirectional_attention=False)
    period = reader.count("sliding_window_pattern", 6)
    windows = reader.windows(lambda number: (number + 1) % period > 0)
    scale = 1 / math.sqrt(reader.number("query_pre_attn_scalar", 256))
    model = Decoder(reader, zero_centred=True)
    local_rope = read_rope(reader, model.head_size, "local_rope_parameters")

    def block(x: Tensor, layer: Layer) -> Tensor:
        window = windows[layer.number]
        q, k, v = layer.qkv(layer.norm(x, "input_layernorm"))
        h = layer.attention(layer.qk_norm(q, k, v), window, local_rope if window else None, scale)
        x = model.f.add(x, layer.norm(layer.output(h, "self_attn.o_proj"), "post_attention_layernorm"))

        h = layer.gated(layer.norm(x, "pre_feedforward_layernorm"), Activation.GELU)
        return model.f.add(x, layer.norm(layer.output(h, "mlp.down_proj"), "post_feedforward_layernorm"))

    return model.record(block, embedding_scale=math.sqrt(model.width))
