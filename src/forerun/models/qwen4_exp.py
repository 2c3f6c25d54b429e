"""Qwen3.8-Flash-Next: Qwen3.5's mixture with several residual streams, sparse attention and hashed n-grams.

The streams lie side by side in one tensor. Hyper-connections, which take the place of the norms, mix them
into a sublayer's input, and add its result to each by a gate.

Its MTP head attends to every position, without the indexer. Past `indexer_budget` tokens, its guesses can
therefore differ from the published code's.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np

from forerun.errors import ForerunError
from forerun.load.derived import matrix, vector
from forerun.load.gguf_config import GgufKeys
from forerun.load.gguf_mapping import weight_names
from forerun.models import mtp, qwen3_5, qwen3_5_moe
from forerun.models.decoder import Decoder, Layer
from forerun.models.head import Head
from forerun.models.reader import CheckpointReader
from forerun.models.rope import turning
from forerun.plan.ops import HIDDEN, Activation, NgramTable, Plan, Tensor
from forerun.plan.passes import expose

_MOST_TAPS = 16  # of a convolution, with the gaps of its dilation
_MOST_HEADS = 48  # that read one key
_SPARSE_KINDS = ("indexed_attention", "qwen_sparse_attention")  # transformers saves either
_PUBLISHED_RATIO = 4
_GGUF_TABLE = "per_layer_token_embd.weight"
_CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")

Sublayer = Callable[[Tensor, Layer], Tensor]


def _mixture(h: Tensor, layer: Layer) -> Tensor:
    return qwen3_5_moe.mixture(h, layer, None, bool(layer.model.reader.config["norm_topk_prob"]))


def plan(reader: CheckpointReader, mlp: Sublayer = _mixture) -> Plan:
    if isinstance(kinds := reader.config.get("layer_types"), list):
        reader = reader.altered(layer_types=["full_attention" if x in _SPARSE_KINDS else x for x in kinds])
    linear = qwen3_5.linear_layers(reader)
    if not any(linear):
        raise reader.refusal("its layer_types have no linear_attention, which forerun needs")
    if reader.config.get("output_gate_type") != "sigmoid":
        reader.require(output_gate_type="silu")
    gate = Activation(reader.config.get("output_gate_type") or "silu")
    state, model = qwen3_5.state_shape(reader, sum(linear)), Decoder(reader, zero_centred=True)
    f, streams = model.f, reader.count("hc_count", least=2, most=64)

    def mixer(h: Tensor, layer: Layer) -> Tensor:
        f.mark(f"layer {layer.number}", h)
        if linear[layer.number]:
            return qwen3_5.delta_net(h, layer, state, None, gate)
        return qwen3_5.gated_attention(h, layer, None, partial(_sparse_attention, h))

    x = f.concat(*[f.embed(model.table())] * streams)
    for number in range(reader.layers):
        layer = Layer(model, f"model.layers.{number}.", number)
        if number + 1 in reader.counts("ple_layer_ids"):
            x = f.add(x, _ngram_features(x, layer.within("ple"), streams))
        x = _block(x, layer, mixer, mlp)
    return _finish(x, Layer(model, "model."))


def mtp_head(reader: CheckpointReader, mlp: Sublayer = _mixture) -> Head:
    """It reads the streams, and adds the next token to each.

    It attends to every position, as the published head does up to `indexer_budget` of them. An indexer
    would need a recurrent state, and a head has none.
    """
    reader.require(mtp_num_hidden_layers=1)
    reader.skip(f"{mtp.BLOCK}self_attn.indexer.")
    model, streams = Decoder(reader, zero_centred=True), reader.count("hc_count", least=2, most=64)
    f, own, width = model.f, Layer(model, "mtp."), model.width
    token = own.norm(f.embed(model.table()), "pre_fc_norm_embedding")
    hidden = own.norm(f.input(HIDDEN, streams * width), "pre_fc_norm_hidden", groups=streams)
    parts = [f.slice(hidden, start, start + width) for start in range(0, hidden.width, width)]
    if own.has("fc.weight"):  # llama.cpp's converter joins the two matrices
        parts = [own.output(f.concat(token, part), "fc") for part in parts]
    else:
        token = own.output(token, "fc_embedding")
        parts = [own.output(part, "fc_hidden", token) for part in parts]
    x = _block(
        f.concat(*parts), Layer(model, mtp.BLOCK), partial(qwen3_5.gated_attention, residual=None), mlp
    )
    step = expose(_finish(x, own), ["streams"])
    return Head(step, step, ("streams",))


def _block(x: Tensor, layer: Layer, mixer: Sublayer, mlp: Sublayer) -> Tensor:
    f, streams = layer.model.f, x.width // layer.model.width
    for name, sublayer in (("attn", mixer), ("mlp", mlp)):
        h, gates = _read_streams(x, layer.within(f"{name}_hyper_connection"), streams)
        added = f.concat(*[f.scale(sublayer(h, layer), 2)] * streams)
        x = f.elementwise(f.scale(gates[0], 1 / streams), Activation.SIGMOID, times=added, plus=x)
    return x


def _finish(x: Tensor, top: Layer) -> Plan:
    f, streams = top.model.f, x.width // top.model.width
    h, _ = _read_streams(f.mark("streams", x), top.within("hyper_connection_mixer"), streams, gated=False)
    return f.finish(f.matmul(f.mark("final", h), top.model.head()))


def _read_streams(x: Tensor, own: Layer, streams: int, gated: bool = True) -> tuple[Tensor, list[Tensor]]:
    """The streams' weighted mean, and if `gated`, the scores by which each will take the result."""
    f, width, x = own.model.f, own.model.width, own.norm(x, "hc_norm", groups=streams)
    rows = {"input_mix_weight_down": own.model.reader.count("hc_lowrank")}
    rows |= {"block_inject_weight": streams} if gated else {}
    low, *gates = (f.matmul(x, weight) for weight in own.parts("down_inject", rows, x.width))
    low = f.elementwise(f.scale(low, 1 / streams), Activation.SILU)
    x, mean = f.gated(x, own.linear(low, "input_mix_weight_up", x.width), Activation.SIGMOID), None
    for start in range(0, x.width, width):
        mean = f.elementwise(f.slice(x, start, start + width), constant=1 / streams, plus=mean)
    assert mean is not None
    return mean, gates


def _sparse_attention(h: Tensor, layer: Layer, qkv: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    model, reader, f, own = layer.model, layer.model.reader, layer.model.f, layer.within("self_attn.indexer")
    heads, size = reader.count("indexer_n_heads", most=_MOST_HEADS), reader.head_size("indexer_head_dim")
    block = reader.count("indexer_compress_ratio", most=_MOST_TAPS)
    blocks, rest = divmod(reader.count("indexer_budget", most=1 << 16), block)
    if rest:
        raise reader.refusal("its indexer_budget must be a multiple of its indexer_compress_ratio")
    if reader.whole_groups("indexer_head_dim") < 2 * len(model.rope.frequencies):
        raise reader.refusal(f"its indexer_head_dim of {size} is narrower than its rope")
    if model.heads > _MOST_HEADS * model.kv_heads:
        raise reader.refusal(f"forerun's sparse attention runs up to {_MOST_HEADS} heads for each KV head")

    rows = {"q_proj": heads * size, "k_proj": size}
    q, k = (f.matmul(h, weight) for weight in own.parts("index_qk_proj", rows, h.width))
    # Each position stores the key of the block that would end there. The rope must be that of its start.
    k = f.convolution(k, vector("block_mean", size * block, lambda: np.full(size * block, 1 / block)))
    k = f.matmul(own.norm(k, "k_layernorm"), matrix("block_start", turning(model.rope, size, 1 - block)))
    index = own.norm(q, "q_layernorm", size), k
    return f.sparse_attention(qkv, index, model.head_size, model.rope, block, blocks)


def _ngram_features(x: Tensor, own: Layer, streams: int) -> Tensor:
    """The per-layer embedding (PLE). Each stream takes as much of it as it agrees with a key of its own."""
    reader, f, width = own.model.reader, own.model.f, own.model.width
    size, gap = reader.count("ple_embed_dim", width), reader.count("ngram_size", least=2, most=_MOST_TAPS)
    taps = reader.count("ple_conv_kernel_size", most=(_MOST_TAPS - 1) // gap + 1)
    found = f.ngram_embed(f"ngrams {own.number}", size, _ngram_table(own, size, gap))
    keys, value = own.linear(found, "key_proj", x.width), own.linear(found, "value_proj", width)

    keys, queries = own.norm(keys, "norm_key", groups=streams), own.norm(x, "norm_query", groups=streams)
    sums = matrix("stream_sums", np.repeat(np.eye(streams), width, axis=1) / math.sqrt(width))
    agreement = f.matmul(f.elementwise(keys, times=queries), sums)
    values = f.gated(f.concat(*[value] * streams), agreement, Activation.ROOT_SIGMOID)

    stored, dilation = own.flat("conv1d.weight", x.width, taps), np.eye((taps - 1) * gap + 1)[::gap]
    spread = vector(
        stored.name, x.width * dilation.shape[1], lambda: stored.floats().reshape(-1, taps) @ dilation
    )
    convolved = f.convolution(own.norm(values, "norm_conv", groups=streams), spread)
    return f.elementwise(convolved, Activation.SILU, plus=values)


def _ngram_table(own: Layer, width: int, length: int) -> NgramTable:
    reader, prefix = own.model.reader, f"{own.prefix}ple_embedding."
    heads = (length - 1) * reader.count("heads_per_ngram")
    if width % heads:
        raise reader.refusal(f"its ple_embed_dim of {width} does not divide among {heads} n-gram heads")
    whole = _GGUF_TABLE if reader.format == "gguf" else f"{prefix}ngram_embedding.weight"
    names = [*takewhile(reader.has, (f"{prefix}ngram_embedding.{i}.shard" for i in count()))] or [whole]
    shards = tuple(reader.unloaded(name, width // heads) for name in names)

    multipliers, sizes, offsets = (tuple(reader.counts(prefix + name)) for name in _CONSTANTS)
    if (len(multipliers), len(sizes), len(offsets)) != (length, heads, heads):
        raise reader.refusal(
            f"it lacks the hash's constants for {heads} n-gram heads: {', '.join(_CONSTANTS)}"
        )
    vocabulary, rows = reader.count("vocab_size"), sum(shard.rows for shard in shards)
    if not all(0 <= x * (vocabulary - 1) < 1 << 63 for x in multipliers):
        raise reader.refusal("its layer_multipliers overflow the n-grams' hash")
    if not all(0 <= first < first + size <= rows for first, size in zip(offsets, sizes, strict=True)):
        raise reader.refusal(
            f"its n-gram heads reach past the {rows} rows of ngram_embedding; is a shard missing?"
        )
    ends = reader.config.get("eos_token_id")
    first = reader.altered(eos_token_id=ends[0]) if isinstance(ends, list) and ends else reader
    return NgramTable(
        shards, multipliers, sizes, offsets, first.count("eos_token_id", None, 0, vocabulary - 1)
    )


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config, path = qwen3_5_moe.gguf_config(keys), keys.metadata.path
    ratios = keys.by_layer("attention.compress_ratios")[: config["num_hidden_layers"]]
    if not any(ratios):  # as in some published files
        period = config["full_attention_interval"]
        ratios = [0 if (number + 1) % period else _PUBLISHED_RATIO for number in range(len(ratios))]
    if len(set(ratios) - {0}) != 1:
        raise ForerunError(
            f"{path}: forerun needs one of attention.compress_ratios for all layers of attention"
        )
    config |= {
        "output_gate_type": "sigmoid",  # no key states it, and llama.cpp has no other
        "hc_count": keys.size("hyper_connection.count"),
        "hc_lowrank": keys.size("hyper_connection.low_rank"),
        "indexer_n_heads": keys.size("attention.indexer.head_count"),
        "indexer_head_dim": keys.size("attention.indexer.key_length"),
        "indexer_budget": keys.size("attention.indexer.top_k"),
        "indexer_compress_ratio": max(ratios),
        "layer_types": ["full_attention" if ratio else "linear_attention" for ratio in ratios],
    }

    def listed(key: str) -> list[int]:
        return keys.metadata.list_of(keys.full_name(f"ple.{key}"), int)

    if not keys.raw("ple.layers"):
        return config
    if len(layers := listed("layers")) > 1:
        raise ForerunError(f"{path}: forerun lacks more than one of ple.layers in a GGUF file")
    length, heads = keys.size("ple.ngram_size"), keys.size("ple.heads_per_ngram")
    constants = zip(_CONSTANTS, ("layer_multipliers", "head_vocab_sizes", "head_offsets"), strict=True)
    return config | {
        **{
            f"model.layers.{layers[0]}.ple.ple_embedding.{ours}": listed(theirs) for ours, theirs in constants
        },
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": length,
        "heads_per_ngram": heads,
        "ple_embed_dim": (length - 1) * heads * keys.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.size("ple.conv_kernel"),
        "eos_token_id": keys.metadata.need(keys.full_name("ple.eos_token_id"), int),
    }


def _connection_names(theirs: str, ours: str) -> dict[str, str]:
    parts = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    parts |= {"inject": "block_inject_weight", "down_inject": "down_inject"}
    return weight_names(**{f"{theirs}_{part}": f"{ours}.{name}" for part, name in parts.items()})


_LAYER_NAMES = {
    **qwen3_5_moe.LAYER_NAMES,
    **_connection_names("hc_attn", "attn_hyper_connection"),
    **_connection_names("hc_ffn", "mlp_hyper_connection"),
    **weight_names(**{f"indexer.{x}_proj": f"self_attn.indexer.{x}_proj" for x in "qk"}),
    **weight_names(**{f"indexer.{x}_norm": f"self_attn.indexer.{x}_layernorm" for x in "qk"}),
    **weight_names(**{f"ple_{x}": f"ple.{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")}),
    **weight_names(ple_key="ple.key_proj", ple_value="ple.value_proj"),
}
_GGUF = replace(
    qwen3_5.GGUF,
    layer_names=_LAYER_NAMES,
    outer_names=_connection_names("output_hc", "model.hyper_connection_mixer"),
    head_names=mtp.GGUF_NAMES | _connection_names("hc_head", "hyper_connection_mixer"),
    config=_gguf_config,
)

ARCHITECTURE = replace(
    qwen3_5_moe.ARCHITECTURE,
    model_type="qwen4_exp_text",
    plan=plan,
    defaults={
        "head_dim": 256,
        "norm_topk_prob": True,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ple_conv_kernel_size": 4,
    },
    fixed={**qwen3_5.ARCHITECTURE.fixed, "indexer_kv_heads": 1},
    renamed={r"ngram_embedding\.shard_(\d+)\.weight$": r"ngram_embedding.\1.shard"},
    constants=rf"\.ple_embedding\.({'|'.join(_CONSTANTS)})$",
    unquantized=(*qwen3_5_moe.ARCHITECTURE.unquantized, ".block_inject_weight.weight", ".shard"),
    gguf={"qwen4exp": _GGUF},
    head=mtp_head,
    heads=(),
)
