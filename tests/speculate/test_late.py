"""The draft that `auto` takes comes on the side, from a hub on loopback that may stall or refuse."""

import hashlib
import json
import logging
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from engine.rig import bits, core_of, draft_runners, text, write_costs
from huggingface_hub import constants
from splits import cpu_as_card

from forerun import LLM, SamplingParams
from forerun.backends.cpu import CpuBackend
from forerun.speculate import download, draft_models, late

PARAMS = SamplingParams(max_tokens=30, temperature=0, logprobs=1, ignore_eos=True)
COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        hub.flowing.wait()
        files = {x.name: x.read_bytes() for x in hub.folder.iterdir()}
        if "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(x), "oid": name} for name, x in files.items()
            ]
            body = json.dumps(listed).encode()
        else:
            body = json.dumps(
                {"id": tiny.REAL, "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}
            ).encode()
        self.send_response(403 if hub.gated else 404 if body is None else 200)
        if hub.gated or body is None:
            self.send_header("X-Error-Code", "GatedRepo" if hub.gated else "EntryNotFound")
            body = b""
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(kin_folder, tmp_path, monkeypatch, caplog):
    """It serves the tiny draft under every name, to an empty cache. The tiny target counts as large."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.asked, server.gated, server.flowing = kin_folder, [], False, threading.Event()
    server.handle_error = lambda *_: None  # a download that was given up has hung up
    server.flowing.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    own = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    own |= {
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", own["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # not every entry is a string
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "notes"))
    monkeypatch.setattr(draft_models, "_LEAST_RATIO", 1e-5)
    caplog.set_level(logging.INFO, "forerun")
    yield server
    server.flowing.set()
    server.shutdown()
    server.server_close()


def started(folder, **options):
    llm = LLM(folder, threads=1, draft_rows=4, **options)
    llm._engine.wait_for_draft()
    return llm


def warnings(caplog):
    return [x.getMessage() for x in caplog.records if x.levelno >= logging.WARNING]


def test_answers_come_while_the_hub_stalls_and_the_draft_joins_later(llm, tiny_folder, hub, caplog):
    hub.flowing.clear()
    drafted, plain = LLM(tiny_folder, threads=2, draft_rows=4), bits(llm.generate(text(20), PARAMS))
    before = drafted.generate(text(20), PARAMS)
    hub.flowing.set()
    while not draft_runners(drafted):  # it loads while these run
        assert bits(drafted.generate(text(20), PARAMS)) == plain
        assert not warnings(caplog)
    assert (bits(before), "model" in before.guessed_by) == (plain, False)
    assert "model" in drafted.generate(text(20, 1), PARAMS).guessed_by
    assert f"drafting with {tiny.REAL}" in caplog.text

    hub.asked.clear()
    assert (len(draft_runners(started(tiny_folder))), hub.asked) == (1, [])


def test_a_draft_that_joins_later_has_its_pages_on_disk_too(tiny_folder, hub):
    read = []
    for _ in range(2):
        with started(tiny_folder, disk_cache="100MB") as llm:
            llm.generate(text(100), PARAMS)
            read.append(core_of(llm).speculator.proposers[-1].tokens_read)
    assert read == [100, 0]


def test_a_draft_joins_a_split_model_on_the_cpu(llm, tiny_folder, hub, monkeypatch):
    cpu_as_card(monkeypatch)
    split = started(tiny_folder, device="cuda", gpu_layers=1)
    assert [type(x.backend) for x in draft_runners(split)] == [CpuBackend]
    output = split.generate(text(20), PARAMS)
    assert (bits(output), "model" in output.guessed_by) == (bits(llm.generate(text(20), PARAMS)), True)


def test_a_download_is_given_up_at_its_deadline(tiny_folder, hub, monkeypatch, caplog):
    hub.flowing.clear()
    monkeypatch.setattr(download, "_DEADLINE", 0.5)
    assert draft_runners(started(tiny_folder)) == []
    assert warnings(caplog) == [f"drafting without {tiny.REAL}: the hub did not deliver it in 0.5 seconds"]


def test_a_gated_draft_is_asked_for_once_a_day(tiny_folder, hub, monkeypatch, caplog):
    hub.gated = True
    assert draft_runners(started(tiny_folder)) == []
    hub.asked.clear()
    assert (draft_runners(started(tiny_folder)), hub.asked) == ([], [])
    [warning] = warnings(caplog)
    assert "is gated" in warning

    hub.gated = False
    monkeypatch.setattr(download, "_RETRY", 0)
    assert len(draft_runners(started(tiny_folder))) == 1


def test_a_model_of_another_family_takes_the_general_draft(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(tiny, "CONTROLS", [*tiny.CONTROLS[:2], "</s>"])
    monkeypatch.setattr(tiny, "TOKENS", tiny.CONTROLS + tiny.TOKENS[3:])
    folder = tiny.write_folder(tmp_path / "stranger")
    assert started(folder).generate("hello there", PARAMS).stats.drafted_by["model"] > 0
    assert draft_runners(started(folder, verify="specinfer")) == []  # or a seed would lose its text


@pytest.mark.parametrize("fault", ["damaged", "too large"])
def test_a_draft_that_cannot_be_loaded_is_dropped_with_one_warning(
    llm, tiny_folder, tmp_path, hub, monkeypatch, caplog, fault
):
    if fault == "damaged":
        hub.folder = tiny.write_folder(
            tmp_path / "bad", edit=lambda tensors: tensors.pop("model.norm.weight")
        )
    else:
        monkeypatch.setattr("forerun.speculate.setup.allowance", lambda *_: 1000)
    drafted = started(tiny_folder)
    [warning] = warnings(caplog)
    assert ("norm" if fault == "damaged" else "of memory") in warning
    output = drafted.generate(text(20) * 2, PARAMS)
    assert bits(output) == bits(llm.generate(text(20) * 2, PARAMS))
    assert output.stats.drafted > 0


def test_where_drafting_must_repeat_the_draft_is_there_from_the_start(tiny_folder, tmp_path, hub):
    """The file of costs is older than auto's draft, and has no prices for it."""
    costs = write_costs(tmp_path)
    saved = json.loads(costs.read_text())
    costs.write_text(json.dumps(saved | {"models": {"target": saved["models"]["target"]}}))
    for options in ({"verify": "specinfer"}, {"draft_costs": costs}):
        assert len(draft_runners(LLM(tiny_folder, **options))) == 1


def test_closing_waits_for_no_download_and_nothing_is_loaded_after_it(tiny_folder, hub, monkeypatch):
    hub.flowing.clear()
    monkeypatch.setattr(late, "load_beside", lambda *_: pytest.fail("it was loaded"))
    llm = LLM(tiny_folder, threads=1)
    coming = core_of(llm).speculator.late
    llm.close()
    hub.flowing.set()
    coming.wait()
    assert hub.asked
    assert coming.take() is None


def test_offline_nothing_is_started_and_nobody_is_warned(tiny_folder, hub, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(download.subprocess, "run", lambda *_, **__: pytest.fail("it was started"))
    assert (draft_runners(started(tiny_folder)), warnings(caplog)) == ([], [])
    assert "HF_HUB_OFFLINE is set" in caplog.text


def test_a_fork_does_not_wait_for_its_parents_load(tiny_folder, hub, monkeypatch):
    coming = core_of(started(tiny_folder)).speculator.late
    with coming._loading, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        stopping = threading.Thread(target=coming.stop, daemon=True)
        stopping.start()
        stopping.join(30)
        assert not stopping.is_alive()
