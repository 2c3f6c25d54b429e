import json
import math

import converter
import families
import numpy as np
import pytest
import tiny
import torch
from models.replay import GUESS, TEXT, checkpoint_of, guessed

from forerun import ForerunError
from forerun.models import open_checkpoint, record_head, record_plan, record_side_head


@pytest.mark.parametrize(
    ("family", "device", "file"),
    [
        (families.HYBRID, "cpu", "safetensors"),
        (families.HYBRID, "cpu", "gguf"),
        (families.HYBRID, "reference", "safetensors"),
        ("qwen3_5_moe_text", "cpu", "safetensors"),
    ],
)
@torch.no_grad()
def test_the_mtp_head_matches_torch_and_shares_the_targets_vocabulary(tmp_path, family, device, file):
    model = families.build(family)
    mtp, tokens = families.build_mtp(model), torch.tensor([[*TEXT, GUESS]])
    hidden = model.model(tokens[:, :-2], use_cache=False).last_hidden_state
    hidden = torch.cat([hidden, mtp(tokens[:, 1:-1], hidden)[:, -1:]], 1)
    expected = model.lm_head(mtp(tokens[:, 1:], hidden))[0].numpy()

    folder = families.save(model, tmp_path, mtp)
    checkpoint = checkpoint_of(converter.convert(folder, folder / "m.gguf") if file == "gguf" else folder)
    head = record_head(checkpoint)
    assert np.abs(guessed(checkpoint, head, device) - expected).max() < 0.02
    shared = set(head.plan.weights) & set(record_plan(checkpoint).weights)
    assert {weight.name for weight in shared} == {"model.embed_tokens.weight", "lm_head.weight"}


def test_a_checkpoint_without_a_head_has_none(tmp_path, tiny_folder):
    assert record_head(open_checkpoint(families.write(families.HYBRID, tmp_path))) is None
    assert record_head(open_checkpoint(tiny_folder)) is None


def eagle_block(w, embedded, x, norm_before_residual):
    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (64,), w[f"{name}.weight"], 1e-5)

    def linear(x, name):
        return x @ w[f"midlayer.{name}_proj.weight"].T

    def turned(heads):
        angles = torch.arange(len(x))[:, None] * 10000 ** -(torch.arange(8) / 8)
        z = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], -1)

    h = norm(x, "midlayer.hidden_norm")
    both = torch.cat([norm(embedded, "midlayer.input_layernorm"), h], -1)
    q, k, v = (linear(both, f"self_attn.{name}").view(len(x), -1, 16).transpose(0, 1) for name in "qkv")
    scores = turned(q) @ turned(k).repeat_interleave(2, 0).mT / 4 + torch.full([len(x)] * 2, -math.inf).triu(
        1
    )
    attended = (scores.softmax(-1) @ v.repeat_interleave(2, 0)).transpose(0, 1).flatten(1)
    x = (h if norm_before_residual else x) + linear(attended, "self_attn.o")
    h = norm(x, "midlayer.post_attention_layernorm")
    x = x + linear(torch.nn.functional.silu(linear(h, "mlp.gate")) * linear(h, "mlp.up"), "mlp.down")
    return x, norm(x, "norm") @ w["lm_head.weight"].T


@pytest.mark.parametrize(
    ("device", "norm_before_residual"), [("cpu", False), ("cpu", True), ("reference", False)]
)
@torch.no_grad()
def test_an_eagle_head_matches_torch(tmp_path, device, norm_before_residual):
    model, tokens = families.build("qwen3", num_hidden_layers=8), torch.tensor([*TEXT, GUESS])
    settings = {"eagle_aux_hidden_state_layer_ids": None, "norm_before_residual": norm_before_residual}
    folder = families.write_eagle(tmp_path / "head", **settings)
    w = {name: torch.from_numpy(value) for name, value in tiny.read_tensors(folder)}
    states = model(tokens[None, :-2], output_hidden_states=True).hidden_states
    x, embedded = (
        torch.cat([states[n][0] for n in (2, 4, 5)], -1) @ w["fc.weight"].T,
        model.model.embed_tokens(tokens),
    )
    x = torch.cat([x, eagle_block(w, embedded[1:-1], x, norm_before_residual)[0][-1:]])
    expected = eagle_block(w, embedded[1:], x, norm_before_residual)[1].numpy()

    target = checkpoint_of(families.save(model, tmp_path / "target"))
    head = record_side_head(checkpoint_of(folder, target=target), target)
    assert np.abs(guessed(target, head, device) - expected).max() < 0.02
    assert head.ids.tolist() == (w["d2t"] + torch.arange(128)).tolist()
    assert target.tensors["model.embed_tokens.weight"] in head.plan.weights
    assert set(head.deeper.weights) < set(head.plan.weights)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eagle_aux_hidden_state_layer_ids": None}, "not made for a target with 2 layers"),
        ({"target_hidden_size": 128}, "of width 64"),
        ({"norm_before_fc": True}, "norm_before_fc"),
        ({"edit": lambda tensors: tensors.update(d2t=tensors["d2t"] + 200)}, "d2t names tokens outside"),
        ({"edit": lambda tensors: tensors.pop("midlayer.hidden_norm.weight")}, "not an EAGLE-3 head"),
    ],
)
def test_an_eagle_head_that_does_not_fit_is_refused(tmp_path, tiny_folder, settings, cause):
    target = open_checkpoint(tiny_folder)
    with pytest.raises(ForerunError, match=cause):
        record_side_head(open_checkpoint(families.write_eagle(tmp_path, **settings), target), target)


def test_an_eagle_head_is_no_model(tmp_path):
    with pytest.raises(ForerunError, match="give it as the draft"):
        open_checkpoint(families.write_eagle(tmp_path))


def test_each_format_of_eagle_head_names_its_layers_its_own_way(tmp_path, tiny_folder):
    def renamed(tensors):
        for name in list(tensors):
            tensors[name.replace("midlayer", "layers.0")] = tensors.pop(name)
        tensors |= {"embed_tokens.weight": np.ones((tiny.VOCAB_SIZE, 64)), "t2d": np.ones(9, np.uint8)}

    target = open_checkpoint(tiny_folder)
    by_outputs = {
        "eagle_aux_hidden_state_layer_ids": None,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0] * 3},
    }
    head = record_side_head(open_checkpoint(families.write_eagle(tmp_path, **by_outputs), target), target)
    assert head.reads == ("layer 1",) * 3

    layer = json.loads((families.write_eagle(tmp_path, edit=renamed) / "config.json").read_text())
    outer = {key: layer.pop(key) for key in ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids")}
    outer |= {
        "architectures": ["Eagle3Speculator"],
        "target_hidden_size": None,
        "transformer_layer_config": layer,
    }
    (tmp_path / "config.json").write_text(json.dumps(outer))
    head = record_side_head(open_checkpoint(tmp_path, target), target)
    assert head.reads == ("layer 0", "layer 1", "layer 1")
    assert not set(head.plan.weights) & set(target.tensors.values())
