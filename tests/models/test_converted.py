"""Files from llama.cpp's converter and quantizer give transformers' logits, and llama.cpp's."""

import converted
import numpy as np
import pytest
from models.replay import checkpoint_of, guessed, replayed

from forerun.load.gguf_config import GgufKeys
from forerun.load.gguf_file import read_gguf
from forerun.models import deepseek_v3, record_head, record_plan


def logits(path, **rope):
    checkpoint = checkpoint_of(path)
    checkpoint.config["rope_parameters"].update(rope)
    return replayed(record_plan(checkpoint))[converted.ROWS]


@pytest.mark.parametrize("name", converted.CASES)
def test_a_converted_file_means_what_its_checkpoint_did(name):
    ours, theirs = logits(converted.FOLDER / f"{name}.gguf"), np.load(converted.FOLDER / f"{name}.npz")
    assert np.abs(ours - theirs["transformers"]).max() < 0.02
    if name == "gpt_oss":  # llama.cpp rounds the bounds of YaRN's ramp, which this model's config does not
        ours = logits(converted.FOLDER / f"{name}.gguf", truncate=True)
    assert np.abs(ours - theirs["llama.cpp"]).max() < 0.02


@pytest.mark.parametrize("name", converted.MERGED)
def test_merged_tensors_give_the_same_bits(name, tmp_path):
    apart = converted.FOLDER / f"{name}.gguf"
    together = converted.merged(apart, tmp_path / "m.gguf")
    assert np.array_equal(logits(together), logits(apart))
    if name.startswith("qwen3_5"):
        first, second = (guessed(x, record_head(x)) for x in map(checkpoint_of, (apart, together)))
        assert np.array_equal(first, second)


@pytest.mark.parametrize(("experts", "groups"), [(256, (8, 4)), (384, (1, 1))])
def test_deepseek_v3s_first_files_route_by_its_groups(experts, groups):
    metadata, tensors = read_gguf(converted.FOLDER / "deepseek_v3.gguf")
    values = metadata.values
    del values["deepseek2.expert_group_count"], values["deepseek2.expert_group_used_count"]
    values |= {"deepseek2.expert_count": experts, "tokenizer.ggml.tokens": [""] * 129280}
    config = deepseek_v3.GGUF.config(GgufKeys(metadata, "deepseek2", tensors))
    assert (config["n_group"], config["topk_group"]) == groups
