"""A grammar that hangs, crashes or eats memory fails alone, and a few helper processes serve the rest."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from engine.rig import Listener, bits, pages_in_use, settle, start_together, text, watch

from forerun import LLM, SamplingParams
from forerun.errors import GrammarError, UnavailableError
from forerun.sampling import grammar, matcher, process
from forerun.sampling.lookahead import GrammarLookahead
from forerun.sampling.parser import STACK

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and needs a limit on memory")

HEALTHY = SamplingParams(max_tokens=40, temperature=1.0, seed=1, logprobs=2, regex="(the user [a-z]{3} ){9}")
ENDLESS = "a?" * 100_000 + "b"  # a mask at its start takes minutes
FORKED = "[xy][xy]" + "a?" * 600 + "b|z[a-z]{30}"  # by way of x, the lexer runs out of fuel
CHAIN = "start: r0\n" + "".join(f"r{i}:r{i + 1}\n" for i in range(18000)) + 'r18000: "b"'


def form(**settings):
    return replace(HEALTHY, **{"regex": None} | settings)


def optional(count):
    return {"properties": {f"p{i}": {"const": 1} for i in range(count)}, "additionalProperties": False}


def helpers(parent=None):
    """Those of this process, or of another, that have not ended."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            state, above = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
            ours = b"sampling.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()
        except (OSError, ValueError):
            continue
        if ours and state != b"Z" and int(above) == (parent or os.getpid()):
            found.add(int(pid))
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def _nothing_tried_yet():
    grammar._judge.cache_clear()


@pytest.fixture
def drafting(tiny_folder):
    return LLM(tiny_folder, threads=1, draft=["grammar", "self"], draft_rows=4)


@pytest.fixture
def compiles(monkeypatch):
    """Gains each source that this process compiles."""
    sources, build = [], grammar.new_parser
    monkeypatch.setattr(grammar, "new_parser", lambda *call: (sources.append(call[1]), build(*call))[1])
    return sources


@pytest.fixture
def stalled(llm):
    """The only helper, suspended; and a request that waits for it."""
    gc.collect()
    grammar._HELPERS.rest()
    llm.generate("x", HEALTHY)
    [helper] = helpers()
    os.kill(helper, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:

        def ask():
            waiting = pool.submit(llm.generate, text(9), form(regex="stalled"))
            eventually(lambda: not grammar._HELPERS._idle)
            return waiting

        yield helper, ask
        if helper in helpers():
            os.kill(helper, signal.SIGCONT)


@pytest.mark.parametrize(
    "settings",
    [
        {"regex": ENDLESS},
        {"regex": "[xy][xy]" + "a?" * 30_000 + "b"},
        {"grammar": f"start: /[xy]{{40}}{ENDLESS}/"},
        {"grammar": "root ::= [xy] [xy] " + '"a"? ' * 9000},
        {"json_schema": {"properties": {"a": {"type": "string", "pattern": f"^[xy][xy]{ENDLESS}$"}}}},
    ],
    ids=["at-once", "later", "lark", "gbnf", "schema"],
)
def test_a_grammar_with_a_mask_that_would_hang_never_reaches_this_process(llm, compiles, settings):
    with pytest.raises(GrammarError, match="too many optional parts in a row"):
        llm.stream("x", form(**settings))
    assert compiles == []


def test_a_users_rules_are_refused_if_one_row_could_hang(llm, compiles):
    wide = 'start: /[xy][xy]/ "a" s\na: "a" "a" | "b"\ns: ' + "|".join("a" * 30_000)
    with pytest.raises(GrammarError, match=r"30000 alternatives.*the limit is 10000"):
        llm.stream("x", form(grammar=wide))
    assert compiles == []


def test_our_own_rules_may_be_more_and_longer_than_a_users(llm, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_GRAMMAR", 9)
    spread = "".join(f'r{i}: "a" | "b" r{i + 1}\n' for i in range(10_001))
    own = grammar.OwnLark(f'start: "a" | "a" "b" r0\n{spread}r10001: "a"')
    assert llm.generate("x", form(grammar=own)).text.startswith("a")


@pytest.mark.parametrize(
    "schema",
    [
        optional(501) | {"type": "object"},
        {
            "anyOf": [
                {
                    "type": "object",
                    "required": [f"p{i}"],
                    **optional(0),
                    "properties": {f"p{i}": {"const": 1}},
                }
                for i in range(2500)
            ]
        },
    ],
    ids=["optional", "anyOf"],
)
def test_a_wide_schema_is_followed_to_its_end(llm, schema):
    closing = llm._engine.encode("}")[-1]
    params = form(
        json_schema=schema, max_tokens=None, logit_bias={closing: 5, llm._engine.encode('"')[-1]: 9}
    )
    [(name, value)] = json.loads(llm.generate("x", params).text).items()
    assert (name[0], value) == ("p", 1)


def test_a_mask_that_meets_a_limit_fails_its_request_alone(llm, drafting):
    bad = form(regex=FORKED.partition("|")[0])
    doomed, beside = start_together(
        drafting, [Listener(drafting, text(9), bad, choices=3), Listener(drafting, text(9), HEALTHY)]
    )
    assert all(isinstance(x, GrammarError) and "too many expressions" in str(x) for x in doomed.outputs)
    assert bits(beside.outputs[0]) == bits(llm.generate(text(9), HEALTHY))
    assert beside.outputs[0].stats.accepted_by["grammar"]
    assert pages_in_use(drafting) == 0
    with pytest.raises(GrammarError, match="failed after"):
        drafting.generate(text(9), bad)


@pytest.mark.parametrize("draft", ["off", ["grammar", "self"]], ids=["plain", "drafted"])
def test_a_limit_spares_requests_on_another_path_through_the_grammar(llm, tiny_folder, compiles, draft):
    x, z = (llm._engine.encode(letter)[-1] for letter in "xz")
    bad, good = (form(regex=FORKED, logit_bias={i: 100}) for i in (x, z))
    engine = LLM(tiny_folder, threads=1, draft=draft, draft_rows=4)
    first, doomed, last = start_together(
        engine, [Listener(engine, text(9), each) for each in (good, bad, good)]
    )
    assert isinstance(doomed.outputs[0], GrammarError)
    assert len(compiles) == 3  # at first; for the one to blame; for all the others
    expected = bits(llm.generate(text(9), good))
    assert bits(first.outputs[0]) == bits(last.outputs[0]) == expected == bits(engine.generate(text(9), good))


def test_a_guess_that_meets_a_limit_costs_only_the_hints(llm):
    x, z = (llm._engine.encode(letter)[-1] for letter in "xz")
    params = form(regex=FORKED, logit_bias={z: 100})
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
    listener, asked, hint = Listener(llm, text(9), form(regex="ab")), [], GrammarLookahead.allows
    constraint = listener.job._choices[0].sampler.constraint
    monkeypatch.setattr(GrammarLookahead, "allows", lambda *call: (asked.append(call[-1]), hint(*call))[1])
    assert constraint.open()
    assert constraint.permitted([], [a]) == [True]
    assert constraint.permitted([], [b, a]) == constraint.permitted([], [a, b])[::-1] == [False, True]
    assert constraint.permitted([a], [b]) == [True]
    constraint.observe(a)
    assert constraint.permitted([], [a, b]) == [False, True]
    assert asked == [[a], [b], [b], [a, b]]


def test_many_masks_that_are_each_quick_enough_meet_the_limit_together(llm, monkeypatch):
    monkeypatch.setattr(matcher, "_MASKS", (0.002, 0))
    listener = Listener(llm, text(9), form(regex="[a-z ]+", max_tokens=1000, ignore_eos=True), choices=16)
    assert all(isinstance(x, GrammarError) for x in listener.start().outputs)


def test_others_run_while_a_grammar_compiles_until_it_is_refused(llm, monkeypatch, compiles):
    expected, outputs = llm.generate(text(9), HEALTHY), []
    monkeypatch.setattr(process, "_SECONDS", 0.3)
    beside = threading.Thread(target=lambda: outputs.append(llm.generate(text(9), HEALTHY)))
    beside.start()
    with pytest.raises(GrammarError, match=r"cannot be compiled.*0\.3 s of CPU time"):
        llm.stream("x", form(grammar=f"start: %json {json.dumps(optional(8000), separators=',:')}"))
    beside.join()
    assert [bits(x) for x in outputs] == [bits(expected)]
    assert len(compiles) == 1


def test_a_grammar_is_checked_without_a_model_under_the_same_limits(monkeypatch):
    assert grammar.lark_fault('start: <call> "<[9]>" <[70000]> /<[0-9]>/ <[^3-5]>') == ""
    assert "absent" in grammar.lark_fault("start: absent")
    assert "allows no token" in grammar.lark_fault("start: A\nA: /a/ & ~/a/")
    monkeypatch.setattr(process, "_SECONDS", 0.001)
    with pytest.raises(GrammarError, match="cannot be compiled"):
        grammar.lark_fault(CHAIN)


def test_a_grammar_that_needs_too_much_memory_is_refused(llm, monkeypatch):
    assert llm.generate("x", form(grammar=CHAIN)).text == "b"  # it needs a deep stack, too
    grammar._HELPERS.rest()
    with monkeypatch.context() as patch:
        patch.setattr(process, "_MEMORY", STACK + (64 << 20))
        with pytest.raises(GrammarError, match="cannot be compiled"):
            llm.generate("x", form(grammar=CHAIN + "\n"))
    assert llm.generate("x", form(regex="[ab]")).finish_reason == "stop"


def test_64_requests_with_distinct_schemas_share_a_few_helpers_and_spend_no_descriptors(llm):
    def counts():
        return len(helpers()), len(os.listdir("/proc/self/fd"))

    def prepare(n):
        return Listener(llm, text(9), form(json_schema={"const": n})), len(helpers())

    grammar._HELPERS.rest()
    _, descriptors = counts()
    with ThreadPoolExecutor(64) as pool:
        listeners, seen = zip(*pool.map(prepare, range(64)), strict=True)
    running = []
    watch(llm, lambda step: running.append(counts()))
    assert [json.loads(x.outputs[0].text) for x in start_together(llm, listeners)] == list(range(64))
    assert 1 <= max(*seen, *(count for count, _ in running)) <= 3
    assert max(count for _, count in running) <= descriptors + 2 * 3


def test_a_repeated_grammar_is_tried_and_compiled_once(llm, monkeypatch, compiles):
    tried, judge = [], grammar._HELPERS.judge
    monkeypatch.setattr(grammar._HELPERS, "judge", lambda *call: (tried.append(call), judge(*call))[1])
    params = form(grammar=grammar.OwnLark("start: /[a-z]{9}/"), max_tokens=3)
    for _ in range(3):
        assert grammar.lark_fault(params.grammar) == ""
        outputs = Listener(llm, text(9), params, choices=8).start().outputs
        assert {x.finish_reason for x in outputs} == {"length"}
    assert (len(tried), len(compiles)) == (1, 1)


def test_queued_requests_hold_no_parser_need_no_helper_and_keep_their_bits(llm, monkeypatch):
    def parsers():
        gc.collect()
        return sum(type(x) is grammar.Compiled for x in gc.get_objects())

    monkeypatch.setattr(grammar, "_KEPT", 2)
    params, before = [form(regex=f"[a-z]{{{n}}}!") for n in range(1, 13)], parsers()
    expected = [bits(llm.generate(text(9), x)) for x in params]
    listeners = [Listener(llm, text(9), x) for x in params]
    assert parsers() == before + 2
    monkeypatch.delattr(grammar, "_judge")
    llm._engine.limit_running(3)
    assert [bits(x.outputs[0]) for x in start_together(llm, listeners)] == expected


def test_others_go_on_while_a_helper_stalls_and_its_wait_counts_for_nothing(llm, stalled, monkeypatch):
    helper, ask = stalled
    monkeypatch.setattr(process, "_SECONDS", 0.3)
    waiting = ask()
    assert llm.generate(text(9), HEALTHY).text.startswith("the user")
    assert llm.generate(text(9), form(regex="new")).text == "new"
    time.sleep(0.3)
    assert not waiting.done()
    os.kill(helper, signal.SIGCONT)
    assert waiting.result().text == "stalled"


@pytest.mark.parametrize("cause", ["was killed by SIGKILL", "gave no answer in 0.2 s"])
def test_a_helper_that_is_lost_at_work_is_a_passing_fault(llm, stalled, monkeypatch, cause):
    helper, ask = stalled
    with monkeypatch.context() as patch:
        patch.setattr(process, "_PATIENCE", 60 if "killed" in cause else 0.2)
        waiting = ask()
        if "killed" in cause:
            eventually(lambda: any(isinstance(x, threading.Timer) for x in threading.enumerate()))
            os.kill(helper, signal.SIGKILL)
        with pytest.raises(UnavailableError, match=f"{cause}; try again"):
            waiting.result()
    assert llm.generate(text(9), form(regex="stalled")).text == "stalled"


def test_a_helper_that_was_killed_while_idle_is_replaced(llm):
    llm.generate("x", HEALTHY)
    for helper in helpers():
        os.kill(helper, signal.SIGKILL)
    eventually(lambda: not helpers())
    assert llm.generate("x", form(regex="new")).text == "new"


def test_an_interpreter_that_does_not_start_is_an_error_until_it_does(llm, monkeypatch, tmp_path):
    grammar._HELPERS.rest()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "absent"))
        with pytest.raises(UnavailableError, match="could not start a process for the grammar"):
            llm.generate("x", HEALTHY)
    assert llm.generate("x", HEALTHY).text.startswith("the user")


def test_the_helpers_end_with_the_model(tiny_folder):
    llm = LLM(tiny_folder, threads=1)
    llm.generate("x", HEALTHY)
    assert helpers()
    settle()
    del llm
    gc.collect()
    assert not helpers()


SCRIPT = """
import signal, sys
from forerun import LLM, SamplingParams
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: None)
llm = LLM(sys.argv[1], threads=1)
backend = llm._engine._driver.core.runner.backend
run = backend.run
backend.run = lambda batch: (print("step", flush=True), input(), run(batch))[-1]
for regex in "[ab]{3}", "[cd]":
    print(llm.generate("x", SamplingParams(regex=regex)).finish_reason)
"""


@pytest.mark.parametrize("killed", [False, True], ids=["draining", "killed"])
def test_a_helper_outlasts_signals_to_stop_but_not_its_parent(tiny_folder, killed):
    def ended():
        with suppress(OSError):
            return not Path(f"/proc/{helper}/cmdline").read_bytes()
        return True

    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", SCRIPT, tiny_folder]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        assert parent.stdout.readline() == "step\n"
        [helper] = helpers(parent.pid)
        for number in (signal.SIGINT, signal.SIGTERM):
            os.killpg(parent.pid, number)
            os.kill(helper, number)
        print(file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "step\n"
        assert not ended()
        if killed:
            parent.kill()
        output, errors = parent.communicate("\n" * 9)
    assert (output.count("stop\n"), errors) == (0 if killed else 2, "")
    eventually(ended)
