"""DFlash (Chen et al., 2026): a few layers that guess a whole block of tokens in one pass.

A block is the last token, its anchor, and then mask tokens. Its rows see each other, and keys and values
that every layer makes straight from the target's hidden states of the text before the anchor.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from forerun.load.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from forerun.load.derived import reordered, vector
from forerun.models import dflash_files
from forerun.models.decoder import Decoder, Layer
from forerun.models.dspark import at_least_q8, markov_plan
from forerun.models.head import Head, HeadFormat
from forerun.models.reader import CheckpointReader
from forerun.models.rotation import rotated
from forerun.plan.ops import HIDDEN, Activation, Input, Mask, Plan, RopeCache, Tensor
from forerun.plan.passes import expose
from forerun.plan.weights import Weight

_MOST_ROWS = 64  # in a block
_ROUNDING = 0.12  # of a row's length: how far a target's quantized table may lie from a head's copy of it


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockHead(Head):
    """Its `plan` runs a block, as one span, and takes no hidden states."""

    context: Plan  # fills the cache of `plan` from its input HIDDEN, which is the target's `reads`
    markov: Plan | None  # DSpark's; if it takes HIDDEN, `plan` gives that
    size: int  # of a block, with its anchor
    mask_token: int
    anchor_guesses: bool  # each row then guesses the token after its own, and else the one that it hides


def _record(checkpoint: Checkpoint, target: Checkpoint) -> BlockHead:
    reader, theirs = CheckpointReader(checkpoint), CheckpointReader(target)
    _refuse_variants(reader)
    layers, vocabulary = _target_layers(reader, theirs), theirs.count("vocab_size")
    guessed = reader.count("draft_vocab_size", vocabulary)
    mask_token = reader.count("mask_token_id", least=0, most=vocabulary - 1)
    anchor_guesses = bool(reader.config["sample_from_anchor"])
    size = reader.count("block_size", least=2 - anchor_guesses, most=_MOST_ROWS)

    tied = theirs.config.get("tie_word_embeddings") or not theirs.has(LM_HEAD)
    table = _shared(reader, "embed_tokens.weight", vocabulary, target.tensors[EMBEDDING], mask_token)
    head = _shared(reader, LM_HEAD, guessed, target.tensors[EMBEDDING if tied else LM_HEAD], 0)
    plan, markov = _block_plan(reader, table, head), markov_plan(reader, vocabulary, guessed)
    if markov and any(op.name == HIDDEN for op in markov.ops_of(Input)):
        plan = expose(plan, ["final"])
    context = _context_plan(reader, plan, len(layers) * theirs.count("hidden_size"))
    ids = _ids(reader, guessed, vocabulary)
    reader.refuse_unused(lambda name: True)
    if target.rotation:  # the head's own matrices are not rotated, though one may have a name of the target's
        names = target.rotation.names & {x.name for x in (table, head) if x is target.tensors.get(x.name)}
        plan = rotated(plan, replace(target, rotation=replace(target.rotation, names=names)))
    return BlockHead(
        plan=plan,
        deeper=plan,
        reads=tuple(f"layer {number}" for number in layers),
        ids=ids,
        kind="dspark" if markov else "dflash",
        context=context,
        markov=markov,
        size=size,
        mask_token=mask_token,
        anchor_guesses=anchor_guesses,
    )


def _block_plan(reader: CheckpointReader, table: Weight, head: Weight) -> Plan:
    model, gemma, bias = _decoder(reader), _is_gemma(reader), bool(reader.config.get("attention_bias"))
    f, scale = model.f, 1 if gemma else 1 / math.sqrt(model.head_size)
    x = f.embed(table, reader.number("input_embedding_scale", math.sqrt(model.width) if gemma else 1))
    for number, mask in enumerate(_masks(reader)):
        layer = Layer(model, f"layers.{number}.")
        h = layer.norm(x, "input_layernorm")
        q = layer.linear(h, "self_attn.q_proj", model.heads * model.head_size, bias)
        k, v = _keys_and_values(h, layer)
        q = layer.norm(q, "self_attn.q_norm", model.head_size)
        h = f.attention(q, k, v, model.head_size, scale, model.rope, mask)
        if gemma:
            x = _rest_of_gemma(x, layer.output(h, "self_attn.o_proj", bias=bias), layer)
        else:
            x = layer.swiglu(layer.output(h, "self_attn.o_proj", x, bias))
    logits = f.matmul(f.mark("final", Layer(model, "").norm(x, "norm")), head)
    if (multiplier := reader.number("output_multiplier", 1)) != 1:
        logits = f.scale(logits, multiplier)
    if reader.config.get("final_logit_softcapping"):
        logits = f.elementwise(logits, Activation.SOFTCAP, reader.number("final_logit_softcapping"))
    return f.finish(logits)


def _context_plan(reader: CheckpointReader, block: Plan, inputs: int) -> Plan:
    model = _decoder(reader)
    f, top = model.f, Layer(model, "")
    x = top.norm(top.output(f.input(HIDDEN, inputs), "fc"), "hidden_norm")
    for number, write in enumerate(block.ops_of(RopeCache)):
        k, v = _keys_and_values(x, Layer(model, f"layers.{number}."))
        f.append(RopeCache(k, k, v, write.cache, write.rope))  # the op needs queries, which nothing reads
    return replace(f.finish(), cache=block.cache)


def _keys_and_values(x: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    model, own = layer.model, layer.within("self_attn")
    config, size, gemma = model.reader.config, model.head_size, _is_gemma(model.reader)
    k = v = own.linear(x, "k_proj", model.kv_heads * size, bool(config.get("attention_bias")))
    if not (gemma and config.get("attention_k_eq_v")):
        v = own.linear(x, "v_proj", k.width, bool(config.get("attention_bias")))
    if gemma:
        v = model.f.norm(v, vector("v_norm", size, lambda: np.ones(size)), model.eps)
    return own.norm(k, "k_norm", size), v


def _rest_of_gemma(x: Tensor, attended: Tensor, layer: Layer) -> Tensor:
    f = layer.model.f
    x = f.add(x, layer.norm(attended, "post_attention_layernorm"))
    h = layer.gated(layer.norm(x, "pre_feedforward_layernorm"), Activation.GELU)
    x = f.add(x, layer.norm(layer.output(h, "mlp.down_proj"), "post_feedforward_layernorm"))
    return f.scale(x, layer.weight("layer_scalar", 1).floats().item())


def _is_gemma(reader: CheckpointReader) -> bool:
    return bool(reader.config.get(dflash_files.GEMMA))


def _decoder(reader: CheckpointReader) -> Decoder:
    return Decoder(reader.altered(is_causal=None))  # which the masks follow


def _masks(reader: CheckpointReader) -> list[Mask]:
    """Unless the config says, a block sees itself whole in full layers, and is causal in sliding ones."""
    windowed, causal = reader.config.get("use_sliding_window"), reader.config.get("is_causal")
    first = reader.count("max_window_layers", 28, least=0)
    sliding = reader.layers_of("sliding_attention", lambda number: bool(windowed) and number >= first)
    stated = any(sliding) and windowed is not False and reader.config.get("sliding_window")
    window = reader.count("sliding_window") if stated else None
    return [Mask(window if x else None, spans=not (x if causal is None else causal)) for x in sliding]


def _refuse_variants(reader: CheckpointReader) -> None:
    """DFlash 2's convolutions and selector, DeepSeek-V4's blocks, and what forks have added."""
    reader.require(conv_kernel_size=0, selector_rank=0, hc_mult=0, kv_lora_rank=0, mlp_bias=False)
    reader.require(attention_value_scale=1, rope_is_neox_style=True)
    if _is_gemma(reader):
        reader.require(hidden_activation="gelu_pytorch_tanh", use_double_wide_mlp=False)
        reader.require(enable_moe_block=False, hidden_size_per_layer_input=0)
    else:  # transformers' Qwen3 ignores a partial rope, and other engines follow it
        reader.require(hidden_act="silu", partial_rotary_factor=1)


def _target_layers(reader: CheckpointReader, target: CheckpointReader) -> list[int]:
    """The layers whose inputs it reads. z-lab's code spreads them evenly if the config lists none."""
    depth, own = reader.count("num_target_layers", target.layers), reader.layers
    layers = reader.counts("target_layers")
    if not layers:
        depth = reader.count("num_target_layers")  # which only the configs with that default state
        spread = (round(1 + i * (depth - 4) / (own - 1)) if own > 1 else depth // 2 for i in range(own))
        layers = [number + 1 for number in spread]
    width, vocabulary = target.count("hidden_size"), target.count("vocab_size")
    wanted = reader.count("target_hidden_size", reader.count("hidden_size")), reader.count("vocab_size")
    if (depth, *wanted) != (target.layers, width, vocabulary) or not all(0 <= x <= depth for x in layers):
        raise reader.refusal(
            f"it was not made for a target with {target.layers} layers of width {width} and {vocabulary} "
            f"tokens; it reads the inputs of layers {layers} of one with width {wanted[0]} and "
            f"{wanted[1]} tokens"
        )
    if depth in layers:  # which its trainer may have taken before the last norm, or after
        raise reader.refusal("forerun lacks a head whose target_layer_ids include the target's last layer")
    return layers


def _shared(reader: CheckpointReader, name: str, rows: int, theirs: Weight, token: int) -> Weight:
    """The target's table or head, unless the head has one that differs, in a few rows or in that token's."""
    shape = rows, reader.count("hidden_size")
    if not reader.has(name) and theirs.shape == shape:
        return theirs
    own = reader.weight(name, *shape)
    if own.shape == theirs.shape:
        sample = np.array([token, *range(0, rows, rows // 8 + 1)])
        a, b = (reordered(x, sample).floats() for x in (own, theirs))
        leeway = _ROUNDING if theirs.stored.quantized else 0
        if np.all(np.linalg.norm(a - b, axis=1) <= leeway * np.linalg.norm(a, axis=1)):
            return theirs
    return at_least_q8(own)


def _ids(reader: CheckpointReader, guessed: int, vocabulary: int) -> NDArray[np.int32] | None:
    if guessed == vocabulary and not reader.has("d2t"):
        return None
    ids = np.arange(guessed) + reader.weight("d2t", guessed).floats()
    if not np.all((ids >= 0) & (ids < vocabulary)):
        raise reader.refusal(f"its d2t names tokens outside the target's vocabulary of {vocabulary}")
    return ids.astype(np.int32)


HEAD_FORMAT = HeadFormat(
    model_type=dflash_files.MODEL_TYPE,
    title="a DFlash or DSpark head",
    recognises=dflash_files.recognises,
    open=dflash_files.open_folder,
    record=_record,
    gguf={dflash_files.MODEL_TYPE: dflash_files.open_gguf},
)
