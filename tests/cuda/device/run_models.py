from dataclasses import replace

import families
import numpy as np
import pytest
import tiny
from engine.rig import core_of
from server.rig import Server

from forerun import LLM, SamplingParams

PROMPT = [5, 9, 7, 5, 9, 7, 5, 9]
PARAMS = SamplingParams(max_tokens=4, temperature=0.8, seed=3, logprobs=2, ignore_eos=True)


def load(model, **options):
    return LLM(model, **{"device": "cuda", "threads": 1, "draft": "off", "context": 128} | options)


def bits(output):
    return output.token_ids, [(x.logprob, x.top) for x in output.logprobs]


def assert_near_the_cpu(model, output, prompt=PROMPT, **options):
    scores = load(model, device="cpu", **options).score(prompt + output.token_ids)[len(prompt) - 1 :]
    np.testing.assert_allclose([x.logprob for x in output.logprobs], scores, atol=0.02)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("small"), num_key_value_heads=1, num_attention_heads=2)


@pytest.fixture(scope="module")
def plain(small):
    llm = load(small, weights="bf16")
    return llm, llm.generate(PROMPT, PARAMS)


def test_a_model_agrees_with_the_cpu(small, plain):
    assert_near_the_cpu(small, plain[1], weights="bf16")


def test_drafts_and_chunks_change_no_bit(small, plain):
    llm = load(small, weights="bf16", draft=["self", "lookup"], draft_rows=3, draft_depth=2, prefill_chunk=5)
    output = llm.generate(PROMPT, PARAMS)
    assert bits(output) == bits(plain[1])
    assert output.stats.accepted > 0


def test_the_server_answers(plain):
    server = Server(plain[0])
    try:
        body = {"prompt": PROMPT, "max_tokens": 2, "temperature": 0.8, "seed": 3, "logprobs": 1}
        choice = server.http.post("/v1/completions", json=body).json()["choices"][0]
    finally:
        server.close()
    assert choice["logprobs"]["token_logprobs"] == [x.logprob for x in plain[1].logprobs[:2]]


@pytest.mark.parametrize(("tolerance", "prompt"), [(0.0, PROMPT), (1e9, PROMPT * 9)])
def test_two_streams_give_one_devices_bits(small, plain, tolerance, prompt):
    options = {"attention_speculation": tolerance, "attention_window": 2, "weights": "bf16"}
    params = SamplingParams(max_tokens=2, temperature=0.8, seed=3, logprobs=2, ignore_eos=True)
    one, two = (load(small, devices=x, **options).generate(prompt, params) for x in ("cuda", "cuda,cuda"))
    assert bits(one) == bits(two)
    # Only past the first page does a guess leave anything out.
    assert (bits(two) == bits(plain[0].generate(prompt, params))) == (tolerance == 0)


def test_a_hybrid_with_its_mtp_head(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = families.write(families.HYBRID, tmp_path, mtp=True, **layers)
    output = load(model, weights="bf16").generate(PROMPT, PARAMS)
    assert_near_the_cpu(model, output, weights="bf16")
    drafted = load(model, weights="bf16", draft="mtp", draft_rows=2, draft_depth=1).generate(PROMPT, PARAMS)
    assert bits(drafted) == bits(output)
    assert drafted.stats.drafted > 0


def test_a_sliding_window_that_has_left_its_first_page(tmp_path):
    """The first layer has the window and the second none."""
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    model, prompt = families.write("gemma3_text", tmp_path, **sizes), PROMPT * 17
    llm = load(model, weights="bf16", prefill_chunk=128, context=192, draft="lookup", draft_rows=2)
    backend, tables = core_of(llm).runner.backend, []
    run = backend.run
    backend.run = lambda batch: tables.append(list(batch[0].windows[0])) or run(batch)
    output = llm.generate(prompt, replace(PARAMS, max_tokens=2))
    assert tables[-1][0] == -1
    assert_near_the_cpu(model, output, prompt, weights="bf16", context=192)


def test_a_mixture(tmp_path):
    model = families.write("qwen3_moe", tmp_path, num_hidden_layers=1)
    assert_near_the_cpu(model, load(model, weights="bf16").generate(PROMPT, PARAMS), weights="bf16")


def test_streams_ngrams_and_sparse_attention(tmp_path):
    layers = {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "ple_layer_ids": [1],
    }
    sizes = {"indexer_budget": 4, "indexer_compress_ratio": 2, "num_key_value_heads": 1}
    model, params = (
        families.write("qwen4_exp_text", tmp_path, **layers, **sizes),
        replace(PARAMS, max_tokens=2),
    )
    assert_near_the_cpu(model, load(model, weights="bf16").generate(PROMPT, params), weights="bf16")


def test_pages_and_states_come_back_from_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = families.write(families.HYBRID, tmp_path / "model", **layers)
    outputs = []
    for layout in ("0132", "tiled"):
        with load(model, weights="bf16", kv="q8-q4", kv_layout=layout, disk_cache="1GB") as llm:
            outputs.append(llm.generate([*PROMPT, 7], replace(PARAMS, max_tokens=1)))
    assert [x.stats.cached_tokens for x in outputs] == [0, 8]
    assert bits(outputs[0]) == bits(outputs[1])
