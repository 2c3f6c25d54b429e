import json

import assistants
import families
import numpy as np
import pytest
import torch
from assistants import saved
from models.replay import CAPACITY, PAGES, TOKENS, backend_of, checkpoint_of
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from forerun import ForerunError
from forerun.models import open_checkpoint, record_plan, record_side_head
from forerun.plan.batch import Segment
from forerun.plan.passes import expose

SMALL, UNIFIED = "gemma4_text", "gemma4_unified_text"  # the first has layers that share a cache itself
PATH = [11, 200, 7]
HALF_TURNED = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 500.0},
}


def our_logits(target_path, assistant_path, text, path, device="cpu"):
    target = checkpoint_of(target_path)
    head = record_side_head(checkpoint_of(assistant_path, target=target), target)
    backend, last = backend_of(expose(record_plan(target), head.reads), device), len(text) - 2
    hidden = backend.run([Segment(text[:-1], 0, PAGES, [], 1)]).named["hidden"][[last]]
    own, rows = backend.companion(head.plan, CAPACITY, own_cache=False), []
    for token in (text[-1], *path):
        out = own.run([Segment([token], last, PAGES, [], 1, inputs={"hidden": hidden})])
        hidden = out.named["hidden"][[0]]
        rows.append(out.whole[0].copy())
    return np.array(rows)


@pytest.mark.parametrize(
    ("family", "settings", "device"),
    [
        (SMALL, {}, "cpu"),
        (SMALL, {}, "reference"),
        (UNIFIED, {}, "cpu"),
        (SMALL, {"rope_parameters": HALF_TURNED, "num_kv_shared_layers": 0, "attention_k_eq_v": True}, "cpu"),
    ],
)
def test_first_and_deeper_guesses_match_transformers(tmp_path, family, settings, device):
    target = families.build(family, **settings)
    assistant = assistants.build(target)
    expected = assistants.logits_along(target, assistant, TOKENS, PATH)
    ours = our_logits(*saved(tmp_path, target, assistant), TOKENS, PATH, device)
    assert np.abs(ours - expected).max() < 0.05  # the cache is f16, and Gemma 4 does not scale its scores


@torch.no_grad()
def test_a_chain_is_that_of_transformers_candidate_generator(tmp_path):
    target, text = families.build(SMALL), TOKENS[:20]
    assistant = assistants.build(target)
    assistant.generation_config.num_assistant_tokens, target.generation_config.max_length = 4, 99
    table, tokens = target.get_input_embeddings(), torch.tensor([text])
    outputs = target(tokens[:, :-1], use_cache=False, output_hidden_states=True, return_shared_kv_states=True)
    generator = SinglePositionMultiTokenCandidateGenerator(assistant, table, target.generation_config)
    chain, expected = generator.get_candidates(tokens, {}, outputs, False, 0)
    ours = our_logits(*saved(tmp_path, target, assistant), text, chain[0, 20:-1].tolist())
    assert np.abs(ours - expected[0].numpy()).max() < 0.05


def test_the_tokens_that_centroids_pick_get_the_logits_that_transformers_gives(tmp_path):
    target = families.build(SMALL)
    assistant = assistants.build(target, centroids=9)
    expected = assistants.logits_along(target, assistant, TOKENS, PATH)
    picked = expected > expected.min(axis=1, keepdims=True)
    assert picked.sum(axis=1).tolist() == [2 * 31] * 4
    assert (
        np.abs(our_logits(*saved(tmp_path, target, assistant), TOKENS, PATH) - expected)[picked].max() < 0.05
    )


def test_the_file_that_llama_cpp_converted_matches_transformers(tmp_path):
    target = families.build(UNIFIED)
    assistant = assistants.build(target, centroids=9)
    assistant.config.use_ordered_embeddings = False  # the converter drops the centroids
    expected = assistants.logits_along(target, assistant, TOKENS, PATH)
    ours = our_logits(families.save(target, tmp_path), assistants.CONVERTED, TOKENS, PATH)
    assert np.abs(ours - expected).max() < 0.05


@pytest.fixture(scope="module")
def small_assistant(tmp_path_factory):
    return families.save(assistants.build(families.build(SMALL)), tmp_path_factory.mktemp("assistant"))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma3_text", {}, "an assistant for Gemma 4, and .* is of another family"),
        (SMALL, {"hidden_size": 96}, r"width and vocabulary \(64, 279\), and .* has \(96, 279\); pick the"),
        (SMALL, {"num_key_value_heads": 1}, r"head size and KV heads \(16, 2\), and .* has \(16, 1\)"),
        (SMALL, {"layer_types": ["full_attention"] * 4}, "no cache that its layer 0 can read"),
        (SMALL, {"global_head_dim": 64}, r"q_proj.weight has the shape \(64, 32\)"),
    ],
)
def test_an_assistant_for_another_target_is_refused(tmp_path, small_assistant, family, settings, cause):
    target = open_checkpoint(families.write(family, tmp_path, **settings))
    with pytest.raises(ForerunError, match=cause):
        record_side_head(open_checkpoint(small_assistant, target), target)


def test_an_assistant_is_no_model(small_assistant):
    for path in (small_assistant, assistants.CONVERTED):
        with pytest.raises(ForerunError, match="is an assistant for Gemma 4, not a model"):
            open_checkpoint(path)


def test_a_config_as_google_publishes_it_gives_the_same_logits(tmp_path):
    """Those state the global layers' sizes once, and transformers now saves them by layer."""
    target = families.build(UNIFIED)
    folders = saved(tmp_path, target, assistants.build(target))
    expected, path = our_logits(*folders, TOKENS, PATH), folders[1] / "config.json"
    config = json.loads(path.read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"] |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    path.write_text(json.dumps(config))
    assert np.array_equal(our_logits(*folders, TOKENS, PATH), expected)
