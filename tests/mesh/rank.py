"""One of two ranks: `python rank.py SCENE...`. Each scene meets the other rank anew, and prints a line."""

import gc
import json
import os
import signal
import sys
import threading
from unittest import mock

import numpy as np
from mesh import cases

from forerun import LLM, ForerunError, SamplingParams
from forerun.mesh import ranks
from forerun.mesh.greeting import greet, identity
from forerun.mesh.ranks import Follower, Leader
from forerun.mesh.transport import TorchLink
from forerun.plan import ops
from forerun.plan.mesh_ops import Handshake

RANK = int(os.environ["RANK"])
PROMPT, PARAMS = list(range(3, 203)), SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=1)
OPTIONS = {"threads": 1, "attention_speculation": 0.8, "attention_window": 16}


def join(plan, tolerance):
    parts = cases.device(plan), plan, cases.CAPACITY, cases.how(tolerance), TorchLink(60)
    return Follower(*parts) if RANK else Leader(*parts)


def bits():
    """Whether each case equals the emulation, and this rank's cache holds what the emulation's does."""
    same = []
    for pattern, tolerance in cases.CASES:
        plan = cases.model(pattern)
        own, by_hand = join(plan, tolerance), cases.by_hand(plan, tolerance)
        expected = cases.play(by_hand)
        if RANK:
            own.follow()
        else:
            same.append(cases.play(own) == expected)
            own.close()
        same.append(cases.read_cache(own.plain) == cases.read_cache(by_hand))
    return same


def timelines():
    own = join(cases.model("hmhm"), 0.1)
    if RANK:
        return own.follow()
    own.trace(True)
    cases.play(own)
    return [
        [
            [op.cache.layer for op, _, _ in x if isinstance(op, ops.Attention)],
            sum(isinstance(op, Handshake) for op, _, _ in x),
        ]
        for x in own.timelines()
    ]


def link():
    """Rank 0 gets to the exchange only if its send did not wait for the receiver, which receives after it."""
    end, odd = TorchLink(60), np.array([-0.0, np.nan, np.inf, 1e-42], np.float32)
    shared, guess = odd.copy() if RANK else np.full(4, np.nan, np.float32), odd * (1 - RANK)
    if RANK == 0:
        end.send(guess)
    end.share(shared, sending=RANK == 1)
    if RANK == 1:
        end.receive(guess)
    return [end.exchange(RANK), shared.tobytes() == odd.tobytes(), np.array_equal(guess, odd, equal_nan=True)]


def policies():
    """Of the scheduler: for this thread, and for those that a link starts."""
    before = set(os.listdir("/proc/self/task"))
    end = TorchLink(60)
    started = {os.sched_getscheduler(int(x)) for x in set(os.listdir("/proc/self/task")) - before}
    end.exchange(0)
    return os.sched_getscheduler(0), list(started)


def refusals():
    found = []
    for plan, more in [
        (cases.model("mmm", seed=RANK), {}),
        (cases.model("mmm", kv=["f16", "q8"][RANK]), {"attention_window": 16 << RANK}),
        (cases.model(["mmm", "mwm"][RANK]), {"version": RANK}),
        (cases.model("mmm"), {}),
    ]:
        try:
            found.append(greet(TorchLink(60), identity(plan) | more, [10 - RANK, 3 + RANK]))
        except ForerunError as error:
            found.append(str(error))
    return found


def idle():
    """Rank 1 answers heartbeats, and they mix with steps."""
    with mock.patch.object(ranks, "_BEATS", 6000):
        own = join(cases.model("hmh"), 0.1)
        if RANK:
            return own.follow()
        beats, tell = threading.Semaphore(0), own._line.tell
        own._line.tell = lambda *command: (tell(*command), beats.release())[0]
        assert all(beats.acquire(timeout=60) for _ in range(3))
        return len(cases.play(own))


def _fault(victim, sign):
    """The victim signals itself in the middle of a step. Only the wait that it never ends is short."""
    own = join(cases.model("hmh"), 0.1)
    share = own._link.share

    def fatal(data, sending):
        if victim == RANK:
            os.kill(os.getpid(), sign)
        elif sign == signal.SIGSTOP:
            own._link.timeout = 0.2
        share(data, sending)

    own._link.share = fatal
    try:
        own.follow() if RANK else cases.play(own)
    except ForerunError as error:
        if RANK == 0:
            try:
                own.add_pages(1)
            except ForerunError as again:
                return [str(error), str(again)]
        return [str(error)]


def stop_0():
    return _fault(0, signal.SIGSTOP)


def stop_1():
    return _fault(1, signal.SIGSTOP)


def kill_1():
    return _fault(1, signal.SIGKILL)


def api():
    """Rank 1 is signalled at each command, as torchrun signals both ranks."""
    obey = Follower._obey

    def signalled(self, command, arrays):
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(number)
        return obey(self, command, arrays)

    try:
        with mock.patch.object(Follower, "_obey", signalled):
            llm = LLM(os.environ["MODEL"], devices="torchrun", memory=["1GB", "7MB"][RANK], **OPTIONS)
    except SystemExit as end:
        return end.code
    output = llm.generate(PROMPT, PARAMS)
    try:
        LLM(os.environ["MODEL"], devices="torchrun", **OPTIONS)
    except ForerunError as error:
        health = [llm._engine.status().failure]
        with (
            llm._engine._driver.core.runner.backend._line._lock,
            mock.patch.object(llm._engine._driver.core.runner.backend._link, "failure", "lost"),
        ):
            health.append(llm._engine.status().failure)
        return [
            [x.logprob for x in output.logprobs],
            llm._engine._driver.core.runner.cache.pool.limit,
            str(error),
            health,
        ]


if __name__ == "__main__":
    for scene in sys.argv[1:]:
        print(json.dumps(globals()[scene]()), flush=True)
        gc.collect()  # rank 1 follows until rank 0's backend is gone
