"""Tiny checkpoints of every architecture, made by transformers' own classes. Every weight is seeded noise."""

import math
from pathlib import Path

import numpy as np
import tiny

_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": tiny.VOCAB_SIZE,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
    "pad_token_id": None,
}
FAMILIES = {
    "mistral": {"sliding_window": 24},
    "qwen2": {"head_dim": 16},
    "qwen3": {},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 32,
        "tie_word_embeddings": True,
    },
    "bitnet": {"head_dim": 16, "tie_word_embeddings": True},
    "smollm3": {"num_hidden_layers": 4},  # a GGUF file cannot state another interval than 4
    "granitemoe": {
        "head_dim": 16,
        "intermediate_size": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
}
HYBRID = "qwen3_5_text"


def build(family, seed=0, **overrides):
    """The torch model, in f32, whose every weight bf16 holds exactly."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    return _randomized(model, seed, zero_centred=family in (HYBRID, "gemma3_text"))


def build_mtp(model, seed=1):
    """Qwen3.5's head as a torch module: `mtp(next_tokens, hidden)` gives the normed state, a row a token."""
    import copy

    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

    config = copy.deepcopy(model.config)
    config.layer_types = ["full_attention"] * config.num_hidden_layers
    width = config.hidden_size

    class Mtp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(2 * width, width, bias=False)
            self.layers = torch.nn.ModuleList([Qwen3_5DecoderLayer(config, 0)])
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
                setattr(self, name, Qwen3_5RMSNorm(width, config.rms_norm_eps))

        def forward(self, tokens, hidden):
            embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(tokens))
            x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
            count = tokens.shape[1]
            turns = model.model.rotary_emb(x, torch.arange(count).expand(3, *tokens.shape))
            mask = torch.full((count, count), -math.inf).triu(1)[None, None]
            return self.norm(self.layers[0](x, position_embeddings=turns, attention_mask=mask))

    return _randomized(Mtp(), seed, zero_centred=True)


def save(model, path, mtp=None, **settings):
    from transformers.utils import logging

    logging.disable_progress_bar()
    model.save_pretrained(path, **settings)
    if mtp is not None:
        head = {f"mtp.{name}": value.numpy() for name, value in mtp.state_dict().items()}
        tiny.write_safetensors(Path(path, "model.safetensors"), dict(tiny.read_tensors(path)) | head, "f32")
    tiny.write_tokenizer(Path(path))
    return Path(path)


def write(family, path, *, seed=0, mtp=False, **overrides):
    model = build(family, seed, **overrides)
    return save(model, path, build_mtp(model) if mtp else None)


def write_eagle(path, *, seed=2, guessed=128, edit=None, **overrides):
    """An EAGLE-3 head for a target of width 64. It reads the inputs of layers 0, 1 and 1 unless told."""
    import json

    rng, block = np.random.default_rng(seed), "midlayer."
    config = tiny.CONFIG | {"num_hidden_layers": 1, "draft_vocab_size": guessed, "tie_word_embeddings": False}
    config |= {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]} | overrides
    tensors = {
        name.replace("model.layers.0.", block).removeprefix("model."): value
        for name, value in tiny.random_tensors(config, seed).items()
    }
    del tensors["embed_tokens.weight"]
    shapes = {"fc": (64, 192), "lm_head": (guessed, 64)}
    shapes |= {f"{block}self_attn.{x}_proj": (rows, 128) for x, rows in (("q", 64), ("k", 32), ("v", 32))}
    tensors |= {f"{name}.weight": rng.normal(0, shape[1] ** -0.5, shape) for name, shape in shapes.items()}
    tensors[f"{block}hidden_norm.weight"] = rng.uniform(0.5, 1.5, 64)
    tensors["d2t"] = np.sort(rng.permutation(tiny.VOCAB_SIZE)[:guessed]) - np.arange(guessed)
    if edit:
        edit(tensors)
    Path(path).mkdir(parents=True, exist_ok=True)
    tiny.write_safetensors(Path(path, "model.safetensors"), tensors)
    Path(path, "config.json").write_text(json.dumps(config), encoding="utf-8")
    return Path(path)


def _randomized(module, seed, zero_centred):
    import torch

    rng = np.random.default_rng(seed)
    for name, parameter in module.named_parameters():
        shape = tuple(parameter.shape)
        if "norm" in name:
            values = rng.uniform(0.5, 1.5, shape) - (zero_centred and "linear_attn" not in name)
        elif name.endswith("A_log"):
            values = rng.uniform(-4, 0, shape)
        elif len(shape) == 1:
            values = rng.normal(0, 0.5, shape)
        else:
            gain = 2.4 if "embed" in name or "lm_head" in name else 1.0
            values = rng.normal(0, gain / math.sqrt(shape[-1]), shape)
        parameter.data.copy_(torch.from_numpy(values).bfloat16())
    return module.eval()
