import json
import os
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from forerun import ForerunError
from forerun.measure import depth, speed
from forerun.measure.arm import TrialRequest
from forerun.measure.peers import PeerSetup, place_of, split_lookup, start_peer
from forerun.measure.settings import DepthSettings, SpeedSettings
from forerun.options import Options

SETUP = PeerSetup("model.gguf", threads=3, context=700)

# Flash attention is faster in all but decode.
SCRIPTED = """
import json, sys
for line in sys.stdin:
    with open(__file__ + ".log", "a") as log:
        log.write(line)
    question = json.loads(line)
    cost = 1 if question.get("flash") == (question.get("measure") != "decode") else 2
    seconds = [cost * rows for rows in question.get("counts", [1])]
    print(json.dumps({"name": "scripted", "seconds": seconds}), flush=True)
"""

# As much of the C API as the worker calls. It logs each context's settings and each batch.
STAND_IN = """
import json
from types import SimpleNamespace as Struct
__version__ = "0"
print("chatter on standard output")
def log(entry):
    with open(__file__ + ".log", "a") as file:
        print(json.dumps(entry), file=file)
def llama_batch_init(rows, *_):
    arrays = {name: [0] * rows for name in ("token", "pos", "logits", "n_seq_id")}
    return Struct(seq_id=[[0] for _ in range(rows)], **arrays)
def llama_init_from_model(model, params):
    log(vars(params))
    return params
def llama_decode(context, batch):
    log([batch.pos[0], batch.n_tokens, sum(batch.logits[: batch.n_tokens])])
def __getattr__(name):
    return lambda *_: Struct()
"""

# A model that counts, and ends its text at 8.
COUNTING = """
logged_decode = llama_decode
def llama_decode(context, batch):
    context.rows = batch.token[: batch.n_tokens]
    logged_decode(context, batch)
def llama_sampler_sample(sampler, context, row):
    return context.rows[row] + 1
def llama_vocab_is_eog(vocabulary, token):
    return token == 8
"""
# A cache that starts empty, and logs where a copied block is put.
COPYING = """
def llama_memory_seq_pos_max(memory, sequence):
    return -1
def llama_state_seq_get_size(context, sequence):
    return 1
def llama_memory_seq_add(memory, sequence, first, last, shift):
    log(shift)
"""
# A model of 40 MB, which takes no memory if it is mapped.
LOADING = """
def llama_model_load_from_file(file, params):
    global weights
    mapped = getattr(params, "use_mmap", True)
    log("mapped" if mapped else "read")
    weights = b"1" * (1 if mapped else 40 << 20)
    return Struct()
"""
ONE_RIGHT_GUESS = """
def LlamaPromptLookupDecoding(match, count):
    return lambda text: text[-1:].repeat(count) + 1
"""


def program(tmp_path, source):
    """A stand-in for another environment's Python, which runs `source` in place of the worker."""
    (tmp_path / "worker.py").write_text(source)
    path = tmp_path / "python"
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{tmp_path / "worker.py"}"\n')
    path.chmod(0o755)
    return str(path)


def logged(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_peer_gets_the_same_work_and_its_faster_setting_for_each_measure(model, tmp_path):
    settings = SpeedSettings(
        only=["decode,prefill,rows"],
        rounds=2,
        decode_tokens=5,
        prefill_tokens=70,
        peer=[program(tmp_path, SCRIPTED)],
    )
    report = speed.run(model, Options(threads=1), settings, lambda text: None)
    setup, *questions = logged(tmp_path / "worker.py.log")
    assert (setup["file"], setup["threads"]) == (model, 1)
    assert {(q["measure"], len(q["prompt"])) for q in questions if "prompt" in q} == {
        ("decode", 32),
        ("prefill", 70),
    }
    assert report.peer["settings"] == "flash attention off for decode, on for prefill, on for rows"
    assert report.decode.peer_tokens_per_second.samples == (5, 5)
    assert report.prefill.times_peer == report.prefill.tokens_per_second.over(
        report.prefill.peer_tokens_per_second
    )
    assert [cost.peer_times_one_row.median for cost in report.rows] == [cost.rows for cost in report.rows]


def test_the_worker_runs_the_batches_that_forerun_runs(tmp_path, monkeypatch):
    (tmp_path / "llama_cpp.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    log = tmp_path / "llama_cpp.py.log"

    def batches(measure, *arguments):
        measure(*arguments)
        log.write_text("")
        measure(*arguments)
        return logged(log)

    with closing(start_peer(place_of("llama.cpp"), SETUP)) as peer:
        contexts = [entry for entry in logged(log) if isinstance(entry, dict)]
        assert [(x["flash_attn_type"], x["n_threads"], x["n_threads_batch"]) for x in contexts] == [
            (0, 3, 3),
            (1, 3, 3),
        ]
        assert batches(peer.decode, [7] * 8, 2) == [[0, 8, 1], [8, 1, 1], [9, 1, 1]]
        assert batches(peer.prefill, [7] * 600) == [[0, 512, 0], [512, 88, 1]]
        assert batches(peer.rows, [7] * 12, 8, [4]) == [[0, 8, 1], [8, 4, 4], [8, 4, 4]]


def test_startup_and_memory_launch_the_peer_anew_with_the_same_work(model, tmp_path, monkeypatch):
    (tmp_path / "llama_cpp.py").write_text(STAND_IN + LOADING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    settings = SpeedSettings(
        only=["startup,memory"], rounds=1, decode_tokens=1, prefill_tokens=70, peer=[sys.executable]
    )
    report = speed.run(model, Options(threads=1, draft="off"), settings, str)
    log = logged(tmp_path / "llama_cpp.py.log")
    # A warm-up and a round for each way to load, and no step before the prompt's.
    assert sorted(log[:12:3]) == ["mapped", "mapped", "read", "read"]
    assert [x["n_threads"] for x in log[1:12:3]] == [1] * 4
    assert log[2:12:3] == [[0, 32, 1]] * 4
    assert log[-4:] == [[0, 32, 1], [0, 70, 1], [0, 32, 1], [32, 1, 1]]

    own, *peers = report.startup.arms.values()
    fastest = min(peer.first_token_seconds.median for peer in peers)
    assert own.times_peer.median == report.startup.first_token_seconds.median / fastest
    held = report.memory.arms
    assert held["forerun"].peak_bytes == report.memory.peak_bytes
    assert held["peer, file read"].peak_bytes - held["peer, file mapped"].peak_bytes > 30 << 20
    assert report.peer["name"] == "llama.cpp (llama_cpp 0)"


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import absent_package", "status 1: ModuleNotFoundError"), ("print('hello')", "not a JSON object")],
)
def test_a_peer_that_fails_is_reported_with_its_cause(tmp_path, source, cause):
    with pytest.raises(ForerunError, match=cause):
        start_peer(program(tmp_path, source), SETUP)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr("forerun.measure.peers.find_spec", lambda name: None)
    with pytest.raises(ForerunError, match="pip install llama-cpp-python"):
        place_of("llama.cpp")


def test_a_peer_is_refused_unless_both_arms_run_the_same_weights(folder, model):
    for name, options in [(str(folder), Options()), (model, Options(weights="q4"))]:
        with pytest.raises(ForerunError, match="same weights"):
            speed.run(name, options, SpeedSettings(peer=[sys.executable]), print)


def test_the_worker_checks_guesses_keeps_the_prompt_and_stops_at_the_end_of_text(tmp_path, monkeypatch):
    package = tmp_path / "llama_cpp"
    package.mkdir()
    (package / "__init__.py").write_text(STAND_IN + COUNTING)
    (package / "llama_speculative.py").write_text(ONE_RIGHT_GUESS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    request, log = (
        TrialRequest(tokens=[1, 2, 3], max_tokens=20, temperature=0, seed=0),
        package / "__init__.py.log",
    )
    with closing(start_peer(place_of("llama.cpp"), SETUP)) as peer:
        [plain] = peer.answer(request, 0).answers
        peer.answer(request, 2)
        log.write_text("")
        [drafted] = peer.answer(request, 2).answers
    assert plain.token_ids == drafted.token_ids == [4, 5, 6, 7, 8]
    assert (plain.steps, drafted.steps, drafted.drafted, drafted.accepted) == (4, 2, 4, 2)
    assert logged(log) == [[2, 1, 1], [3, 3, 3], [5, 3, 3]]


def test_lookup_is_asked_of_a_package_by_an_ending():
    names = ["a/python", "a/python+lookup", "llama.cpp+lookup=10"]
    assert [split_lookup(name) for name in names] == [("a/python", 0), ("a/python", 2), ("llama.cpp", 10)]


def test_at_depth_the_peer_fills_once_with_the_setting_that_won_a_short_trial(model, tmp_path):
    settings = DepthSettings(
        depth=["200"], rounds=1, decode_tokens=5, prefill_tokens=70, peer=[program(tmp_path, SCRIPTED)]
    )
    report = depth.run(model, Options(threads=1), settings, str)
    setup, *questions = logged(tmp_path / "worker.py.log")
    assert (setup["context"], setup["kv"], setup["deep"]) == (206, ["f16", "f16"], True)
    assert [(q["measure"], q["kept"], q["flash"]) for q in questions] == [
        *[("prefill", 72, True), ("prefill", 72, False), ("prefill", 0, True)],
        *[("decode", 199, True), ("decode", 199, False), ("decode", 199, False)],
        *[("prefill", 130, True)] * 2,
    ]
    assert (report.fill.peer_seconds, report.fill.token_bytes) == (1, 200 * 2 * 32 * 2 * 2)


def test_the_worker_takes_the_kv_type_and_makes_up_a_cache_for_its_trial(tmp_path, monkeypatch):
    (tmp_path / "llama_cpp.py").write_text(STAND_IN + COPYING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with closing(start_peer(place_of("llama.cpp"), replace(SETUP, kv="q8-q4", deep=True))) as peer:
        peer.settle([7] * 328)
        assert peer.describe()["settings"] == "q8-q4 cache, flash attention on for prefill"
    context, _, _, *trial = logged(tmp_path / "llama_cpp.py.log")
    assert (context["type_k"], context["type_v"], context["flash_attn_type"]) == (8, 2, 1)
    assert trial == [[0, 64, 1], 64, 128, [192, 8, 1], [200, 128, 1]]


def test_each_of_several_peers_has_its_ratio_and_the_fastest_stands_for_them(model, tmp_path):
    (tmp_path / "slow").mkdir()
    peers = [
        program(tmp_path / "slow", SCRIPTED.replace("cost * rows", "4 * cost * rows")),
        program(tmp_path, SCRIPTED),
    ]
    settings = SpeedSettings(only=["prefill,rows"], rounds=1, prefill_tokens=40, peer=peers)
    report = speed.run(model, Options(threads=1), settings, str)
    slow, fast = report.prefill.peers["peer 1"], report.prefill.peers["peer 2"]
    assert (slow.tokens_per_second.median, fast.tokens_per_second.median) == (10, 40)
    assert slow.times_peer.median == pytest.approx(report.prefill.tokens_per_second.median / 10)
    assert report.prefill.times_peer == fast.times_peer
    assert [x.seconds.median for x in report.rows[1].peers.values()] == [8, 2]
