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
_DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN4 = {
    **_DELTA_NET,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 11,  # so many seldom all score a block as 0, and torch breaks a tie in no fixed way
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
_QWEN4_EXPERTS = _QWEN4 | {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
    "ple_embed_dim": 192,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 10,
    "split_ngram_parts": 3,
}
_GRANITE = {
    "head_dim": 16,
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "head_dim": 16,
    "global_head_dim": 32,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 5.0,
}
_LATENT = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "kv_lora_rank": 96,
    "q_lora_rank": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "head_dim": 16}
_LFM2 |= {"tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 256}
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
    "qwen3_5_text": _DELTA_NET,
    "gemma3_text": {
        "num_hidden_layers": 3,
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 32,
        "tie_word_embeddings": True,
    },
    "bitnet": {"head_dim": 16, "tie_word_embeddings": True},
    "smollm3": {"num_hidden_layers": 4},  # a GGUF file cannot state another interval than 4
    "granitemoe": _GRANITE | {"intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 2},
    "granite": _GRANITE,
    "granitemoehybrid": {
        **_GRANITE,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "intermediate_size": 32,
        "shared_intermediate_size": 96,
        "num_local_experts": 5,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 48,
    },
    "qwen3_5_moe_text": {
        **_DELTA_NET,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 96,
    },
    "qwen4_exp_text": {
        **_QWEN4_EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "ple_layer_ids": [2],
        "output_gate_type": "sigmoid",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
    },
    "qwen4_moe_text": _QWEN4_EXPERTS | {"ple_layer_ids": [1], "ngram_size": 2, "norm_topk_prob": False},
    "qwen4_text": _QWEN4 | {"indexer_compress_ratio": 3},
    "gemma4_text": {
        **_GEMMA4,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    },
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {
        "intermediate_size": 32,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 24,
        "rope_parameters": YARN | {"truncate": False},
    },
    "deepseek_v3": {
        **_LATENT,
        "n_group": 3,
        "topk_group": 2,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm4_moe_lite": _LATENT,
    "lfm2": _LFM2 | {"intermediate_size": 130, "block_multiple_of": 32},
    "lfm2_moe": _LFM2 | {"num_dense_layers": 1, "num_experts": 7, "moe_intermediate_size": 32},
    "nemotron_h": {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*ME",
        "mamba_num_heads": 12,
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "n_groups": 3,
        "n_routed_experts": 5,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 96,
        "routed_scaling_factor": 2.5,
    },
    "ministral3": {
        "rope_parameters": {
            **YARN,
            "factor": 64.0,
            "original_max_position_embeddings": 16,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        }
    },
    "phi3": {"head_dim": 16, "sliding_window": 24},
}
HYBRID = "qwen3_5_text"


def build(family, seed=0, **overrides):
    """The torch model, in f32, whose every weight bf16 holds exactly."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    return _randomized(model, seed, zero_centred=family.startswith(("qwen3_5", "qwen4", "gemma3")))


def build_mtp(model, seed=1):
    """The head as a torch module: `mtp(next_tokens, hidden)` gives its own state, a row a token."""
    import copy

    import mtp_heads
    import torch

    if not model.config.model_type.startswith("qwen3_5"):
        head = mtp_heads.PublishedMtp(model)
        return _randomized(head, seed, zero_centred=model.config.model_type.startswith("qwen4"))
    config = copy.deepcopy(model.config)
    config.layer_types = ["full_attention"] * config.num_hidden_layers
    width = config.hidden_size

    class Mtp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(2 * width, width, bias=False)
            self.layers = torch.nn.ModuleList([type(model.model.layers[0])(config, 0)])
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
                setattr(self, name, type(model.model.norm)(width, config.rms_norm_eps))

        def stored(self):
            return {f"mtp.{name}": value for name, value in self.state_dict().items()}

        def read(self, tokens):
            return model.model(tokens, use_cache=False).last_hidden_state

        def logits(self, state):
            return model.lm_head(state)

        def forward(self, tokens, hidden):
            embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(tokens))
            x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
            count = tokens.shape[1]
            turns = model.model.rotary_emb(x, torch.arange(count).expand(3, *tokens.shape))
            mask = torch.full((count, count), -math.inf).triu(1)[None, None]
            return self.norm(self.layers[0](x, position_embeddings=turns, attention_mask=mask))

    return _randomized(Mtp(), seed, zero_centred=True)


def save(model, path, mtp=None, **settings):
    from safetensors.torch import load_file, save_file
    from transformers.utils import logging

    logging.disable_progress_bar()
    model.save_pretrained(path, **settings)
    if mtp is not None:
        file = Path(path, "model.safetensors")
        head = {name: value.clone() for name, value in mtp.stored().items()}
        save_file(
            {name: value.clone() for name, value in load_file(file).items()} | head, file, {"format": "pt"}
        )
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
    norms = {"input_norm": 192} if config.get("norm_before_fc") else {}
    norms |= {f"fc_norm.{number}": 64 for number in range(3) if config.get("fc_norm")}
    norms |= {f"{block}self_attn.{x}_norm": 16 for x in "qk" if config["model_type"] == "qwen3"}
    tensors |= {f"{name}.weight": rng.uniform(0.5, 1.5, size) for name, size in norms.items()}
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
    for name, parameter in module.state_dict(keep_vars=True).items():
        shape = tuple(parameter.shape)
        if name == "lm_head.weight" and module.config.tie_word_embeddings:
            continue
        if not parameter.is_floating_point():  # a hash's constants
            continue
        if "norm" in name or name.endswith(("scale", "scalar")):
            values = rng.uniform(0.5, 1.5, shape) - (zero_centred and "linear_attn" not in name)
        elif name.endswith("A_log"):
            values = rng.uniform(-4, 0, shape)
        elif len(shape) == 1 or name.endswith("_bias"):
            values = rng.normal(0, 0.5, shape)
        else:
            gain = 2.4 if "embed" in name or "lm_head" in name else 1.0
            values = rng.normal(0, gain / math.sqrt(shape[-1]), shape)
        parameter.data.copy_(torch.from_numpy(values).bfloat16())
    return module.eval()
