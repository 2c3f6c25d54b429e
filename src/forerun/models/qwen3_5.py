"""Qwen3.5's language model: three Gated DeltaNet layers to one of gated attention, and its MTP head."""

from dataclasses import replace

import numpy as np

from forerun import _native
from forerun.load.derived import reordered, vector
from forerun.models.decoder import Decoder, Layer
from forerun.models.head import Head
from forerun.models.reader import MOST_PARTS, CheckpointReader
from forerun.plan.ops import Activation, Plan, Tensor
from forerun.plan.record import expose
from forerun.plan.shapes import StateShape
from forerun.plan.weights import Weight


def qwen3_5(reader: CheckpointReader) -> Plan:
    period = reader.count("full_attention_interval", 4)
    linear = reader.layers_of("linear_attention", lambda number: (number + 1) % period > 0)
    if all(linear):
        raise reader.refusal("its layer_types have no full_attention, which forerun needs")
    state = _state(reader, sum(linear))
    model = _decoder(reader, linear.count(False), state if state.layers else None)

    def block(x: Tensor, layer: Layer) -> Tensor:
        recurrent = linear[layer.number]
        layer = replace(layer, number=linear[: layer.number].count(recurrent))  # among its own kind
        return layer.swiglu(_delta_net(x, layer, state) if recurrent else _gated_attention(x, layer))

    return model.record(block)


def qwen3_5_head(reader: CheckpointReader) -> Head:
    """One more block of attention, which reads the next token beside the final hidden state."""
    reader.require(mtp_num_hidden_layers=1)
    model = _decoder(reader, 1, None)
    f, head, layer = model.f, Layer(model, "mtp."), Layer(model, "mtp.layers.0.")
    table, logits = model.table(), model.head()
    if reader.has("mtp.embed_tokens.weight"):
        table = head.weight("embed_tokens.weight", *table.shape)
    if reader.has("mtp.lm_head.weight"):
        logits = head.weight("lm_head.weight", *logits.shape)

    token = head.norm(f.embed(table), "pre_fc_norm_embedding")
    x = head.output(f.join(token, head.norm(f.hidden(model.width), "pre_fc_norm_hidden")), "fc")
    x = f.mark("final", head.norm(layer.swiglu(_gated_attention(x, layer)), "norm"))
    plan = expose(f.finish(f.matmul(x, logits)), ["final"])
    return Head(plan, plan, ("final",))


def _decoder(reader: CheckpointReader, attention_layers: int, state: StateShape | None) -> Decoder:
    reader.assume(head_dim=256, partial_rotary_factor=0.25)
    reader.require(hidden_act="silu", attention_bias=False, attn_output_gate=True)
    if reader.config.get("output_gate_type") != "swish":
        reader.require(output_gate_type="silu")
    return Decoder(reader, attention_layers, state, zero_centred=True)


def _gated_attention(x: Tensor, layer: Layer) -> Tensor:
    model, f = layer.model, layer.model.f
    both = layer.weight("self_attn.q_proj.weight", 2 * model.heads * model.head_size, x.width)
    rows = np.arange(both.rows).reshape(model.heads, 2, -1)  # each head's query, then its gate

    h = layer.norm(x, "input_layernorm")
    q, gate = (f.matmul(h, reordered(both, rows[:, half].ravel())) for half in (0, 1))
    k, v = (layer.linear(h, f"self_attn.{name}_proj", model.kv_heads * model.head_size) for name in "kv")
    h = f.gated(layer.attention(layer.qk_norm(q, k, v)), gate, Activation.SIGMOID)
    return layer.output(h, "self_attn.o_proj", residual=x)


def _delta_net(x: Tensor, layer: Layer, state: StateShape) -> Tensor:
    f, h, heads = layer.model.f, layer.norm(x, "input_layernorm"), state.value_heads
    layer = replace(layer, prefix=layer.prefix + "linear_attn.")
    kernel = layer.weight("conv1d.weight", state.channels, state.taps)
    taps = vector(kernel.name, state.channels * state.taps, kernel.floats)

    mixed = layer.linear(h, "in_proj_qkv", state.channels)
    z = layer.linear(h, "in_proj_z", heads * state.value_size)
    a, b = (layer.linear(h, f"in_proj_{name}", heads) for name in "ab")
    h = f.delta_net(mixed, a, b, taps, _rates(layer, heads), layer.weight("dt_bias", heads), layer.number)
    h = f.norm(h, layer.weight("norm.weight", state.value_size), layer.model.eps)  # not centred on zero
    return layer.output(f.gated(h, z, Activation.SILU), "out_proj", residual=x)


def _rates(layer: Layer, heads: int) -> Weight:
    if layer.model.reader.format == "gguf":
        return layer.weight("A", heads)
    logs = layer.weight("A_log", heads)
    return vector(logs.name, heads, lambda: -np.array([_native.exp(x) for x in logs.floats().tolist()]))


def _state(reader: CheckpointReader, layers: int) -> StateShape:
    key_heads, value_heads = (
        reader.count(f"linear_num_{side}_heads", most=MOST_PARTS) for side in ("key", "value")
    )
    key_size, value_size = (reader.head_size(f"linear_{side}_head_dim") for side in ("key", "value"))
    taps = reader.count("linear_conv_kernel_dim", 4, most=8)
    if value_heads % key_heads:
        raise reader.refusal(
            f"its {value_heads} linear value heads do not divide among {key_heads} key heads"
        )
    cyclic = bool(reader.config.get("cyclic_value_heads"))
    return StateShape(layers, key_heads, value_heads, key_size, value_size, taps, cyclic=cyclic)
