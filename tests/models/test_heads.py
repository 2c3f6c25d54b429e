import json

import converted
import converter
import eagle_head
import families
import mtp_heads
import numpy as np
import pytest
import tiny
import torch
from models.replay import GUESS, TEXT, checkpoint_of, guessed

from forerun import ForerunError
from forerun.models import open_checkpoint, record_head, record_plan, record_side_head
from forerun.plan.passes import lm_head


@pytest.mark.parametrize(
    ("family", "device", "file"),
    [
        (families.HYBRID, "cpu", "safetensors"),
        (families.HYBRID, "cpu", "gguf"),
        (families.HYBRID, "reference", "safetensors"),
        ("qwen3_5_moe_text", "cpu", "safetensors"),
        *((family, "cpu", "safetensors") for family in mtp_heads.FAMILIES),
    ],
)
def test_the_mtp_head_matches_torch_and_shares_the_targets_vocabulary(tmp_path, family, device, file):
    model = families.build(family)
    mtp = families.build_mtp(model)
    expected = mtp_heads.their_guesses(mtp, TEXT, GUESS)

    folder = families.save(model, tmp_path, mtp)
    checkpoint = checkpoint_of(converter.convert(folder, folder / "m.gguf") if file == "gguf" else folder)
    head = record_head(checkpoint)
    assert np.abs(guessed(checkpoint, head, device) - expected).max() < 0.02
    shared = set(head.plan.weights) & set(record_plan(checkpoint).weights)
    assert {weight.name for weight in shared} == {"model.embed_tokens.weight", "lm_head.weight"}


def test_a_checkpoint_without_a_head_has_none(tmp_path, tiny_folder):
    assert record_head(open_checkpoint(families.write(families.HYBRID, tmp_path))) is None
    assert record_head(open_checkpoint(tiny_folder)) is None
    assert record_head(open_checkpoint(families.write("deepseek_v3", tmp_path))) is None


def side_head(file, target):
    return record_side_head(checkpoint_of(converted.HEADS / file, target=target), target)


@pytest.mark.parametrize("name", converted.MTP_FILES)
def test_an_mtp_side_file_guesses_as_transformers_did_with_the_targets_vocabulary(name):
    target = checkpoint_of(converted.FOLDER / f"{name}.gguf")
    head = side_head(f"mtp-{name}.gguf", target)
    assert head.kind == "mtp"
    assert np.abs(guessed(target, head)[-3:] - np.load(converted.HEADS / f"{name}.npy")).max() < 0.02
    shared = set(head.plan.weights) & set(target.tensors.values())
    assert {weight.name for weight in shared} == {"model.embed_tokens.weight", "lm_head.weight"}


@pytest.mark.parametrize("name", ["glm4_moe_lite", "nemotron_h", "qwen4_exp_text"])
def test_the_same_head_within_its_models_gguf_file_gives_the_same_bits(name, tmp_path):
    model = converted.FOLDER / f"{name}.gguf"
    target, whole = checkpoint_of(model), checkpoint_of(converted.with_its_head(name, tmp_path / "m.gguf"))
    apart = guessed(target, side_head(f"mtp-{name}.gguf", target))
    assert np.array_equal(guessed(whole, record_head(whole)), apart)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3", {}, "MTP head of a deepseek_v3 model, not of a qwen3"),
        ("glm4_moe_lite", {"hidden_size": 96}, "its hidden_size is 64, and the target's is 96"),
        ("glm4_moe_lite", {"num_hidden_layers": 3}, "its num_hidden_layers is 2, and the target's is 3"),
    ],
)
def test_an_mtp_side_file_of_another_model_is_refused(tmp_path, family, changes, cause):
    with pytest.raises(ForerunError, match=cause):
        side_head("mtp-glm4_moe_lite.gguf", open_checkpoint(families.write(family, tmp_path, **changes)))


@pytest.mark.parametrize(("file", "title"), [("mtp-nemotron_h", "MTP"), ("eagle3-qwen3", "EAGLE-3")])
def test_a_side_file_is_no_model(file, title):
    with pytest.raises(ForerunError, match=f"is an {title} head, not a model; give it as the draft"):
        open_checkpoint(converted.HEADS / f"{file}.gguf")


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cpu", {}),
        ("reference", {}),
        ("cpu", {"norm_before_residual": True, "layer_types": ["sliding_attention", "full_attention"] * 4}),
        ("cpu", eagle_head.SPECULATORS),
        ("cpu", {"fc_norm": True, "model_type": "qwen3", "hidden_act": "gelu_pytorch_tanh"}),
    ],
    ids=str,
)
@torch.no_grad()
def test_an_eagle_head_matches_torch(tmp_path, device, settings):
    model, tokens = families.build("qwen3", num_hidden_layers=8), torch.tensor([[*TEXT, GUESS]])
    folder = families.write_eagle(tmp_path / "head", eagle_aux_hidden_state_layer_ids=None, **settings)
    w = {name: torch.from_numpy(value) for name, value in tiny.read_tensors(folder)}
    states = model(tokens[:, :-2], output_hidden_states=True).hidden_states
    x, embedded = eagle_head.fused(w, [states[n] for n in (2, 4, 5)]), model.model.embed_tokens(tokens)
    x = torch.cat([x, eagle_head.block(w, settings, embedded[:, 1:-1], x)[0][:, -1:]], 1)
    expected = eagle_head.block(w, settings, embedded[:, 1:], x)[1][0].numpy()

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
        ({"parallel_drafting": True}, "parallel_drafting"),
        (
            {"fc_norm": True, "edit": lambda tensors: tensors.pop("fc_norm.2.weight")},
            "fc_norm.2.weight is miss",
        ),
        ({"edit": lambda tensors: tensors.update(d2t=tensors["d2t"] + 200)}, "d2t names tokens outside"),
        ({"edit": lambda tensors: tensors.pop("midlayer.hidden_norm.weight")}, "not an EAGLE-3 head"),
    ],
)
def test_an_eagle_head_that_does_not_fit_is_refused(tmp_path, tiny_folder, settings, cause):
    target = open_checkpoint(tiny_folder)
    with pytest.raises(ForerunError, match=cause):
        record_side_head(open_checkpoint(families.write_eagle(tmp_path, **settings), target), target)


def test_an_eagle_head_from_llama_cpps_converter_guesses_as_its_folder_does(tmp_path):
    target = checkpoint_of(converted.FOLDER / "qwen3.gguf")
    folder = checkpoint_of(families.write_eagle(tmp_path, **converted.EAGLE), target=target)
    theirs, ours = record_side_head(folder, target), side_head("eagle3-qwen3.gguf", target)
    assert np.array_equal(guessed(target, ours), guessed(target, theirs))
    assert (ours.kind, ours.reads, ours.ids.tolist()) == ("eagle", theirs.reads, theirs.ids.tolist())


def test_an_eagle_head_with_no_output_matrix_takes_its_targets(tmp_path, tiny_folder):
    def bare(tensors):
        del tensors["lm_head.weight"], tensors["d2t"]

    target, folder = (
        open_checkpoint(tiny_folder),
        families.write_eagle(tmp_path, edit=bare, draft_vocab_size=None),
    )
    head = record_side_head(open_checkpoint(folder, target), target)
    assert (head.ids, lm_head(head.plan)) == (None, lm_head(record_plan(target)))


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
