"""What a family's record can say, shown on families that the tests make up."""

import subprocess
import sys
from dataclasses import replace

import families
import numpy as np
import pytest
import tiny
import tokenizers

from forerun import ForerunError
from forerun.load.gguf_config import decoder_config
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import llama, open_checkpoint, record_plan
from forerun.models.registry import architectures

NOVEL = """
from dataclasses import replace
from forerun.models import llama

ARCHITECTURE = replace(llama.ARCHITECTURE, model_type="novel", gguf={"novel": llama.GGUF})
"""


@pytest.fixture
def define(monkeypatch):
    def call(gguf=None, **fields):
        mappings = {"novel": replace(llama.GGUF, **gguf or {})}
        record = replace(llama.ARCHITECTURE, model_type="novel", gguf=mappings, **fields)
        monkeypatch.setitem(architectures(), "novel", record)

    return call


def test_every_family_is_compared_with_transformers():
    writing = {name for name, architecture in architectures().items() if architecture.plan}
    assert writing == {"llama", *families.FAMILIES, "qwen3_vl_text", "qwen3_vl_moe_text"}  # with their towers


def test_one_new_file_adds_a_family_in_both_formats(tmp_path):
    (tmp_path / "novel.py").write_text(NOVEL)
    folder = tiny.write_folder(tmp_path / "model", model_type="novel")
    script = (
        "import sys; from forerun import models; models.__path__.append(sys.argv[1]);"
        "print(*(models.record_plan(models.open_checkpoint(name)).vocabulary for name in sys.argv[2:]))"
    )
    file = tiny.write_gguf(folder, tmp_path / "m.gguf", architecture="novel")
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path, folder, file], text=True)
    assert printed.split() == [str(tiny.VOCAB_SIZE)] * 2


def test_a_folder_is_refused_by_its_architecture_before_its_tensors_are_read(tmp_path):
    tiny.write_folder(tmp_path, model_type="novel", edit=lambda tensors: tensors.update(ids=np.arange(4)))
    with pytest.raises(ForerunError, match=r"architecture 'novel', which forerun lacks; it runs .*llama"):
        open_checkpoint(tmp_path)


def test_a_gguf_key_that_changes_the_arithmetic_is_refused_unless_the_family_reads_it(
    define, tiny_folder, tmp_path
):
    define({"config": lambda keys: decoder_config(keys) | {"logits_scaling": keys.number("logit_scale")}})

    def opened(**stated):
        metadata = {f"novel.{key}": value for key, value in stated.items()}
        return open_checkpoint(
            tiny.write_gguf(tiny_folder, tmp_path / "m", architecture="novel", metadata=metadata)
        )

    assert opened(logit_scale=6.0).config["logits_scaling"] == 6
    with pytest.raises(ForerunError, match=r"forerun lacks novel\.residual_scale=0\.5"):
        opened(logit_scale=6.0, residual_scale=0.5)


def test_a_family_renames_tensors_and_a_tensor_under_both_names_is_refused(define, tmp_path):
    define(renamed={r"\.gamma$": ".weight", "^ids$": None})

    def written(take):
        def edit(tensors):
            tensors |= {"model.norm.gamma": take(tensors, "model.norm.weight"), "ids": np.arange(4)}

        return tiny.write_folder(tmp_path, model_type="novel", edit=edit)

    assert "model.norm.weight" in {
        weight.name for weight in record_plan(open_checkpoint(written(dict.pop))).weights
    }
    with pytest.raises(ForerunError, match=r"second copy of 'model\.norm\.weight'"):
        open_checkpoint(written(dict.get))


def test_a_familys_own_pre_tokenizer_comes_before_the_formats(define, tiny_folder, tmp_path):
    metadata, text = {"tokenizer.ggml.pre": "refact"}, "a  1"
    file = tiny.write_gguf(tiny_folder, tmp_path / "m", architecture="novel", metadata=metadata)
    with_digits, without = tiny.build_tokenizer(), tiny.build_tokenizer()
    without.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert with_digits.encode(text).ids != without.encode(text).ids
    define()
    assert open_checkpoint(file).tokenizer.encode(text) == with_digits.encode(text).ids
    define({"pre_tokenizers": {"refact": PRE_TOKENIZERS["gpt-2"]}})
    assert open_checkpoint(file).tokenizer.encode(text) == without.encode(text).ids
