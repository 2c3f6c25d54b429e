"""A mixed load on a real `forerun serve`: several models and protocols, hang-ups, and a kill."""

import json
import random
import re
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def cases(names, tokens, words):
    """Each is a path, a seeded body, and the keys under which its reply has the answer."""
    made = []
    for name in names:
        for kind in range(6):
            seed = len(made)
            text = f"Story {seed}: " + "the ship sailed on. " * (words * (1 + kind % 3) // 4) + "Go on."
            chat, short = (
                {"messages": [{"role": "user", "content": text}]},
                {"max_tokens": tokens, "seed": seed},
            )
            path, body, keys = [
                ("/v1/chat/completions", chat | short | {"logprobs": True}, ["choices"]),
                ("/v1/chat/completions", chat | short | {"json_schema": SCHEMA}, ["choices"]),
                ("/v1/completions", {"prompt": text, "n": 2} | short, ["choices"]),
                ("/v1/messages", chat | short, ["content"]),
                ("/completion", {"prompt": text, "n_predict": tokens, "seed": seed}, ["content"]),
                ("/api/chat", chat | {"options": {"num_predict": tokens, "seed": seed}}, ["message"]),
            ][kind]
            made.append((path, body | {"model": name, "stream": False}, keys))
    return made


class Served:
    def __init__(self, arguments):
        command = [sys.executable, "-m", "forerun", "serve", "--port", "0", *map(str, arguments)]
        self.process, self.log = subprocess.Popen(command, stderr=subprocess.PIPE, text=True), []
        for line in self.process.stderr:
            self.log.append(line)
            if found := re.search(r"serving .* at (\S+)", line):
                break
        else:
            raise AssertionError("".join(self.log))
        self._reader = threading.Thread(target=self.log.extend, args=[self.process.stderr])
        self._reader.start()
        self.http = httpx.Client(base_url=found[1], trust_env=False, timeout=1800)

    def answer(self, case):
        path, body, keys = case
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return json.dumps([reply.json()[key] for key in keys])

    def abandon(self, case, seconds):
        """Hangs up after that long a silence, or else at the stream's first bytes."""
        path, body, _ = case
        with (
            suppress(httpx.TimeoutException),
            self.http.stream("POST", path, json=body | {"stream": True}, timeout=seconds) as reply,
        ):
            assert reply.status_code == 200
            next(reply.iter_bytes())

    def peak(self):
        """Bytes: the most that the server has had resident, and what its helpers alone hold now."""
        with open(f"/proc/{self.process.pid}/status") as status:
            own = 1024 * int(re.search(r"VmHWM:\s+(\d+)", status.read())[1])
        return own + sum(x.memory_full_info().uss for x in psutil.Process(self.process.pid).children())

    def end(self, kill):
        self.process.kill() if kill else self.process.terminate()
        self.process.wait()
        self._reader.join()
        self.process.stderr.close()


def run(arguments, cases, count, clients=6):
    """Each case alone; then a load that a kill cuts short; then, on a new server, the whole load."""
    outcomes, peaks, logs, killed = Counter(), [], [], threading.Event()

    def play(served, seed):
        draw = random.Random(seed)
        number = draw.randrange(len(cases))
        try:
            if seed % 4 == 3:
                served.abandon(cases[number], draw.choice([0.02, 0.2, 60]))
                return "left"
            return "same" if served.answer(cases[number]) == alone[number] else "different"
        except httpx.TransportError:
            if served is first and killed.is_set():
                return "killed"
            raise

    first = served = Served(arguments)
    try:
        alone = [first.answer(case) for case in cases]
        with ThreadPoolExecutor(clients) as pool:
            for done, outcome in enumerate(pool.map(play, [first] * count, range(count))):
                outcomes[outcome] += 1
                if done == count // 3:
                    peaks.append(first.peak())
                    killed.set()
                    first.end(kill=True)
            served = Served(arguments)
            outcomes.update(pool.map(play, [served] * count, range(count, 2 * count)))
        peaks.append(served.peak())
    finally:
        served.end(kill=False)
    logs = first.log + served.log
    return {
        "outcomes": outcomes,
        "statuses": Counter(int(x[1]) for line in logs if (x := re.search(r"POST /\S+ (\d+)", line))),
        "unloads": sum("unloaded" in line for line in logs),
        "peak": max(peaks),
        "exit": served.process.returncode,
        "log": logs,
    }
