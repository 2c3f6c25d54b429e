"""What a new process takes: the time to its first token, and memory. Only one holds the model at a time."""

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from forerun.measure.child import Child
from forerun.measure.peers import PeerSetup
from forerun.measure.peers.package import start_worker, worker_setup
from forerun.measure.report import Held, Launch, Memory, Startup
from forerun.measure.rounds import Figure, Rounds
from forerun.options import Options

_ASKED, _PLAIN = "forerun", "forerun, draft=off"
_PEERS = {"peer, file mapped": True, "peer, file read": False}


class _Process(NamedTuple):
    start: Callable[[], Child]
    setup: dict[str, Any]


class Launches:
    """The arms: forerun as asked and with no draft, and any peer with each of its ways to load a file."""

    def __init__(self, model: str, options: Options, prompt: list[int], rounds: Rounds) -> None:
        self._prompt, self._rounds = prompt, rounds
        self.peer: dict[str, str] | None = None  # its name and settings, once it has run
        self._arms = {_ASKED: _own(model, options)}
        if options.draft not in ("off", ["off"], ("off",)):
            self._arms[_PLAIN] = _own(model, replace(options, draft="off"))

    def add_peer(self, python: str, setup: PeerSetup) -> None:
        for name, mapped in _PEERS.items():
            self._arms[name] = _Process(
                partial(start_worker, python), worker_setup(setup) | {"mapped": mapped}
            )

    def startup(self) -> Startup:
        found = self._rounds.run("startup", {name: partial(self._launch, name) for name in self._arms})
        arms = {name: _summed_up(answers) for name, answers in found.items()}
        if peers := [arms[name].first_token_seconds for name in arms if name in _PEERS]:
            best = min(peers, key=lambda figure: figure.median)
            for name in arms.keys() - _PEERS:
                arms[name] = replace(arms[name], times_peer=arms[name].first_token_seconds.over(best))
        own = arms[_ASKED]
        return Startup(load_seconds=own.load_seconds, first_token_seconds=own.first_token_seconds, arms=arms)

    def memory(self, file_bytes: int, prefill: list[int], steps: int) -> Memory:
        found = {}
        for name in self._arms:
            self._rounds.progress(f"memory: {name}")
            found[name] = self._launch(name, {"prefill": prefill, "steps": steps})
        arms = {name: _held(answer) for name, answer in found.items()}
        plain = _PLAIN if _PLAIN in arms else _ASKED
        return Memory(
            file_bytes=file_bytes,
            loaded_bytes=arms[plain].loaded_bytes,
            loading_peak_bytes=arms[plain].loading_peak_bytes,
            peak_bytes=arms[plain].peak_bytes,
            cache_bytes=found[plain]["cache_bytes"],
            arms=arms,
        )

    def _launch(self, name: str, work: dict[str, Any] | None = None) -> dict[str, Any]:
        start, setup = self._arms[name]
        started = perf_counter()
        with closing(start()) as child:
            answer = child.ask(**setup, prompt=self._prompt)
            answer["seconds"] = perf_counter() - started
            if name in _PEERS:
                self.peer = {"name": answer["name"], "settings": "flash attention on"}
            return answer | child.ask(**work) if work else answer


def _own(model: str, options: Options) -> _Process:
    keywords = {name: value for name, value in vars(options).items() if not name.startswith("_")}
    start = partial(Child, "a new forerun process", [sys.executable, "-m", "forerun.measure.launched"])
    return _Process(start, {"model": model, "options": keywords})


def _summed_up(answers: list[dict[str, Any]]) -> Launch:
    return Launch(
        python_seconds=Figure.of(x["seconds"] - x["load_seconds"] - x["prompt_seconds"] for x in answers),
        load_seconds=Figure.of(x["load_seconds"] for x in answers),
        prompt_seconds=Figure.of(x["prompt_seconds"] for x in answers),
        first_token_seconds=Figure.of(x["seconds"] for x in answers),
        resident_bytes=Figure.of(x["held"]["resident"] for x in answers),
    )


def _held(answer: dict[str, Any]) -> Held:
    return Held(
        loaded_bytes=answer["loaded"]["resident"],
        loading_peak_bytes=answer["loaded"]["peak"],
        peak_bytes=answer["held"]["peak"],
        file_backed_bytes=answer["held"]["file_backed"],
    )
