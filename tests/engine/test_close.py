"""Closing a model: its calls fail, and the system gets back what it held."""

import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from engine.rig import Listener, text, watch
from engine.test_driver import ENDLESS, SHORT, run_script

from forerun import LLM, ForerunError, SamplingParams

on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="reads /proc")


def test_every_call_fails_after_the_block_and_closing_again_is_harmless(tiny_folder):
    with LLM(tiny_folder, threads=1) as llm:
        assert len(llm.generate(text(5), SHORT).token_ids) == 8
        unstarted, context = llm.stream(text(5), SHORT), llm.context
    llm.close()
    calls = [
        lambda: llm.generate(text(5)),
        lambda: llm.generate(text(5), SamplingParams(regex="a+")),
        lambda: llm.chat([{"role": "user", "content": "Hi"}]),
        lambda: llm.stream(text(5)),
        lambda: llm.score(text(1)),
        lambda: next(unstarted),
        llm._engine.paused().__enter__,
    ]
    for call in calls:
        with pytest.raises(ForerunError, match="has been closed"):
            call()
    assert llm.context == context
    assert "has been closed" in llm._engine.status().failure


def test_a_grammar_whose_compilation_is_cut_short_is_not_blamed(llm, monkeypatch):
    def compile_until_closed(*arguments):
        llm.close()
        raise ForerunError("the regex cannot be compiled")

    monkeypatch.setattr(llm._engine._intake, "request", compile_until_closed)
    with pytest.raises(ForerunError, match="has been closed"):
        llm.generate(text(5), SamplingParams(regex="a+"))


def test_calls_that_are_running_fail(llm):
    started = threading.Event()

    def hold(step):
        started.set()
        while not llm._engine.status().failure:
            time.sleep(0.001)

    watch(llm, hold)
    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(llm.generate, text(5), ENDLESS)
        started.wait()
        listener = Listener(llm, text(6), ENDLESS).start()
        llm.close()
        with pytest.raises(ForerunError, match="has been closed"):
            running.result()
    assert "has been closed" in str(listener.outputs[0])


def test_a_drafter_cannot_close_the_model_that_waits_for_it(llm):
    watch(llm, lambda step: llm.close())
    with pytest.raises(ForerunError, match="a drafter cannot call"):
        llm.generate(text(5), SHORT)


@pytest.mark.parametrize("broken", [False, True])
def test_neither_a_stream_nor_a_failure_keeps_the_backend(llm, broken):
    stream = llm.stream(text(5), ENDLESS)
    next(stream)
    with llm._engine.paused() as core:
        backend = weakref.ref(core.runner.backend)
        if broken:
            core.runner.backend.run = lambda batch: 1 / 0
    del core
    if broken:
        with pytest.raises(ForerunError, match="stopped"):
            llm.generate(text(5), SHORT)
    llm.close()
    assert backend() is None


@on_linux
def test_the_memory_threads_processes_and_files_go_back(tiny_folder, tmp_path):
    folder = tiny.write_folder(tmp_path, hidden_size=512, intermediate_size=8192)
    script = f"""
        from glob import glob
        def held():
            children = [x for path in glob("/proc/self/task/*/children") for x in open(path).read().split()]
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            return resident, len(os.listdir("/proc/self/task")), len(children)
        llm.generate("a", SamplingParams(max_tokens=2))
        llm.close()
        before = held()
        with LLM({str(folder)!r}, threads=3, weights="bf16") as llm:
            stream = llm.stream("a", SamplingParams(regex="[a-z]{{400}}"))
            next(stream)
            during = held()
        files = [os.path.realpath(x) for x in glob("/proc/self/fd/*")] + open("/proc/self/maps").readlines()
        print(*before, *during, *held(), sum({str(folder)!r} in x for x in files))
    """
    status, printed, errors = run_script(tiny_folder, script)
    assert (status, errors) == (0, "")
    *counts, files = map(int, printed.split())
    before, during, after = counts[:3], counts[3:6], counts[6:]
    weights = sum(x.stat().st_size for x in Path(folder).glob("*.safetensors"))
    assert during[0] - after[0] > 0.9 * (during[0] - before[0]) - 8e6 > 0.25 * weights
    assert during[1] > before[1] >= after[1]
    assert (during[2], after[2], files) == (1, 0, 0)
