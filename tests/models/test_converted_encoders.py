"""Tiny random encoders as llama.cpp's converter wrote them, against the results of their originals."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest
from converted import FOLDER
from encoders import QUERY, TEXTS

from forerun.engine import open_engine
from forerun.errors import ForerunError
from forerun.load.gguf_file import read_gguf
from forerun.models import locate, task_at
from forerun.options import Options

pytestmark = pytest.mark.usefixtures("quick_closing")

EXPECTED = json.loads((FOLDER / "encoders" / "expected.json").read_text(encoding="utf-8"))


def assert_as_original(name):
    file, task = FOLDER / "encoders" / f"{name}.gguf", "rerank" if name.endswith("reranker") else "embed"
    assert task_at(file) == task
    with open_engine(file, Options(threads=1)) as encoder:
        found, _ = encoder.embed(TEXTS) if task == "embed" else encoder.rerank(QUERY, TEXTS)
    np.testing.assert_allclose(found, EXPECTED[name], atol=1e-3)


@pytest.fixture
def restate(monkeypatch):
    """Has each file read as another writer would have left it. `edit` alters the metadata in place."""

    def call(edit, rename=lambda name: name):
        def read(path):
            metadata, entries = read_gguf(path)
            edit(metadata.values)
            return metadata, [replace(x, name=rename(x.name)) for x in entries if rename(x.name)]

        monkeypatch.setattr(locate, "read_gguf", read)

    return call


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"bert_reranker"}))
def test_a_converted_file_gives_the_originals_results(name):
    assert_as_original(name)


def test_a_bert_reranker_is_refused_since_the_converter_drops_its_pooler():
    with pytest.raises(ForerunError, match=r"lacks the pooler's layer .* use the original checkpoint"):
        assert_as_original("bert_reranker")


def test_an_older_file_states_neither_its_case_nor_its_marks(restate):
    def edit(values):
        for key in [key for key in values if "normalizer" in key or key.endswith(("_token_id", "_token"))]:
            del values[key]
        values["tokenizer.ggml.token_type"] = [1] * len(values["tokenizer.ggml.tokens"])

    restate(edit)
    assert_as_original("nomic_bert")


def test_ollamas_embeddinggemma_calls_itself_gemma3(restate):
    def edit(values):
        for key in list(values):
            values[key.replace("gemma-embedding", "gemma3")] = values.pop(key)
        values |= {"general.architecture": "gemma3", "gemma3.attention.causal": False}

    names = {"dense_2.weight": "dense.0.weight", "dense_3.weight": "dense.1.weight"}
    restate(edit, lambda name: (names | {"output_norm.weight": "norm.weight"}).get(name, name))
    assert_as_original("gemma3_text")


def test_embeddinggemma_without_its_dense_layers_says_so(restate, caplog):
    restate(lambda values: None, lambda name: None if name.startswith("dense") else name)
    open_engine(FOLDER / "encoders" / "gemma3_text.gguf", Options(threads=1)).close()
    assert "--sentence-transformers-dense-modules" in caplog.text


def test_the_normalization_rules_may_be_the_letters_of_their_base64(restate):
    key = "tokenizer.ggml.precompiled_charsmap"
    restate(lambda values: values.update({key: list(base64.b64encode(bytes(values[key])).decode())}))
    assert_as_original("xlm-roberta")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("bert", {"bert.pooling_type": 9}, "bert.pooling_type=9"),
        ("bert", {"bert.attention.causal": True}, "causal"),
        ("xlm-roberta", {"tokenizer.ggml.precompiled_charsmap": [1, 2]}, "is damaged"),
        ("xlm-roberta", {"tokenizer.ggml.scores": [0.0]}, "1 scores"),
        ("qwen3_reranker", {"tokenizer.chat_template.rerank": "{document}"}, "the query once"),
    ],
)
def test_what_we_lack_is_refused_by_name(restate, name, changes, named):
    restate(lambda values: values.update(changes))
    with pytest.raises(ForerunError, match=named):
        assert_as_original(name)
