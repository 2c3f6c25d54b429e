import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import tiny
import torch
from engine.rig import core_of, text
from transformers import LlamaForCausalLM

from forerun import LLM, ForerunError

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}


def untie(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"][::-1]


SHAPES = {
    "grouped queries, tied head": {},
    "a KV head for each head": {"num_key_value_heads": 4},
    "one KV head": {"num_key_value_heads": 1},
    "separate head": {"tie_word_embeddings": False},
    "separate head that the config calls tied": {"edit": untie},
    "wide heads": {"head_dim": 48},
    "implied sizes": {"head_dim": None, "num_key_value_heads": None},
    "theta and epsilon": {"rope_theta": 500000.0, "rms_norm_eps": 0.01},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 rope": {"rope_scaling": LLAMA3},
}


def our_logits(llm, tokens):
    backend, rows = core_of(llm).runner.backend, []
    run = backend.run

    def recorded(batch):
        logits = run(batch)
        rows.append(logits.whole[: batch[0].logits].copy())
        return logits

    backend.run = recorded
    llm.score([*tokens, 0])
    return torch.from_numpy(np.concatenate(rows))


@torch.no_grad()
def their_logits(model, tokens):
    return LlamaForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("file", ["safetensors", "gguf"])
def test_logits_match_transformers(tmp_path, shape, device, file):
    folder, tokens = tiny.write_folder(tmp_path, **SHAPES[shape]), text(140)
    model = tiny.write_gguf(folder, tmp_path / "tiny.gguf", "BF16") if file == "gguf" else folder
    ours = our_logits(LLM(model, weights="bf16", device=device, threads=1), tokens)
    assert (ours - their_logits(folder, tokens)).abs().max() < 0.01  # the cache is f16


def test_the_real_model_in_bf16_is_within_a_kl_of_1e_4_of_transformers():
    llm = LLM(tiny.REAL, weights="bf16")
    tokens = llm._engine.encode(topics["execmodel"][:7000])[:1000]
    assert len(tokens) == 1000
    pairs = zip(their_logits(tiny.REAL, tokens).split(100), our_logits(llm, tokens).split(100), strict=True)
    logs = ((theirs.double().log_softmax(1), ours.double().log_softmax(1)) for theirs, ours in pairs)
    assert np.mean([(p.exp() * (p - q)).sum(1).mean().item() for p, q in logs]) < 1e-4


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"model_type": ["llama"]}, "['llama']"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"num_local_experts": 8}, "num_local_experts=8"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": "1"}}, "low_freq_factor"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"rope_theta": 10**400}, "rope_theta"),
        ({"rope_theta": 1e-300}, "rope settings"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"max_position_embeddings": 1.5}, "max_position_embeddings"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"head_dim": 24}, "head size is 24"),
        ({"intermediate_size": 100}, "100 inputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_we_lack_is_refused_by_name(tmp_path, config, named):
    with pytest.raises(ForerunError, match=re.escape(named)):
        LLM(tiny.write_folder(tmp_path, **config))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, "missing"),
        ("model.norm.weight", np.ones(32), "shape"),
        ("model.layers.0.self_attn.q_proj.bias", np.ones(64), "leave out"),
        ("model.layers.2.input_layernorm.weight", np.ones(64), "leave out"),
    ],
)
def test_a_tensor_that_does_not_fit_the_config_is_refused_by_name(tmp_path, name, value, cause):
    def edit(tensors):
        if value is None:
            del tensors[name]
        else:
            tensors[name] = value

    with pytest.raises(ForerunError, match=f"{name}.*{cause}"):
        LLM(tiny.write_folder(tmp_path, edit=edit))
