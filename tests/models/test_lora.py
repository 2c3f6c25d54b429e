"""Adapters against PEFT's own forward pass, in which they are not merged."""

import json
import logging
import shutil

import adapters
import converted
import encoders
import families
import numpy as np
import pytest
import tiny
from converted.write_adapters import ADAPTERS, CONVERTED, model_and_adapter
from models.replay import TOKENS, checkpoint_of, replayed, their_logits

from forerun import LLM, ForerunError, SamplingParams
from forerun.load import lora
from forerun.models import record_plan
from forerun.models.lora import with_lora
from forerun.plan.weights import QuantType

_UP = "base_model.model.model.layers.0.mlp.up_proj"


def adapted(model, adapter, weights="bf16"):
    return with_lora(checkpoint_of(model, weights), "", str(adapter))[0]


def assert_agrees(checkpoint, theirs, base):
    """The adapter moves the logits far more than the rounding does."""
    ours, truth = replayed(record_plan(checkpoint)), their_logits(theirs)
    effect = np.abs(replayed(record_plan(checkpoint_of(base))) - truth).mean()
    assert effect > 0.2
    assert np.abs(ours - truth).mean() < 0.04 * effect


def write_adapter(path, tensors=None, **settings):
    """For tiny's Llama, with no PEFT."""
    rng = np.random.default_rng(0)
    pair = {
        f"{_UP}.lora_A.weight": rng.normal(0, 0.3, (4, 64)),
        f"{_UP}.lora_B.weight": rng.normal(0, 0.5, (96, 4)),
    }
    path.mkdir(exist_ok=True)
    kept = {name: x for name, x in (pair | (tensors or {})).items() if x is not None}
    tiny.write_safetensors(path / "adapter_model.safetensors", kept, "f32")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": "some/base"}
    (path / "adapter_config.json").write_text(json.dumps(config | settings))
    return path


@pytest.mark.parametrize(
    "name", [*CONVERTED, "qwen2", "qwen3_5_moe_text", "gemma3_text", "granitemoehybrid", "lfm2", "phi3"]
)
def test_an_adapter_in_either_format_fits_its_base_in_either(tmp_path, name):
    theirs, file = model_and_adapter(name, tmp_path), converted.FOLDER / f"{name}.gguf"
    fused = [converted.merged(file, tmp_path / "fused.gguf")] if name in converted.MERGED else []
    for adapter in [tmp_path / "adapter", *([ADAPTERS / f"{name}.gguf"] if name in CONVERTED else [])]:
        for base in (tmp_path / "model", file, *fused):
            assert_agrees(adapted(base, adapter), theirs, base)


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {"use_rslora": True}),
        (False, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 20, "[ud].*_proj": 1}}),
        (False, {"use_dora": True, "strength": 0.05}),
        (False, {"bias": "all", "strength": 0.05}),
        (False, {"modules_to_save": ["norm", "lm_head"], "targets": ["v_proj"], "strength": 0.05}),
        (True, {"targets": ["embed_tokens"]}),
        (True, {"targets": ["lm_head"]}),
        (True, {"targets": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"modules_to_save": ["embed_tokens"], "targets": ["v_proj"], "strength": 0.05}),
        (True, {"modules_to_save": ["embed_tokens"], "targets": ["v_proj"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_each_setting_means_what_it_means_to_peft(tmp_path, tied, settings):
    model = families.build("qwen2", tie_word_embeddings=tied)
    base = families.save(model, tmp_path / "model")
    theirs = adapters.adapt(model, tmp_path / "adapter", **settings)
    assert_agrees(adapted(base, tmp_path / "adapter"), theirs, base)


def test_an_update_for_one_expert_reaches_it_in_a_stack(tmp_path):
    """PEFT saved them so while transformers had a module for each expert."""
    rng, experts = np.random.default_rng(1), "model.layers.0.mlp.experts"
    up, down = rng.normal(0, 0.3, (32, 4)), rng.normal(0, 0.3, (4, 64))
    own = {f"{experts}.2.up_proj.lora_A.weight": down, f"{experts}.2.up_proj.lora_B.weight": up}
    adapter = write_adapter(tmp_path / "adapter", own | dict.fromkeys(f"{_UP}.lora_{x}.weight" for x in "AB"))
    file = converted.FOLDER / "qwen3_5_moe_text.gguf"
    fused = converted.merged(file, tmp_path / "fused.gguf")
    for base, stack, first in ((file, "up_proj", 64), (fused, "gate_up_proj", 160)):
        expected = checkpoint_of(base).tensors[f"{experts}.{stack}"].floats()
        expected[first : first + 32] += 2 * up @ down
        np.testing.assert_allclose(
            adapted(base, adapter).tensors[f"{experts}.{stack}"].floats(), expected, atol=0.01
        )


def test_a_trained_model_agrees_with_peft(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny.REAL, dtype=torch.float32)
    tokens = checkpoint_of(tiny.REAL).tokenizer.encode(
        "The keeper climbed the stairs, and lit the lamp at dusk."
    )

    def scores(module):
        logits = torch.from_numpy(their_logits(module, tokens))
        return logits.log_softmax(-1).numpy()[np.arange(len(tokens) - 1), tokens[1:]]

    plain = scores(model)
    truth = scores(adapters.adapt(model, tmp_path, strength=0.15))
    with LLM(tiny.REAL, weights="bf16", threads=1, draft="off", lora=tmp_path) as llm:
        assert np.abs(np.array(llm.score(tokens)) - truth).mean() < 0.06 * np.abs(plain - truth).mean()


def test_only_the_quantized_matrices_that_it_changes_are_lifted_to_q8(tmp_path, tiny_folder):
    file, adapter = (
        tiny.write_gguf(tiny_folder, tmp_path / "q4.gguf", "Q4_0"),
        write_adapter(tmp_path / "adapter"),
    )
    checkpoint, phrase, _ = with_lora(checkpoint_of(file, "auto"), "q4", str(adapter))
    forms = {name: x.form for name, x in checkpoint.tensors.items() if "up_proj" in name}
    assert list(forms.values()) == [QuantType.Q8, QuantType.Q4]
    assert phrase == f"q4; {adapter} changes 1 tensor, held in q8 to keep the change"
    assert adapted(tiny_folder, adapter, "q4").tensors[next(iter(forms))].form is QuantType.Q4


def test_drafts_and_threads_change_no_bit(tmp_path, tiny_folder):
    table = {"model.embed_tokens.lora_embedding_A": np.cos(np.arange(2.0 * tiny.VOCAB_SIZE)).reshape(2, -1)}
    table["model.embed_tokens.lora_embedding_B"] = 0.1 * np.sin(np.arange(128.0)).reshape(64, 2)
    adapter, params = (
        write_adapter(tmp_path, table),
        SamplingParams(seed=1, max_tokens=24, ignore_eos=True, logprobs=1),
    )

    def answer(**options):
        with LLM(tiny_folder, **{"threads": 1, "draft": "off"} | options) as llm:
            return llm.generate(TOKENS[:20], params)

    alone, drafted = answer(lora=adapter), answer(lora=adapter, threads=2, draft="self", draft_rows=4)
    assert (drafted.token_ids, drafted.logprobs) == (alone.token_ids, alone.logprobs)
    assert drafted.stats.accepted > 8
    assert answer().token_ids != alone.token_ids


def test_its_identity_follows_its_files(tmp_path, tiny_folder):
    def identity():
        return with_lora(checkpoint_of(tiny_folder), "", str(tmp_path))[2]

    write_adapter(tmp_path)
    first = identity()
    assert identity() == first != ""
    write_adapter(tmp_path, lora_alpha=16)
    assert identity() != first


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({}, {"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({}, {"target_parameters": ["mlp.experts.down_proj"]}, "uses target_parameters"),
        ({}, {"alora_invocation_tokens": [1]}, "uses alora_invocation_tokens"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*alters the base"),
        ({}, {"lora_alpha": "8"}, "must hold numbers"),
        ({}, {"alpha_pattern": {"(": 1}}, "regular expressions"),
        ({}, {"use_dora": True}, "needs lora_A and lora_B and lora_magnitude_vector"),
        ({f"{_UP}.lora_B.weight": None}, {}, "up_proj has lora_A, and needs"),
        ({f"{_UP}.lora_B.weight": np.ones((96, 3))}, {}, "have no product"),
        (
            {f"{_UP}.lora_B.weight": np.ones((64, 4))},
            {},
            r"\(64, 64\).*\(96, 64\); it was trained on some/base",
        ),
        ({f"{_UP}.lora_A.weight": np.ones((4, 32))}, {}, r"shape \(96, 32\)"),
        ({f"{_UP}.lora_A.weight": np.full((4, 64), np.nan)}, {}, "up_proj holds numbers that are not finite"),
        ({f"{_UP}.lora_E": np.ones(4)}, {}, "has no model.layers.0.mlp.up_proj.lora_E"),
        ({"base_model.model.score.weight": np.ones((1, 64))}, {}, "has no score.weight"),
        ({"base_model.model.lm_head.weight": np.ones((290, 64))}, {}, "if it adds tokens"),
        (dict.fromkeys(f"{_UP}.lora_{x}.weight" for x in "AB"), {}, "holds no tensors"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, tiny_folder, tensors, settings, message):
    with pytest.raises(ForerunError, match=message):
        LLM(tiny_folder, threads=1, draft="off", lora=write_adapter(tmp_path, tensors, **settings))


def test_the_wrong_file_is_named(tmp_path, tiny_folder):
    model = converted.FOLDER / "mistral.gguf"
    norm = write_adapter(tmp_path / "norm", {"base_model.model.model.norm.weight": np.ones(64)})
    pickled = write_adapter(tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    for adapter, message in [
        (tmp_path / "absent.gguf", "found no"),
        (tiny_folder, "has no adapter_config.json"),
        (model, "no LoRA adapter"),
        (pickled, "adapter_model.bin can run code"),
        (norm, "model.norm.weight is stored differently"),
        (ADAPTERS / "qwen3_5_text.gguf", "for the architecture qwen35, not for llama"),
    ]:
        with pytest.raises(ForerunError, match=message):
            adapted(model, adapter)


def test_tensors_for_pictures_are_left_out_with_a_warning(tmp_path, tiny_folder, caplog):
    tower = "base_model.model.model.vision_tower.fc1"
    adapter = write_adapter(tmp_path, {f"{tower}.lora_{x}.weight": np.ones((4, 4)) for x in "AB"})
    with caplog.at_level(logging.WARNING, "forerun"):
        adapted(tiny_folder, adapter)
    assert "model.vision_tower.fc1.weight" in caplog.text


def test_a_chat_template_beside_the_adapter_is_mentioned(tmp_path, tiny_folder, caplog):
    template = write_adapter(tmp_path) / "chat_template.jinja"
    for text, warned in ((tiny.TEMPLATE, False), ("{{ messages }}", True)):
        template.write_text(text)
        with caplog.at_level(logging.WARNING, "forerun"):
            adapted(tiny_folder, tmp_path)
        assert (f"--chat-template {template}" in caplog.text) == warned


def test_an_adapter_is_not_passed_over_where_a_model_is_expected(tmp_path, tiny_folder, caplog):
    with pytest.raises(ForerunError, match="name its base model, some/base, and add --lora"):
        checkpoint_of(write_adapter(tmp_path / "alone"))
    with pytest.raises(ForerunError, match="is a LoRA adapter"):
        checkpoint_of(ADAPTERS / "mistral.gguf")
    both, name = (
        write_adapter(shutil.copytree(tiny_folder, tmp_path / "both")),
        "model.layers.0.mlp.up_proj.weight",
    )
    with caplog.at_level(logging.WARNING, "forerun"):
        assert (
            checkpoint_of(both).tensors[name].floats() == dict(tiny.read_tensors(tiny_folder))[name]
        ).all()
    assert f"--lora {both}" in caplog.text


def test_a_hub_name_is_downloaded_once(tmp_path, tiny_folder, monkeypatch):
    import huggingface_hub

    snapshot, asked = tmp_path / "models--some--adapter" / "snapshots" / "abc", []

    def download(name, allow_patterns, **_):
        asked.append((name, allow_patterns))
        snapshot.mkdir(parents=True)
        return str(write_adapter(snapshot))

    files = ["README.md", "adapter_config.json", "adapter_model.safetensors", "optimizer.pt"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(lora, "repository_files", lambda name: files)
    assert lora.open_adapter("some/adapter").identity == lora.open_adapter("some/adapter").identity
    assert asked == [("some/adapter", files[1:3])]


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_an_embedding_model_takes_an_adapter(tmp_path, family):
    import torch
    from transformers import AutoModel, AutoTokenizer

    folder = encoders.declare(encoders.write(family, tmp_path / "model"), {"pooling_mode_mean_tokens": True})
    model = AutoModel.from_pretrained(folder)
    targets = f"{adapters.linears(model)}|.*word_embeddings|embed_tokens"
    theirs = adapters.adapt(model, tmp_path / "adapter", targets)
    with torch.no_grad():
        truth = theirs(**AutoTokenizer.from_pretrained(folder)(encoders.QUERY, return_tensors="pt"))[0][
            0
        ].mean(0)
    gaps = []
    for adapter in (None, tmp_path / "adapter"):
        with LLM(folder, threads=1, weights="bf16", lora=adapter) as llm:
            gaps.append(np.abs(llm.embed([encoders.QUERY])[0] - truth.numpy()).mean())
    assert gaps[1] < 0.04 * gaps[0]
