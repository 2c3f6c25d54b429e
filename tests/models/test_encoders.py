"""Embedding models and rerankers against sentence-transformers: tiny random ones, and two trained ones."""

import json
import shutil
from dataclasses import replace

import encoders
import numpy as np
import peft
import pytest
import torch
from encoders import QUERY, TEXTS, amend, declare, dense
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel

from forerun.engine import Encoder, Engine, open_engine
from forerun.errors import ForerunError
from forerun.models import open_checkpoint, task_at
from forerun.models.locate import required_files
from forerun.models.registry import architectures
from forerun.options import Options

pytestmark = pytest.mark.usefixtures("quick_closing")

EXACT = Options(threads=1, weights="bf16", device="cpu")
MEAN = {"pooling_mode_mean_tokens": True}
SCORER = "AutoModelForSequenceClassification"


@pytest.fixture(scope="module")
def plain_bert(tmp_path_factory):
    return encoders.write("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture
def bert(plain_bert, tmp_path):
    return shutil.copytree(plain_bert, tmp_path / "bert")


def assert_embeds_alike(folder, **settings):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, **settings)
    with Encoder(folder, EXACT) as encoder:
        found = encoder.embed(TEXTS, truncate=True, **settings).vectors
    assert np.all(np.linalg.norm(found - expected, axis=1) < 2e-3 * np.linalg.norm(expected, axis=1))


def assert_reranks_alike(folder):
    expected = CrossEncoder(str(folder), device="cpu").predict([(QUERY, text) for text in TEXTS])
    with Encoder(folder, EXACT) as encoder:
        np.testing.assert_allclose(encoder.rerank(QUERY, TEXTS, truncate=True).scores, expected, atol=1e-3)
    assert np.ptp(expected) > 5e-3


def refusal(folder):
    with pytest.raises(ForerunError) as caught:
        open_engine(folder, EXACT)
    return str(caught.value)


def test_every_family_is_compared():
    assert {name for name, x in architectures().items() if x.encoder} == encoders.FAMILIES.keys()


@pytest.mark.parametrize("family", encoders.FAMILIES)
def test_a_family_embeds_as_sentence_transformers_does(family, tmp_path):
    pooling = {"pooling_mode_lasttoken": True} if family == "qwen3" else MEAN
    folder = declare(encoders.write(family, tmp_path), pooling, "Normalize")
    assert task_at(folder) == "embed"
    assert_embeds_alike(folder)


def test_nomic_bert_reads_its_publishers_own_keys(tmp_path):
    folder = declare(encoders.write("nomic_bert", tmp_path), MEAN)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 2, "n_inner": 96, "n_positions": 8192, "vocab_size": 157}
    own = {"model_type": "nomic_bert", "rotary_emb_base": 1000, "activation_function": "swiglu"} | sizes
    with Encoder(encoders.save(folder, {"config.json": own}), EXACT) as encoder:
        np.testing.assert_allclose(encoder.embed(TEXTS).vectors, expected, atol=2e-3)
    assert "moe_every_n_layers=2" in refusal(amend(folder, moe_every_n_layers=2))


def test_a_model_with_no_files_of_sentence_transformers_takes_the_mean(tmp_path):
    assert_embeds_alike(encoders.write("bert", tmp_path, "AutoModelForMaskedLM"))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_all_poolings_go_side_by_side_with_or_without_the_prompt(bert, include_prompt):
    modes = (
        "cls_token",
        "max_tokens",
        "mean_tokens",
        "mean_sqrt_len_tokens",
        "weightedmean_tokens",
        "lasttoken",
    )
    pooling = {f"pooling_mode_{mode}": True for mode in modes} | {"include_prompt": include_prompt}
    declare(
        bert, pooling, prompts={"query": "find the cat: ", "passage": "text: "}, default_prompt_name="passage"
    )
    assert_embeds_alike(bert)
    assert_embeds_alike(bert, prompt_name="query")


def test_dense_layers_follow_the_pooling(bert):
    assert_embeds_alike(
        declare(bert, MEAN, dense(64, 96, "activation.Tanh", bias=True), dense(96, 20), "Normalize")
    )


def test_a_download_takes_the_modules_files_too(bert):
    files = required_files(declare(bert, MEAN, dense(64, 32), "Normalize"), "owner/model")
    assert files == [
        "tokenizer.json",
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "2_Dense/model.safetensors",
    ]


def test_a_lora_adapter_is_merged_as_peft_merges_it(bert, tmp_path):
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["query", "value", "dense"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModel.from_pretrained(bert), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with Encoder(bert, replace(EXACT, lora=tmp_path / "adapter")) as encoder:
        found, tokens = encoder.embed(TEXTS[1:2]).vectors, torch.tensor([encoder.tokenizer.encode(TEXTS[1])])
    expected, plain = (
        model(tokens).last_hidden_state.mean(1).detach().numpy()
        for model in (adapted, AutoModel.from_pretrained(bert))
    )
    # The merged weights are rounded to bf16.
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(plain - expected)


def test_max_seq_length_and_do_lower_case_are_followed(tmp_path):
    settings = {"max_seq_length": 24, "do_lower_case": True}
    assert_embeds_alike(declare(encoders.write("roberta", tmp_path), MEAN, transformer=settings))


def test_the_layout_that_sentence_transformers_saves_today(bert, tmp_path):
    torch.manual_seed(0)
    layers = [
        modules.Transformer(str(bert), max_seq_length=40),
        modules.Pooling(64, ("max", "cls")),
        modules.Normalize(),
        modules.Dense(128, 64, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(64),
    ]
    SentenceTransformer(modules=layers, device="cpu").save(str(tmp_path / "new"), create_model_card=False)
    assert_embeds_alike(tmp_path / "new")


def test_the_oldest_layout_has_the_model_in_a_folder_of_its_own(bert, tmp_path):
    with Encoder(declare(bert, {"pooling_mode_cls_token": True}), EXACT) as encoder:
        expected = encoder.embed(TEXTS).vectors
    old = shutil.copytree(bert, tmp_path / "old" / "0_Transformer").parent
    for name in ("modules.json", "1_Pooling"):
        shutil.move(old / "0_Transformer" / name, old)
    with Encoder(old, EXACT) as encoder:
        assert encoder.embed(TEXTS).vectors.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median'"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "'Mish'"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "'token_embeddings'"),
        ("2_Dense/config.json", {"out_features": 5}, "2_Dense.weight"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "'fill-mask'"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt_name"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "'SparseEncoder'"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 8}}}, "'text'"),
        ("config.json", {"hidden_act": "relu"}, "'relu'"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(bert, file, changes, named):
    assert named in refusal(amend(declare(bert, MEAN, dense(64, 32)), file, **changes))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"type": "sentence_transformers.models.WeightedLayerPooling"}, "WeightedLayerPooling"),
        ({"type": "their_own_code.Pooling"}, "their_own_code.Pooling"),
        ({"type": "sentence_transformers.models.Normalize"}, "order Transformer, Normalize"),
        ({"path": "../elsewhere"}, "outside the model's folder"),
    ],
)
def test_a_module_that_we_lack_is_refused_by_name(bert, change, named):
    first, second = json.loads((declare(bert, MEAN) / "modules.json").read_text())
    assert named in refusal(encoders.save(bert, {"modules.json": [first, second | change]}))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_cross_encoder_scores_and_truncates_as_sentence_transformers_does(family, tmp_path):
    folder = encoders.write(family, tmp_path, SCORER, num_labels=1)
    assert task_at(folder) == "rerank"
    assert_reranks_alike(amend(folder, "tokenizer_config.json", model_max_length=600))
    amend(folder, sentence_transformers={"activation_fn": "torch.nn.modules.linear.Identity"})
    assert_reranks_alike(amend(folder, "tokenizer_config.json", model_max_length=18))


def test_a_cross_encoder_in_todays_layout(tmp_path):
    folder = encoders.write("bert", tmp_path / "plain", SCORER, num_labels=1)
    prompts = {"prompts": {"ask": "on the "}, "default_prompt_name": "ask"}
    made = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Tanh(), **prompts)
    made.save(str(tmp_path / "saved"), create_model_card=False)
    assert_reranks_alike(tmp_path / "saved")


def test_a_classifier_of_several_labels_is_no_reranker(tmp_path):
    assert "3 labels" in refusal(encoders.write("bert", tmp_path, SCORER, num_labels=3))


@pytest.mark.parametrize("context", [600, 320])
def test_qwen3_reranker_weighs_yes_against_no(context, tmp_path):
    folder = encoders.write("qwen3", tmp_path / "Qwen3-Reranker-tiny", "AutoModelForCausalLM")
    expected, lengths = encoders.qwen_scores(folder, context)
    with open_engine(folder, Options(threads=1, weights="bf16", context=context)) as encoder:
        scores, counts = encoder.rerank(QUERY, TEXTS, truncate=True)
    np.testing.assert_allclose(scores, expected, atol=3e-4)
    assert counts == lengths
    assert (counts[-1] == context) == (context == 320)
    with Engine(folder, Options(threads=1, draft="off")) as engine:  # it is still a language model
        assert len(engine.score("hello there")) > 1


def test_qwen3_reranker_as_a_sequence_classifier(tmp_path):
    folder = encoders.write("qwen3", tmp_path, SCORER, num_labels=1)
    expected, _ = encoders.qwen_scores(folder, auto=SCORER)
    with Encoder(folder, EXACT) as encoder:
        np.testing.assert_allclose(encoder.rerank(QUERY, TEXTS).scores, expected, atol=3e-4)
        control, spelled = encoder.rerank(QUERY, ["a", "<|im_end|>"]).tokens
        assert spelled > control + 3  # a document stays text


def test_a_reranker_with_a_template_of_its_own(tmp_path):
    folder = encoders.write("qwen3", tmp_path / "plain", "AutoModelForCausalLM")
    turns = (
        "{% for x in messages %}{{ 'D' if x.role == 'document' else x.role }}: {{ x.content }}\n{% endfor %}"
    )
    (folder / "chat_template.jinja").write_text(
        f"<|im_start|>{turns}{{{{ 'So:' if add_generation_prompt }}}}"
    )
    made = CrossEncoder(str(folder), device="cpu", prompts={"ask": "Judge."}, default_prompt_name="ask")
    made[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    made.save(str(tmp_path / "saved"), create_model_card=False)
    assert (task_at(folder), task_at(tmp_path / "saved")) == ("generate", "rerank")
    assert_reranks_alike(tmp_path / "saved")


PROSE = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "def mean(xs):\n    return sum(xs) / len(xs)",
    "Größenwahn, naïveté, 東京 and an emoji 🙂",
    "?",
    "no",
    "",
    "The committee met on Tuesday, argued about the budget for hours, and agreed on nothing. " * 30,
]


def test_trained_minilm_is_within_a_cosine_of_0_999_by_default():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with open_engine(name, Options(threads=1)) as encoder:
        found, counts = encoder.embed(PROSE, truncate=True)
    expected = SentenceTransformer(name, device="cpu").encode(PROSE)
    assert (found * expected).sum(axis=1).min() > 0.999
    assert counts[-2:] == [2, 256]


def test_a_trained_cross_encoder_gives_its_scores_by_default():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    with open_engine(open_checkpoint(name), Options(threads=1)) as encoder:
        found = encoder.rerank(query, PROSE[:3]).scores
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in PROSE[:3]])
    np.testing.assert_allclose(found, expected, atol=0.05)
    assert found[0] > 5 > -5 > found[1]
