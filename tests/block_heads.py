"""Tiny DFlash and DSpark heads in each published layout, and their arithmetic in torch.

On these cases `logits` was checked once against dflash 0.1.0, DeepSpec and speculators 0.9.0.
"""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
import tiny
import torch
from torch.nn.functional import gelu, linear, rms_norm, silu

MASK, RANK, WIDTH, SIZE = 4, 32, 64, 32


@dataclass(frozen=True)
class Case:
    """A head for a target of width 64."""

    layout: str = "z-lab"
    size: int = 5  # of a block
    reads: tuple[int, ...] = (1, 3)  # the target's layers whose inputs it takes
    depth: int = 4  # of the target
    sliding: tuple[bool, ...] = (False, False)  # by layer
    window: int = 12
    causal: bool | None = None
    markov: str | None = None
    guessed: int = tiny.VOCAB_SIZE
    own_tables: bool = False
    bias: bool = False
    gemma: bool = False
    scales: dict = field(default_factory=dict)  # by z-lab's keys

    @property
    def anchor_guesses(self):
        return self.layout == "DeepSpec" or (self.layout == "speculators" and bool(self.markov))


CAPPED = {"input_embedding_scale": 2.0, "output_multiplier": 1.5, "final_logit_softcapping": 4.0}
CASES = {
    "z-lab": Case(),
    "z-lab, sliding": Case(sliding=(True, False), bias=True, scales=CAPPED),
    "z-lab, sliding whole": Case(sliding=(False, True), causal=False),
    "z-lab, causal": Case(causal=True),
    "DeepSpec dflash": Case("DeepSpec", reads=(0, 2), own_tables=True),
    "DeepSpec": Case("DeepSpec", markov="vanilla", own_tables=True),
    "DeepSpec, gated": Case("DeepSpec", markov="gated", own_tables=True),
    "DeepSpec, rnn": Case("DeepSpec", markov="rnn", own_tables=True),
    "DeepSpec, Gemma": Case(
        "DeepSpec", markov="vanilla", own_tables=True, gemma=True, scales={"final_logit_softcapping": 4.0}
    ),
    "speculators dflash": Case("speculators", sliding=(True, True), window=99, guessed=128),
    "speculators": Case("speculators", sliding=(True, False), window=99, causal=False, markov="vanilla"),
    "speculators, few tokens": Case("speculators", markov="vanilla", guessed=128),
}


def weights(case, seed=3):
    """Seeded noise that bf16 holds exactly, under the published names."""
    shapes = {"fc": (WIDTH, WIDTH * len(case.reads)), "hidden_norm": (WIDTH,), "norm": (WIDTH,)}
    keys = SIZE if case.gemma else 2 * SIZE
    attention = {"q": (4 * SIZE, WIDTH), "k": (keys, WIDTH), "o": (WIDTH, 4 * SIZE)}
    attention |= {} if case.gemma else {"v": (keys, WIDTH)}
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if case.gemma else [])]
    layer = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    layer |= {"self_attn.q_norm": (SIZE,), "self_attn.k_norm": (SIZE,), "mlp.down_proj": (WIDTH, 96)}
    layer |= {"mlp.gate_proj": (96, WIDTH), "mlp.up_proj": (96, WIDTH)}
    layer |= {f"{name}_layernorm": (WIDTH,) for name in norms}
    shapes |= {f"layers.{n}.{name}": x for n in range(len(case.sliding)) for name, x in layer.items()}
    if case.own_tables:
        shapes["embed_tokens"] = tiny.VOCAB_SIZE, WIDTH
    if case.own_tables or case.guessed < tiny.VOCAB_SIZE:
        shapes["lm_head"] = case.guessed, WIDTH
    if case.markov:
        shapes |= {
            "markov_head.markov_w1": (tiny.VOCAB_SIZE, RANK),
            "confidence_head.proj": (1, WIDTH + RANK),
        }
        shapes["markov_head.markov_w2"] = case.guessed, RANK
        shapes |= {"markov_head.gate_proj": (RANK, WIDTH + RANK)} if case.markov == "gated" else {}
        shapes |= {"markov_head.joint_proj": (3 * RANK, WIDTH + 2 * RANK)} if case.markov == "rnn" else {}

    rng, made = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        spread = 1 if name.endswith("w1") else shape[-1] ** -0.5
        made[f"{name}.weight"] = rng.normal(0, spread, shape) if shape[1:] else rng.uniform(0.5, 1.5, shape)
        if name.endswith("proj") and ("_head" in name or (case.bias and "attn" in name)):
            made[f"{name}.bias"] = rng.normal(0, 0.5, shape[0])
    if case.gemma:
        made |= {f"layers.{n}.layer_scalar": rng.uniform(0.5, 1, 1) for n in range(len(case.sliding))}
    made = {name: torch.from_numpy(x).bfloat16().float() for name, x in made.items()}
    if case.guessed < tiny.VOCAB_SIZE:
        tokens = np.sort(rng.permutation(tiny.VOCAB_SIZE)[: case.guessed])
        made["d2t"] = torch.from_numpy(tokens - np.arange(case.guessed))
    return made


def config(case):
    kinds = ["sliding_attention" if slides else "full_attention" for slides in case.sliding]
    inner = {"model_type": "qwen3", "hidden_size": WIDTH, "intermediate_size": 96, "head_dim": SIZE}
    inner |= {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": case.bias}
    inner |= {"num_hidden_layers": len(kinds), "layer_types": kinds, "vocab_size": tiny.VOCAB_SIZE}
    inner |= {"use_sliding_window": any(case.sliding), "sliding_window": case.window, "rms_norm_eps": 1e-5}
    inner |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    inner |= {"max_position_embeddings": 1024}
    markov = {"markov_rank": RANK if case.markov else 0, "enable_confidence_head": bool(case.markov)}
    markov |= {"markov_head_type": case.markov, "confidence_head_with_markov": True} if case.markov else {}
    block = {"block_size": case.size, "mask_token_id": MASK}
    if case.layout == "speculators":
        name = "DSpark" if case.markov else "DFlash"
        outer = {"architectures": [f"{name}Speculator"], "speculators_model_type": name.lower(), **block}
        outer |= {"aux_hidden_state_layer_ids": list(case.reads), "draft_vocab_size": case.guessed}
        outer |= {
            "sliding_window_non_causal": case.causal is False,
            "sample_from_anchor": case.anchor_guesses,
        }
        return outer | (markov if case.markov else {}) | {"transformer_layer_config": inner}
    block |= {"target_layer_ids": [number - 1 for number in case.reads], **case.scales}
    inner |= {"num_target_layers": case.depth}
    if case.layout == "z-lab":
        causal = {} if case.causal is None else {"is_causal": case.causal}
        return inner | causal | {"architectures": ["DFlashDraftModel"], "dflash_config": block}
    if case.gemma:
        rope = {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
        inner |= {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": SIZE}
        inner |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        inner["rope_parameters"] = {"full_attention": rope, "sliding_attention": inner["rope_parameters"]}
    name = "Gemma4" if case.gemma else "Qwen3"
    return inner | block | markov | {"architectures": [f"{name}DSparkModel"], "num_anchors": 8}


def write(path, case, w=None, **settings):
    Path(path).mkdir(parents=True, exist_ok=True)
    tensors = {name: x.detach().numpy() for name, x in (w or weights(case)).items()}
    tiny.write_safetensors(Path(path, "model.safetensors"), tensors)
    Path(path, "config.json").write_text(json.dumps(config(case) | settings), encoding="utf-8")
    return Path(path)


def write_gguf(path, case, **settings):
    """With the names and keys that llama.cpp's converter gave these cases."""
    keys = {"block_count": len(case.sliding), "context_length": 1024, "embedding_length": WIDTH}
    keys |= {"feed_forward_length": 96, "attention.head_count": 4, "attention.head_count_kv": 2}
    keys |= {"attention.key_length": SIZE, "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500.0}
    keys |= {"block_size": case.size, "target_layers": list(case.reads), "attention.causal": case.causal}
    keys |= {"sample_from_anchor": case.anchor_guesses} if case.layout != "z-lab" else {}
    if any(case.sliding):
        keys |= {"attention.sliding_window": case.window, "attention.sliding_window_pattern": [*case.sliding]}
    scales = zip(("embedding_scale", "logit_scale", "final_logit_softcapping"), CAPPED, strict=True)
    keys |= {key: case.scales.get(ours) for key, ours in scales} | settings
    if case.gemma:
        keys |= {"attention.head_count_kv": 1, "attention.scale": 1.0, "embedding_scale": WIDTH**0.5}
    metadata = {"tokenizer.ggml.tokens": tiny.TOKENS, "tokenizer.ggml.mask_token_id": MASK}
    writer = gguf.GGUFWriter(path, "dflash")
    tiny.add_metadata(writer, metadata | {f"dflash.{key}": x for key, x in keys.items() if x is not None})
    names = gguf.TensorNameMap(gguf.MODEL_ARCH["GEMMA4" if case.gemma else "QWEN3"], len(case.sliding))
    outer = {"hidden_norm": "enc.output_norm", "confidence_head.proj": "conf_proj", "lm_head": "output"}
    if case.gemma:
        writer.add_tensor("rope_freqs.weight", np.repeat(np.float32([1, 1e30]), [SIZE // 8, 3 * SIZE // 8]))
    for name, value in weights(case).items():
        stem, dot, kind = name.removeprefix("markov_head.").replace("scalar", "scalar.weight").rpartition(".")
        stem = outer.get(stem) or names.get_name(f"model.{stem}") or stem
        value = value + torch.arange(len(value)) if name == "d2t" else value
        writer.add_tensor(stem + dot + kind, value.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def logits(case, w, target, states, ahead):
    """[batch, places, guessed] of the block that follows a text.

    `states` are the target's hidden_states of that text. `ahead` has the anchor, then a token for each place.
    """

    def norm(x, name):
        return rms_norm(x, x.shape[-1:], w.get(f"{name}.weight"), 1e-5)

    def project(x, name):
        return linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def heads(x):
        return x.unflatten(-1, (-1, SIZE)).transpose(1, 2)

    def turned(x, positions):
        speeds = 500.0 ** -(torch.arange(SIZE // 2) / (SIZE // 2))
        speeds[SIZE // 8 :] *= not case.gemma
        z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * positions[:, None] * speeds)
        return torch.cat([z.real, z.imag], -1)

    text = norm(project(torch.cat([states[number] for number in case.reads], -1), "fc"), "hidden_norm")
    block = torch.cat([ahead[:, :1], torch.full((len(ahead), case.size - 1), MASK)], 1)
    x = w.get("embed_tokens.weight", target.model.embed_tokens.weight)[block]
    x = x * case.scales.get("input_embedding_scale", WIDTH**0.5 if case.gemma else 1)
    every = torch.arange(text.shape[1] + case.size)
    back = every[-case.size :, None] - every
    for number, slides in enumerate(case.sliding):
        at = f"layers.{number}."
        h = norm(x, at + "input_layernorm")
        q = norm(heads(project(h, at + "self_attn.q_proj")), at + "self_attn.q_norm")
        k = heads(project(both := torch.cat([text, h], 1), at + "self_attn.k_proj"))
        v = norm(k, "nothing") if case.gemma else heads(project(both, at + "self_attn.v_proj"))
        k = turned(norm(k, at + "self_attn.k_norm"), every)
        k, v = (side.repeat_interleave(4 // side.shape[1], 1) for side in (k, v))
        scores = turned(q, every[-case.size :]) @ k.mT / (1 if case.gemma else SIZE**0.5)
        causal = slides if case.causal is None else case.causal
        scores = scores.masked_fill((back < 0) & causal | (back >= case.window) & slides, -math.inf)
        h = project((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), at + "self_attn.o_proj")
        x = x + (norm(h, at + "post_attention_layernorm") if case.gemma else h)
        h = norm(x, at + ("pre_feedforward_layernorm" if case.gemma else "post_attention_layernorm"))
        gate = project(h, at + "mlp.gate_proj")
        gate = gelu(gate, approximate="tanh") if case.gemma else silu(gate)
        h = project(gate * project(h, at + "mlp.up_proj"), at + "mlp.down_proj")
        x = (x + norm(h, at + "post_feedforward_layernorm")) * w[at + "layer_scalar"] if case.gemma else x + h

    x = norm(x, "norm")[:, int(not case.anchor_guesses) :]
    out = linear(x, w.get("lm_head.weight", target.lm_head.weight)) * case.scales.get("output_multiplier", 1)
    if cap := case.scales.get("final_logit_softcapping"):
        out = cap * torch.tanh(out / cap)
    if not case.markov:
        return out
    before = w["markov_head.markov_w1.weight"][ahead[:, : x.shape[1]]]
    if case.markov == "gated":
        before = before * project(torch.cat([x, before], -1), "markov_head.gate_proj").sigmoid()
    elif case.markov == "rnn":
        state, read = torch.zeros_like(before[:, 0]), []
        for token, place in zip(before.unbind(1), x.unbind(1), strict=True):
            keep, new, shown = project(torch.cat([state, token, place], -1), "markov_head.joint_proj").chunk(
                3, -1
            )
            state = torch.lerp(new.tanh(), state, keep.sigmoid())
            read.append(shown.tanh())
        before = torch.stack(read, 1)
    return out + project(before, "markov_head.markov_w2")
