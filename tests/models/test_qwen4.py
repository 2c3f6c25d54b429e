"""What Qwen3.8-Flash-Next has that no other family has."""

import json

import converted
import families
import numpy as np
import pytest
import safetensors.numpy
import tiny
from models.replay import TOKENS, backend_of, checkpoint_of, replayed, their_logits

from forerun import ForerunError
from forerun.load.gguf_config import GgufKeys
from forerun.load.gguf_file import read_gguf
from forerun.models import qwen4_exp, record_plan
from forerun.plan.batch import Segment

FAMILY = "qwen4_exp_text"
# End tokens at the start, in a pair, at the edges of chunks, and in the tree.
ENDED = [tiny.EOS if i in (0, 9, 10, 20, 22, 34, 68, 71) else token for i, token in enumerate(TOKENS)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = families.build(FAMILY)
    return model, families.save(model, tmp_path_factory.mktemp("qwen4"))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_an_end_token_cuts_the_ngrams(saved, device):
    model, folder = saved
    ours = replayed(record_plan(checkpoint_of(folder)), device, ENDED)
    assert np.abs(ours - their_logits(model, ENDED)).max() < 0.02


def test_two_layers_of_longer_ngrams_with_whole_tables(tmp_path):
    settings = {"ple_layer_ids": [1, 2], "ngram_size": 4, "heads_per_ngram": 2, "eos_token_id": [tiny.EOS, 0]}
    model = families.build(FAMILY, **settings)
    plan = record_plan(checkpoint_of(families.save(model, tmp_path, save_original_format=False)))
    assert np.abs(replayed(plan, tokens=ENDED) - their_logits(model, ENDED)).max() < 0.02


def test_the_table_stays_in_its_file(saved):
    for path in (saved[1], converted.FOLDER / f"{FAMILY}.gguf"):
        checkpoint = checkpoint_of(path)
        tables = {x for x in checkpoint.tensors if "ngram_embedding" in x or "per_layer_token" in x}
        assert tables
        assert not tables & {weight.name for weight in record_plan(checkpoint).weights}


@pytest.mark.parametrize("kind", ["full_attention", "indexed_attention", "qwen_sparse_attention"])
def test_a_sparse_layer_goes_by_each_name_that_transformers_has_saved(saved, kind):
    checkpoint = checkpoint_of(saved[1])
    checkpoint.config["layer_types"][2] = kind
    assert len(record_plan(checkpoint).cache.paged) == 2


def test_a_file_whose_ratios_are_all_zero_has_the_published_models():
    metadata, tensors = read_gguf(converted.FOLDER / f"{FAMILY}.gguf")
    metadata.values.update(
        {"qwen4exp.attention.compress_ratios": [0] * 3, "qwen4exp.full_attention_interval": 3}
    )
    config = qwen4_exp.ARCHITECTURE.gguf["qwen4exp"].config(GgufKeys(metadata, "qwen4exp", tensors))
    assert config["layer_types"] == ["linear_attention", "linear_attention", "full_attention"]
    assert config["indexer_compress_ratio"] == 4


def test_a_quantized_cache_leaves_the_indexers_keys_in_f16(saved):
    cache = record_plan(checkpoint_of(saved[1])).cache.stored_as("q4")
    assert [group.keys.value for group in cache.paged] == ["q4", "f16"]


def test_a_copied_state_keeps_the_last_tokens(saved):
    backend = backend_of(record_plan(checkpoint_of(saved[1])))
    backend.add_states(1)
    backend.run([Segment(TOKENS[:5], 0, [0], [], 0, 0)])
    backend.copy_state(0, 1)
    first, second = (backend.run([Segment([9], 5, [0], [], 1, state)]).whole[0].copy() for state in (0, 1))
    assert np.array_equal(first, second)


@pytest.mark.parametrize(
    ("changes", "dropped", "cause"),
    [
        ({"indexer_kv_heads": 2}, None, "lacks indexer_kv_heads=2"),
        ({"indexer_budget": 13}, None, "multiple of its indexer_compress_ratio"),
        ({"indexer_n_heads": None}, None, "lacks indexer_n_heads"),
        ({"output_gate_type": "gelu"}, None, "lacks output_gate_type='gelu'"),
        ({"ple_conv_kernel_size": 7}, None, "ple_conv_kernel_size must be an integer from 1 to 6"),
        ({"ple_layer_ids": []}, None, "wrongly leave out"),
        ({}, "shard_2.weight", "is a shard missing"),
        ({}, "layer_multipliers", "lacks the hash's constants"),
    ],
)
def test_what_would_be_wrong_is_refused(saved, tmp_path, changes, dropped, cause):
    tensors = safetensors.numpy.load_file(saved[1] / "model.safetensors")
    kept = {name: x for name, x in tensors.items() if not (dropped and name.endswith(dropped))}
    safetensors.numpy.save_file(kept, tmp_path / "model.safetensors")
    config = json.loads((saved[1] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    tiny.write_tokenizer(tmp_path)
    with pytest.raises(ForerunError, match=cause):
        record_plan(checkpoint_of(tmp_path))
