"""A grammar that hangs, crashes or eats memory fails alone, and its processes end when they should."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from engine.rig import Listener, answer, bits, pages_in_use, settle, start_together, text, watch

from forerun import LLM, ForerunError, SamplingParams
from forerun.errors import GrammarError
from forerun.sampling import grammar, matcher

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and needs a limit on memory")

HEALTHY = SamplingParams(max_tokens=40, temperature=1.0, seed=1, logprobs=2, regex="(the user [a-z]{3} ){9}")
ENDLESS = "a?" * 100_000 + "b"  # a mask at its start takes minutes
NESTED = "start: T0\n" + "".join(f'T{i}: "a"? T{i + 1}\n' for i in range(6000)) + 'T6000: "b"'


def form(**settings):
    return replace(HEALTHY, **{"regex": None} | settings)


def processes():
    """The parent and the session of each that has not ended."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            state, parent, _, session = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:4]
        except (OSError, ValueError):
            continue
        if state != b"Z":
            found[int(pid)] = int(parent), int(session)
    return found


def children(pid):
    return {child for child, (parent, _) in processes().items() if parent == pid}


def family(origin):
    return {pid for pid, (_, session) in processes().items() if session == origin}


def origin_of(llm):
    """Its first process, which this starts, with one more for the healthy grammar."""
    before = children(os.getpid())
    llm.generate("x", HEALTHY)
    [origin] = children(os.getpid()) - before
    eventually(lambda: len(family(origin)) == 2)
    return origin


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def drafting(tiny_folder):
    return LLM(tiny_folder, threads=1, draft=["grammar", "self"], draft_rows=4)


@pytest.mark.parametrize("repeats", [30_000, 100_000])
def test_a_mask_that_hangs_fails_its_request_alone(llm, drafting, repeats):
    origin = origin_of(drafting)
    bad = form(regex="[xy][xy]" + "a?" * repeats + "b")
    doomed, beside = start_together(
        drafting, [Listener(drafting, text(9), bad, choices=3), Listener(drafting, text(9), HEALTHY)]
    )
    assert all(isinstance(x, GrammarError) and "CPU time" in str(x) for x in doomed.outputs)
    assert bits(beside.outputs[0]) == bits(llm.generate(text(9), HEALTHY))
    assert beside.outputs[0].stats.accepted_by["grammar"]
    assert pages_in_use(drafting) == 0
    eventually(lambda: len(family(origin)) == 3)
    with pytest.raises(GrammarError, match="failed after"):
        drafting.generate(text(9), bad)


def test_a_hang_spares_a_request_that_takes_another_path_through_the_same_grammar(llm, drafting):
    x, z = (llm._engine.encode(letter)[-1] for letter in "xz")
    bad, good = (form(regex=f"[xy][xy]{ENDLESS}|z[a-z]{{30}}", logit_bias={i: 100}) for i in (x, z))
    doomed, beside = start_together(drafting, [Listener(drafting, text(9), each) for each in (bad, good)])
    assert isinstance(doomed.outputs[0], GrammarError)
    assert bits(beside.outputs[0]) == bits(llm.generate(text(9), good))


def test_a_guess_that_hangs_costs_only_the_hints(llm):
    x, z = (llm._engine.encode(letter)[-1] for letter in "xz")
    params = form(regex=f"[xy][xy]{ENDLESS}|z[a-z]{{30}}", logit_bias={z: 100})
    expected, listener, hints = llm.generate(text(9), params), Listener(llm, text(9), params), []
    constraint = listener.job._choices[0].sampler.constraint

    def guess(step):
        if not step:
            hints.append(constraint.permitted([], [z]))
            constraint.forced([x, x])
            constraint.permitted([x, x], llm._engine.encode("a"))
            hints.append(constraint.permitted([], [x]))

    watch(llm, guess)
    assert bits(listener.start().outputs[0]) == bits(expected)
    assert hints == [[True], None]


def test_a_guess_is_checked_once_in_each_place(llm, monkeypatch):
    a, b = (llm._engine.encode(letter)[-1] for letter in "ab")
    listener, asked, hint = Listener(llm, text(9), form(regex="ab")), [], matcher.Session.hint
    constraint = listener.job._choices[0].sampler.constraint
    monkeypatch.setattr(matcher.Session, "hint", lambda *call: (asked.append(call[-1]), hint(*call))[1])
    assert constraint.open()
    assert constraint.permitted([], [a]) == [True]
    assert constraint.permitted([], [b, a]) == constraint.permitted([], [a, b])[::-1] == [False, True]
    assert constraint.permitted([a], [b]) == [True]
    constraint.observe(a)
    assert constraint.permitted([], [a, b]) == [False, True]
    assert asked == [[a], [b], [b], [a, b]]


def test_many_masks_that_are_each_quick_enough_meet_the_limit_together(llm, monkeypatch):
    monkeypatch.setattr(matcher, "_MASKS", (0.005, 0))
    listener = Listener(llm, text(9), form(regex="[a-z ]+", max_tokens=1000, ignore_eos=True), choices=16)
    assert all(isinstance(x, GrammarError) for x in listener.start().outputs)


@pytest.mark.parametrize(
    "settings", [{"regex": ENDLESS}, {"grammar": f"start: /{ENDLESS}/"}], ids=["regex", "lark"]
)
def test_others_run_while_a_grammar_compiles_until_it_is_refused(llm, monkeypatch, settings):
    origin, expected, outputs = origin_of(llm), llm.generate(text(9), HEALTHY), []
    monkeypatch.setattr(grammar, "_COMPILING", 0.5)
    beside = threading.Thread(target=lambda: outputs.append(llm.generate(text(9), HEALTHY)))
    beside.start()
    with pytest.raises(GrammarError, match=r"cannot be compiled.*0\.5 s of CPU time"):
        llm.stream("x", form(**settings))
    beside.join()
    assert [bits(x) for x in outputs] == [bits(expected)]
    eventually(lambda: len(family(origin)) == 2)


def test_a_grammar_is_checked_without_a_model_under_the_same_limits(monkeypatch):
    assert grammar.lark_fault('start: "a"') == ""
    assert "absent" in grammar.lark_fault("start: absent")
    monkeypatch.setattr(grammar, "_COMPILING", 0.001)
    with pytest.raises(GrammarError, match="cannot be compiled"):
        grammar.lark_fault(NESTED)


def test_a_grammar_that_needs_too_much_memory_is_refused(llm, monkeypatch):
    params = form(grammar="start: r0\n" + "".join(f"r{i}:r{i + 1}\n" for i in range(18000)) + 'r18000: "b"')
    origin = origin_of(llm)
    size = int(Path(f"/proc/{origin}/statm").read_bytes().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    assert llm.generate("x", params).text == "b"
    llm._engine._intake._grammars._origin._process.call("limit_memory", size + (4 << 20))
    with pytest.raises(GrammarError, match="cannot be compiled"):
        llm.generate("x", replace(params, grammar=params.grammar + "\n"))
    assert llm.generate("x", form(regex="[ab]")).finish_reason == "stop"


def test_waiting_for_the_cpu_counts_for_nothing(llm):
    origin, expected = origin_of(llm), llm.generate(text(9), HEALTHY)

    def suspend(step):
        if step == 3:
            os.killpg(origin, signal.SIGSTOP)
            threading.Timer(1, os.killpg, (origin, signal.SIGCONT)).start()

    watch(llm, suspend)
    assert bits(llm.generate(text(9), HEALTHY)) == bits(expected)


def test_choices_share_a_process_and_a_repeated_grammar_is_not_compiled_again(llm):
    origin, seen = origin_of(llm), set()
    idle = family(origin)
    watch(llm, lambda step: seen.update(family(origin)))
    outputs = Listener(llm, text(9), replace(HEALTHY, max_tokens=3), choices=128).start().outputs
    assert {x.finish_reason for x in outputs} == {"length"}
    assert 0 < len(seen - idle) <= 2  # one for each 64 that run together
    eventually(lambda: family(origin) == idle)


def test_queued_requests_hold_no_process_and_keep_their_bits(llm, monkeypatch):
    monkeypatch.setattr(grammar, "_KEPT", 2)
    origin = origin_of(llm)
    params = [form(regex=f"[a-z]{{{n}}}!") for n in range(1, 25)]
    expected = [bits(llm.generate(text(9), x)) for x in params]
    listeners = [Listener(llm, text(9), x) for x in params]
    eventually(lambda: len(family(origin)) == 1 + 2)
    llm._engine.limit_running(3)
    assert [bits(x.outputs[0]) for x in start_together(llm, listeners)] == expected
    eventually(lambda: len(family(origin)) == 1 + 2)


def test_a_cancelled_request_ends_its_processes(drafting):
    origin = origin_of(drafting)
    listener = Listener(drafting, text(9), HEALTHY)
    watch(drafting, lambda step: step == 2 and listener.job.cancel())
    listener.start()
    settle()
    eventually(lambda: len(family(origin)) == 2)


def test_processes_that_were_killed_are_replaced(llm):
    origin, expected = origin_of(llm), llm.generate(text(9), HEALTHY)
    os.killpg(origin, signal.SIGKILL)
    eventually(lambda: not family(origin))
    assert bits(answer(llm, text(9), HEALTHY)) == bits(expected)


def test_an_interpreter_that_does_not_start_is_an_error_until_it_does(llm, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "absent"))
        with pytest.raises(ForerunError, match="could not start a process for the grammar"):
            llm.generate("x", HEALTHY)
    assert llm.generate("x", HEALTHY).text.startswith("the user")


def test_the_processes_end_with_the_model(tiny_folder):
    llm = LLM(tiny_folder, threads=1)
    origin = origin_of(llm)
    settle()
    del llm
    gc.collect()
    eventually(lambda: not family(origin))


SCRIPT = """
import signal, sys
from forerun import LLM, SamplingParams
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: None)
llm = LLM(sys.argv[1], threads=1)
backend = llm._engine._driver.core.runner.backend
run = backend.run
backend.run = lambda batch: (print("step", flush=True), input(), run(batch))[-1]
print(llm.generate("x", SamplingParams(regex="[ab]{3}")).finish_reason)
"""


@pytest.mark.parametrize("killed", [False, True], ids=["draining", "killed"])
def test_the_processes_outlast_signals_to_stop_but_not_their_parent(tiny_folder, killed):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", SCRIPT, tiny_folder]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        assert parent.stdout.readline() == "step\n"
        [origin] = children(parent.pid)
        eventually(lambda: len(family(origin)) == 3)
        for number in (signal.SIGINT, signal.SIGTERM):
            os.killpg(parent.pid, number)
            os.killpg(origin, number)
        if killed:
            parent.kill()
        output, errors = parent.communicate("\n" * 9)
    assert (output.endswith("stop\n"), errors) == (not killed, "")
    eventually(lambda: not family(origin))
