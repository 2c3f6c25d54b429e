"""Qwen3.5's language model: three Gated DeltaNet layers to one of gated attention, and its MTP head."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.load import Checkpoint
from forerun.load.derived import reordered
from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_file import Metadata
from forerun.load.gguf_mapping import GgufMapping, weight_names
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import mtp, qwen3, qwen3_vl
from forerun.models.architecture import Architecture, PublishedHead
from forerun.models.decoder import Decoder, Layer
from forerun.models.head import Head
from forerun.models.mamba2 import decay_rates
from forerun.models.reader import MOST_PARTS, CheckpointReader
from forerun.models.rope import on_three_axes
from forerun.plan.ops import Activation, Plan, Tensor
from forerun.plan.shapes import StateGroup
from forerun.plan.weights import Weight

Sublayer = Callable[[Layer, Tensor], Tensor]  # with its norm and its residual


def plan(reader: CheckpointReader, mlp: Sublayer = Layer.swiglu) -> Plan:
    linear = linear_layers(reader)
    state = state_shape(reader, sum(linear))
    model = _decoder(reader)

    def block(x: Tensor, layer: Layer) -> Tensor:
        h = layer.norm(x, "input_layernorm")
        return mlp(
            layer, delta_net(h, layer, state, x) if linear[layer.number] else gated_attention(h, layer, x)
        )

    return model.record(block)


def mtp_head(reader: CheckpointReader, mlp: Sublayer = Layer.swiglu) -> Head:
    reader.require(mtp_num_hidden_layers=1)

    def block(x: Tensor, layer: Layer) -> Tensor:
        return mlp(layer, gated_attention(layer.norm(x, "input_layernorm"), layer, x))

    return mtp.mtp_head(_decoder(reader), block)


def _decoder(reader: CheckpointReader) -> Decoder:
    if reader.config.get("output_gate_type") != "swish":
        reader.require(output_gate_type="silu")
    model = Decoder(reader, zero_centred=True)
    model.rope = on_three_axes(model.rope, reader, (11, 11, 10))
    return model


def linear_layers(reader: CheckpointReader) -> list[bool]:
    period = reader.count("full_attention_interval", 4)
    return reader.recurrent_layers("linear_attention", lambda number: (number + 1) % period > 0)


def gated_attention(
    h: Tensor,
    layer: Layer,
    residual: Tensor | None,
    attend: Callable[[Layer, tuple[Tensor, Tensor, Tensor]], Tensor] = Layer.attention,
) -> Tensor:
    model, f = layer.model, layer.model.f
    heads = {"q": 2 * model.heads, "k": model.kv_heads, "v": model.kv_heads}
    sizes = {f"self_attn.{name}_proj": count * model.head_size for name, count in heads.items()}
    both, *kv = layer.parts("linear_attn.in_proj_qkv", sizes, h.width)  # GGUF has one name for both
    rows = np.arange(both.rows).reshape(model.heads, 2, -1)  # each head's query, then its gate

    q, gate = (f.matmul(h, reordered(both, rows[:, half].ravel())) for half in (0, 1))
    k, v = (f.matmul(h, weight) for weight in kv)
    h = f.gated(attend(layer, layer.qk_norm(q, k, v)), gate, Activation.SIGMOID)
    return layer.output(h, "self_attn.o_proj", residual)


def delta_net(
    h: Tensor, layer: Layer, state: StateGroup, residual: Tensor | None, gate: Activation = Activation.SILU
) -> Tensor:
    f, heads = layer.model.f, state.value_heads
    layer = layer.within("linear_attn")
    taps = layer.flat("conv1d.weight", state.channels, state.taps)

    sizes = {"in_proj_qkv": state.channels, "in_proj_z": heads * state.value_size}
    mixed, z = (f.matmul(h, weight) for weight in layer.parts("in_proj_qkvz", sizes, h.width))
    beta, alpha = layer.parts("in_proj_ba", {"in_proj_b": heads, "in_proj_a": heads}, h.width)
    a, b = f.matmul(h, alpha), f.matmul(h, beta)
    rates, bias = decay_rates(layer, heads), layer.weight("dt_bias", heads)
    h = f.delta_net(f.recurrent_layer(state), mixed, taps, a, b, rates, bias, state.value_size)
    h = f.norm(h, layer.weight("norm.weight", state.value_size), layer.model.eps)  # not centred on zero
    return layer.output(f.gated(h, z, gate), "out_proj", residual)


def state_shape(reader: CheckpointReader, layers: int) -> StateGroup:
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
    return StateGroup(layers, key_heads, value_heads, key_size, value_size, taps, cyclic=cyclic)


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config, value_heads = qwen3_vl.with_sections(decoder_config(keys), keys), keys.size("ssm.time_step_rank")
    kinds = keys.layer_types("attention.recurrent_layers", "linear_attention", config["num_hidden_layers"])
    return config | {
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
        "layer_types": kinds,
        "full_attention_interval": keys.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "cyclic_value_heads": keys.raw("ssm.v_head_reordered") is not False,
    }


def _from_ollama(metadata: Metadata) -> Metadata:
    """Ollama's converter lists each layer's KV heads, with none for a recurrent layer."""
    prefix = f"{metadata.values['general.architecture']}.attention."
    listed = metadata.values.get(f"{prefix}head_count_kv")
    if type(listed) is not list or len(counts := {x for x in listed if type(x) is int and x > 0}) != 1:
        return metadata
    own = {f"{prefix}head_count_kv": counts.pop(), f"{prefix}recurrent_layers": [x == 0 for x in listed]}
    return replace(metadata, values=metadata.values | own)


def _regrouped(checkpoint: Checkpoint) -> Checkpoint:
    """A rotated output may take the value heads in transformers' order. The other tensors then follow it."""
    config, rotation = checkpoint.config, checkpoint.rotation
    if not (rotation and rotation.grouped and config["cyclic_value_heads"]):
        return checkpoint
    rotated = {x in rotation.names for x in checkpoint.tensors if x.endswith("linear_attn.out_proj.weight")}
    if len(rotated) > 1:
        cause = "forerun lacks prism.hadamard.gdn_v_grouped for only some layers"
        raise CheckpointReader(checkpoint).refusal(cause)
    if True not in rotated:
        return checkpoint
    tensors = dict(checkpoint.tensors)
    for name, weight in checkpoint.tensors.items():
        if f"{name.partition('.linear_attn.')[0]}.linear_attn.A" in tensors:
            tensors[name] = _grouped(weight, config)
    return replace(checkpoint, tensors=tensors, config={**config, "cyclic_value_heads": False})


def _grouped(weight: Weight, config: Mapping[str, Any]) -> Weight:
    """Puts DeltaNet's value heads back beside their key heads, so that no step has to reorder its output."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    first, size = 2 * keys * config["linear_key_head_dim"], config["linear_value_head_dim"]
    name = weight.name.partition(".linear_attn.")[2].removesuffix(".weight")
    merged = 2 if name in ("in_proj_qkvz", "in_proj_ba") else 1
    match name:
        case "in_proj_qkv" | "in_proj_qkvz" | "conv1d":
            pass
        case "in_proj_z":
            first = 0
        case "in_proj_a" | "in_proj_b" | "in_proj_ba" | "A" | "dt_bias":
            first, size = 0, 1
        case _:
            return weight
    if values % keys or not size or weight.shape[0] != first + merged * values * size:
        return weight  # recording the plan refuses it
    heads = np.arange(first, weight.shape[0]).reshape(merged, -1, keys, size).swapaxes(1, 2)
    return reordered(weight, np.concatenate([np.arange(first), heads.ravel()]))


_DECAYS = {"ssm_a": "linear_attn.A"} | dict.fromkeys(("ssm_dt.bias", "ssm_dt"), "linear_attn.dt_bias")
_DELTA_NET = _DECAYS | weight_names(
    post_attention_norm="post_attention_layernorm",
    attn_qkv="linear_attn.in_proj_qkv",
    attn_gate="linear_attn.in_proj_z",
    attn_qkv_gate="linear_attn.in_proj_qkvz",
    ssm_beta_alpha="linear_attn.in_proj_ba",
    ssm_alpha="linear_attn.in_proj_a",
    ssm_beta="linear_attn.in_proj_b",
    ssm_conv1d="linear_attn.conv1d",
    ssm_norm="linear_attn.norm",
    ssm_out="linear_attn.out_proj",
)
GGUF = GgufMapping(
    layer_names=qwen3.LAYER_NAMES | _DELTA_NET,
    head_names=mtp.GGUF_NAMES,
    config=gguf_config,
    restated=_from_ollama,
    unpermuted=_regrouped,
    pre_tokenizers={"default": PRE_TOKENIZERS["qwen35"]},
)

ARCHITECTURE = Architecture(
    model_type="qwen3_5_text",
    plan=plan,
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25},
    fixed={"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True},
    unquantized=(".in_proj_a.weight", ".in_proj_b.weight", ".in_proj_ba.weight"),  # the decays
    gguf={"qwen35": GGUF},
    head=mtp_head,
    heads=(
        PublishedHead("z-lab/Qwen3.5-4B-DFlash", "Qwen/Qwen3.5-4B"),
        PublishedHead("z-lab/Qwen3.5-9B-DFlash", "Qwen/Qwen3.5-9B"),
        PublishedHead("z-lab/Qwen3.5-27B-DFlash", "Qwen/Qwen3.5-27B"),
        PublishedHead("z-lab/Qwen3.6-27B-DFlash", "Qwen/Qwen3.6-27B"),
    ),
)
