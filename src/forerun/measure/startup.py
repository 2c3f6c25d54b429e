"""What a new process takes: the time to its first token, and memory. Only one holds the model at a time.

A launch loads what `LLM` does and sends token ids, with the given draft and again with none. Pages of mapped
files count as resident, and are also given apart, since the system can drop them. A peer runs with its file
mapped and with it read, and the ratio is to the faster.

forerun repacks its weights, so its load includes the system's time to provide that memory. That is far longer
in a virtual machine that gives idle memory back to its host.
"""

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from forerun.measure.child import Child
from forerun.measure.peers.package import PeerSetup, start_worker
from forerun.measure.report import Report, by_arm, show
from forerun.measure.rounds import Finding, Rounds, ratio
from forerun.options import Options

_ASKED, _PLAIN = "forerun", "forerun, draft=off"


class Launches:
    """The arms: forerun as asked and with no draft, and each package with both its ways to load a file."""

    def __init__(self, model: str, options: Options, prompt: list[int], rounds: Rounds) -> None:
        self._prompt, self._rounds = prompt, rounds
        self.peers: dict[str, dict[str, str]] = {}  # the name and settings of each that has run
        self._arms = {_ASKED: _own(model, options)}
        if options.draft not in ("off", ["off"], ("off",)):
            self._arms[_PLAIN] = _own(model, replace(options, draft="off"))

    def add_peer(self, arm: str, python: str, setup: PeerSetup) -> None:
        for way in ("mapped", "read"):
            question = setup.for_worker() | {"mapped": way == "mapped"}
            self._arms[f"{arm}, file {way}"] = partial(start_worker, python), question

    def startup(self) -> Finding:
        """The figures outside `arms` are forerun's, with the draft that was asked for."""
        arms = self._rounds.findings("startup", {name: partial(self._timed, name) for name in self._arms})
        peers = [found.first_token_seconds for name, found in arms.items() if name not in (_ASKED, _PLAIN)]
        best = min(peers, key=lambda figure: figure.median, default=None)
        for name, found in arms.items():
            found.times_peer = ratio(found.first_token_seconds, best if name in (_ASKED, _PLAIN) else None)
        own = arms[_ASKED]
        return Finding(load_seconds=own.load_seconds, first_token_seconds=own.first_token_seconds, arms=arms)

    def memory(self, file_bytes: int, prefill: list[int], steps: int) -> Finding:
        """The figures outside `arms` are forerun's, with no draft."""
        arms, plain = {}, _PLAIN if _PLAIN in self._arms else _ASKED
        for name in self._arms:
            self._rounds.progress(f"memory: {name}")
            answer = self._launch(name, {"prefill": prefill, "steps": steps})
            loaded, held = answer["loaded"], answer["held"]
            sizes = Finding(
                loaded_bytes=loaded["resident"], loading_peak_bytes=loaded["peak"], peak_bytes=held["peak"]
            )
            arms[name] = sizes.plus(file_backed_bytes=held["file_backed"])
            if name == plain:
                own = sizes.plus(file_bytes=file_bytes, cache_bytes=answer["cache_bytes"])
        return own.plus(arms=arms)

    def _timed(self, name: str) -> Finding:
        answer = self._launch(name)
        return Finding(
            python_seconds=answer["seconds"] - answer["load_seconds"] - answer["prompt_seconds"],
            load_seconds=answer["load_seconds"],
            prompt_seconds=answer["prompt_seconds"],
            first_token_seconds=answer["seconds"],
            resident_bytes=answer["held"]["resident"],
        )

    def _launch(self, name: str, work: dict[str, Any] | None = None) -> dict[str, Any]:
        start, setup = self._arms[name]
        started = perf_counter()
        with closing(start()) as child:
            answer = child.ask(**setup, prompt=self._prompt)
            answer["seconds"] = perf_counter() - started
            if name not in (_ASKED, _PLAIN):
                self.peers[name.partition(",")[0]] = {
                    "name": answer["name"],
                    "settings": "flash attention on",
                }
            return answer | child.ask(**work) if work else answer


def show_launches(report: Report) -> None:
    if startup := report.startup:
        parts = ("python_seconds", "load_seconds", "prompt_seconds")  # without their spread, to fit a line
        rows = [x.plus(**{part: vars(x)[part].median for part in parts}) for x in by_arm(startup.arms)]
        report.table("Startup of a new process", rows, python_seconds="Python", times_peer="over the peer")
    if memory := report.memory:
        file, cache = (show(size, "_bytes") for size in (memory.file_bytes, memory.cache_bytes))
        rows = [x.plus(over=f"{x.peak_bytes / memory.file_bytes:.2f}x the file") for x in by_arm(memory.arms)]
        title = f"Resident memory, with a file of {file} and {cache} in forerun's cache"
        report.table(title, rows, loaded_bytes="after loading", peak_bytes="running peak", over="")


def _own(model: str, options: Options) -> tuple[Callable[[], Child], dict[str, Any]]:
    keywords = {name: value for name, value in vars(options).items() if not name.startswith("_")}
    start = partial(Child, "a new forerun process", [sys.executable, "-m", "forerun.measure.launched"])
    return start, {"model": model, "options": keywords}
