"""Threads, cancellation and failure, through `LLM`."""

import gc
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tiny
from engine.rig import bits, core_of, pages_in_use, settle, text, watch

from forerun import LLM, ForerunError, SamplingParams

SHORT = SamplingParams(max_tokens=8, seed=1, logprobs=2, ignore_eos=True)
ENDLESS = replace(SHORT, max_tokens=None)


def run_script(folder, body):
    """Its exit status, output and errors, from a process of its own that has `llm` loaded."""
    header = """
        import os, sys, threading
        from forerun import LLM, ForerunError, SamplingParams
        llm = LLM(sys.argv[1], threads=2)
        endless = SamplingParams(ignore_eos=True, seed=1)
    """
    script = textwrap.dedent(header) + textwrap.dedent(body)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


def test_a_shared_prefix_is_run_once(llm):
    rows = watch(llm)
    outputs = llm.generate_many([text(300) + [n] * 10 for n in range(8)], replace(SHORT, max_tokens=1))
    assert sum(rows) == 300 + 8 * 10
    assert sum(x.stats.cached_tokens for x in outputs) == 7 * 300


def test_calls_from_several_threads_get_what_they_would_alone(llm, tiny_folder):
    prompts = [text(10 + 7 * n, n % 3) for n in range(40)]
    with ThreadPoolExecutor(8) as callers:
        outputs = list(callers.map(lambda prompt: llm.generate(prompt, SHORT), prompts))
    alone = LLM(tiny_folder, threads=1)
    assert [bits(x) for x in outputs] == [bits(alone.generate(prompt, SHORT)) for prompt in prompts]
    assert pages_in_use(llm) == 0


def test_a_big_call_leaves_room_for_a_small_one(llm):
    started, joined = threading.Event(), threading.Event()
    watch(llm, lambda step: (started.set(), joined.wait()))
    submit, crowd = llm._engine._driver.submit, []

    def submit_small(sequences):
        crowd.extend(core_of(llm).scheduler.running)
        deliver = sequences[0].deliver
        sequences[0].deliver = lambda event: (ended.extend(x for x in crowd if x.result), deliver(event))
        llm._engine._driver.submit = submit
        submit(sequences)
        joined.set()

    ended = []
    with ThreadPoolExecutor(1) as caller:
        big = caller.submit(llm.generate_many, [[n] for n in range(150)], replace(SHORT, max_tokens=20))
        started.wait()
        llm._engine._driver.submit = submit_small
        llm.generate(text(5), SHORT)
        assert crowd
        assert not ended
        assert [len(x.token_ids) for x in big.result()] == [20] * 150


def test_the_cache_takes_memory_only_as_it_fills(llm):
    pool = core_of(llm).runner.cache.pool
    assert pool.size == 0
    llm.generate(text(10), SHORT)
    assert (pool.taken, pool.size) == (1, 16)
    for seed in range(30):
        llm.generate(text(200, seed), SHORT)
    assert pool.size <= 32 < pool.limit


def test_closing_a_stream_frees_its_pages_within_a_step_and_keeps_its_prefix(llm):
    reached, closed = threading.Event(), threading.Event()
    rows = watch(llm, lambda step: step == 3 and (reached.set(), closed.wait()))
    stream = llm.stream(text(100), ENDLESS)
    next(stream)
    reached.wait()
    stream.close()
    closed.set()
    settle()
    assert (len(rows), pages_in_use(llm)) == (4, 0)
    assert llm.generate(text(100), SHORT).stats.cached_tokens == 99


@pytest.mark.parametrize("at", [0, 2, 20], ids=["first step", "prefill", "decode"])
def test_ctrl_c_stops_within_a_step_and_the_model_goes_on_working(llm, at):
    expected, caught = llm.generate(text(5, 9), SHORT), threading.Event()

    def interrupt(step):
        if step == at:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            caught.wait()

    rows = watch(llm, interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate_many([text(500), text(400, 1)], ENDLESS)
    finally:
        caught.set()
        signal.signal(signal.SIGINT, handler)
    settle()
    assert (len(rows), pages_in_use(llm)) == (at + 1, 0)
    assert bits(llm.generate(text(5, 9), SHORT)) == bits(expected)


def test_ctrl_c_as_the_engine_starts_leaves_no_stray_thread_stepping(llm, monkeypatch):
    start, steps, step = threading.Thread.start, [], core_of(llm).step

    def interrupted(thread):
        start(thread)
        raise KeyboardInterrupt

    core_of(llm).step = lambda: (steps.append(1), step())
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(text(5), SHORT)
    settle()
    assert not steps
    assert len(llm.generate(text(5), SHORT).token_ids) == 8


def test_a_thread_that_cannot_start_fails_only_that_call(llm, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(ForerunError, match="could not start"):
            llm.generate(text(5), SHORT)
    assert len(llm.generate(text(5), SHORT).token_ids) == 8


def test_no_step_runs_while_the_engine_is_paused(llm, tiny_folder):
    rows, stream = watch(llm), llm.stream(text(5), ENDLESS)
    next(stream)
    with llm._engine.paused():
        steps = len(rows)
        LLM(tiny_folder, threads=1).generate(text(5), SHORT)  # gives the engine's thread time to run
        assert len(rows) == steps
    assert list(stream)[-1].output.finish_reason == "length"


def test_an_idle_model_is_freed_with_its_threads(tiny_folder):
    llm = LLM(tiny_folder, threads=3)
    llm.generate(text(70), SHORT)
    next(llm.stream(text(5), ENDLESS))
    settle()
    parts = [weakref.ref(x) for x in (llm, llm._engine._driver, core_of(llm).runner.backend)]
    del llm
    gc.collect()
    assert [part() for part in parts] == [None] * 3
    assert "forerun-engine" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("weights", ["bf16", "q8"])
def test_logits_that_are_not_finite_fail_that_request_and_leave_nothing_cached(tmp_path, device, weights):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][0] = np.nan

    folder = tiny.write_folder(tmp_path, edit=poison, tie_word_embeddings=False)
    llm, fresh = (LLM(folder, device=device, weights=weights, threads=1, prefill_chunk=32) for _ in range(2))
    healthy, poisoned = replace(SHORT, logit_bias={0: -np.inf}), [*text(10), 0, *text(70)]
    for call in (llm.generate, llm.score, lambda prompt: list(llm.stream(prompt))):
        with pytest.raises(ForerunError, match="not finite"):
            call(poisoned)
        assert core_of(llm).runner.cache.pool.taken == 0

    neighbour = llm.stream(text(5, 1), replace(healthy, max_tokens=40))  # on pages that held NaN
    next(neighbour)
    with pytest.raises(ForerunError, match="not finite"):
        llm.generate(poisoned)
    assert bits(list(neighbour)[-1].output) == bits(
        fresh.generate(text(5, 1), replace(healthy, max_tokens=40))
    )


@pytest.mark.parametrize("where", ["run", "advance", "release"])
def test_a_dead_engine_fails_every_request_with_the_cause(llm, where):
    def broken(*args, **keywords):
        raise MemoryError("no pages")

    setattr(core_of(llm).runner.backend if where == "run" else core_of(llm).runner.cache, where, broken)
    for _ in range(2):
        with pytest.raises(ForerunError, match=r"engine stopped.*no pages") as caught:
            llm.generate(text(5), SHORT)
        assert isinstance(caught.value.__cause__, MemoryError)


def test_exit_in_mid_generation_is_clean(tiny_folder):
    script = """
        streams = [llm.stream([n] * 50, endless) for n in range(3, 20)]
        for stream in streams:
            next(stream)
        print("leaving")
    """
    assert run_script(tiny_folder, script) == (0, "leaving\n", "")


def test_a_forked_child_is_refused_can_load_its_own_model_and_exits(tiny_folder):
    script = """
        import gc, signal
        short = SamplingParams(max_tokens=5, seed=1)
        expected = llm.generate("a", short).token_ids
        stream = llm.stream("b", endless)
        next(stream)
        if not (child := os.fork()):
            signal.alarm(60)
            try:
                llm.generate("a", short)
            except ForerunError as error:
                print("forked" in str(error))
            del llm, stream
            gc.collect()
            print(LLM(sys.argv[1], threads=2).generate("a", short).token_ids == expected)
            sys.exit(0)
        print(os.waitpid(child, 0)[1], list(stream)[-1].output.finish_reason)
    """
    assert run_script(tiny_folder, script) == (0, "True\nTrue\n0 length\n", "")


def test_a_child_forked_from_an_idle_model_exits_cleanly(tiny_folder):
    script = """
        import signal
        llm.generate("a", SamplingParams(max_tokens=5))
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        if not (child := os.fork()):
            signal.alarm(60)
            sys.exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(tiny_folder, script) == (0, "0\n", "")
