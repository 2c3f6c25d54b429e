"""One of two ranks: `python rank.py SCENE...`. Each scene meets the other rank anew, and prints a line."""

import gc
import json
import os
import signal
import sys
import time

import numpy as np
from mesh import cases

from forerun import LLM, ForerunError, SamplingParams
from forerun.mesh.greeting import greet, identity
from forerun.mesh.ranks import Follower, Leader
from forerun.mesh.transport import TorchLink
from forerun.plan import ops
from forerun.plan.mesh_ops import Handshake

RANK = int(os.environ["RANK"])
PROMPT, PARAMS = list(range(3, 203)), SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=1)
OPTIONS = {"threads": 1, "attention_speculation": 0.8, "attention_window": 16}


def join(plan, tolerance, timeout=60):
    """Meeting takes as long as it must, and only then does a short timeout hold."""
    link, device = TorchLink(60), cases.device(plan)
    link.exchange(0)
    link.timeout = timeout
    parts = device, plan, cases.CAPACITY, cases.how(tolerance), link
    return Follower(*parts) if RANK else Leader(*parts, 8)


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
            [op.layer for op, _, _ in x if isinstance(op, ops.Attention)],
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


def refusals():
    found = []
    for plan, more in [
        (cases.model("mmm", seed=RANK), {}),
        (cases.model("mmm", kv=["f16", "q8"][RANK]), {"attention_window": 16 << RANK}),
        (cases.model(["mmm", "mwm"][RANK]), {"version": RANK}),
        (cases.model("mmm"), {}),
    ]:
        try:
            found.append(greet(TorchLink(60), identity(plan) | more, 10 - RANK))
        except ForerunError as error:
            found.append(str(error))
    return found


def idle():
    own = join(cases.model("hmh"), 0.1, timeout=2)
    if RANK:
        return own.follow()
    time.sleep(3)
    return len(cases.play(own))


def _fault(victim, sign):
    """The victim signals itself in the middle of a step."""
    own = join(cases.model("hmh"), 0.1, timeout=2)
    if victim == RANK:
        own._link.share = lambda data, sending: os.kill(os.getpid(), sign)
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
    try:
        llm = LLM(os.environ["MODEL"], devices="torchrun", memory=["1GB", "7MB"][RANK], **OPTIONS)
    except SystemExit as end:
        return end.code
    output = llm.generate(PROMPT, PARAMS)
    try:
        LLM(os.environ["MODEL"], devices="torchrun", **OPTIONS)
    except ForerunError as error:
        return [[x.logprob for x in output.logprobs], llm._runner.cache.pool.limit, str(error)]


if __name__ == "__main__":
    for scene in sys.argv[1:]:
        print(json.dumps(globals()[scene]()), flush=True)
        gc.collect()  # rank 1 follows until rank 0's backend is gone
