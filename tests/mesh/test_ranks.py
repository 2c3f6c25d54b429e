"""Importing torch takes seconds, so one pair of processes plays every scene of rank.py."""

import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from engine.rig import core_of
from mesh import cases
from namespaces import IP, isolated, require

from forerun import LLM, SamplingParams

HERE = Path(__file__).parent
ADDRESSES = ("10.77.0.1", "10.77.0.2")  # each exists only inside a namespace of this test's
OPTIONS = {"threads": 1, "attention_speculation": 0.8, "attention_window": 16}


@pytest.fixture
def hosts():
    """Two network namespaces, joined by one cable whose ends are both called wire."""
    names = [f"forerun-{uuid.uuid4().hex[:12]}" for _ in ADDRESSES]

    def ip(line):
        subprocess.run([IP, *line.split()], check=True)

    with ExitStack() as stack:
        for name in names:
            require([IP, "netns", "add", name], "root and `ip`")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            for link in ("lo", "wire"):
                ip(f"-n {name} link set {link} up")
        yield names


@pytest.fixture
def ranks(hosts, tiny_folder):
    scenes = [
        "api",
        "bits",
        "timelines",
        "link",
        "policies",
        "refusals",
        "idle",
        "stop_0",
        "stop_1",
        "kill_1",
    ]
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": ADDRESSES[0],
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "wire",
        "MODEL": str(tiny_folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])),
    }
    with ExitStack() as stack:
        started = []
        for rank, host in enumerate(hosts):
            command = [IP, "netns", "exec", host, sys.executable, HERE / "rank.py", *scenes]
            env = os.environ | shared | {"RANK": str(rank)}
            started.append(stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE)))
            stack.callback(started[-1].kill)
        yield started


def test_two_ranks_on_two_hosts(ranks, tiny_folder):
    def said(rank):
        return json.loads(ranks[rank].stdout.readline())

    alone = LLM(tiny_folder, devices="cpu", **OPTIONS)
    output = alone.generate(
        list(range(3, 203)), SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=1)
    )
    assert 0 < sum(output.stats.attention_hit_rates) < 2
    logprobs, pages, second_model, health = said(0)
    assert health == [None, "lost"]
    assert logprobs == [x.logprob for x in output.logprobs]
    assert pages < 7e6 / core_of(alone).runner.plan.cache.page_bytes  # rank 1's budget
    assert "serves one model" in second_model
    assert said(1) == 0  # the status of its SystemExit, and no signal's

    assert [said(0), said(1)] == [[True] * 2 * len(cases.CASES), [True] * len(cases.CASES)]
    assert [said(0), said(1)] == [[[[0, 0, 3, 3], 5], [[1, 1, 2, 2], 5]], None]
    assert [said(0), said(1)] == [[1, True, True], [0, True, True]]
    assert [said(0), said(1)] == [[os.SCHED_OTHER, [os.SCHED_BATCH]]] * 2

    weights, settings, versions, pages = refusals = said(0)
    assert said(1) == refusals
    assert weights.startswith("ranks 0 and 1 differ in weights (")
    assert "differ in kv (f16-f16 and q8-q8), attention_window (16 and 32);" in settings
    assert "differ in version (0 and 1), architecture (" in versions
    assert pages == [9, 3]

    assert [said(0), said(1)] == [10, None]  # steps, after heartbeats

    for victim in (0, 1):
        assert all(f"rank {victim} did not answer within 0.2 s" in error for error in said(1 - victim))
        os.waitid(os.P_PID, ranks[victim].pid, os.WSTOPPED)
        ranks[victim].send_signal(signal.SIGCONT)
        assert f"rank {1 - victim} " in said(victim)[0]
    assert said(0) == ["rank 1 has gone; start both ranks again"] * 2
    assert [rank.wait() for rank in ranks] == [0, -signal.SIGKILL]


def test_torchrun_gives_one_answer_and_both_ranks_exit_cleanly(tiny_folder):
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500"
    flags = "--raw --json --seed 1 --max-tokens 8 --attention-speculation 0.8"
    flags += " --attention-window 16 --devices torchrun"
    prompt = "one two three " * 20
    done = subprocess.run(
        [*isolated(), sys.executable, *launch.split(), "-m", "forerun", "run", tiny_folder, *flags.split()],
        input=prompt,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    expected = LLM(tiny_folder, **OPTIONS).generate(prompt, SamplingParams(max_tokens=8, seed=1))
    found = json.loads(done.stdout)
    assert found["token_ids"] == expected.token_ids
    assert found["stats"]["attention_hit_rates"] == expected.stats.attention_hit_rates != []
    assert "attention hits: " in done.stderr
