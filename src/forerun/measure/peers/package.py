"""llama.cpp through the llama_cpp package, in a process of its own."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from forerun.measure.arm import ROW_TRIES
from forerun.measure.child import Child
from forerun.measure.peers.peer import PeerSetup

_WORKER = Path(__file__).with_name("llama_worker.py")
_CLEAR_LEAD = 1.15  # a smaller one may be noise, and earns both settings another try


class PackagePeer:
    def __init__(self, python: str, setup: PeerSetup) -> None:
        self._child = Child(f"the peer {python}", [python, str(_WORKER)])
        self._flash: dict[str, bool] = {}  # by measure
        try:
            self._name: str = self._child.ask(**asdict(setup))["name"]
        except BaseException:
            self.close()
            raise

    def decode(self, prompt: list[int], steps: int) -> float:
        return self._at_best("decode", prompt=prompt, steps=steps)[0]

    def prefill(self, prompt: list[int]) -> float:
        return self._at_best("prefill", prompt=prompt)[0]

    def rows(self, tokens: list[int], depth: int, counts: Sequence[int]) -> list[float]:
        return self._at_best("rows", tokens=tokens, depth=depth, counts=counts, tries=ROW_TRIES)

    def describe(self) -> dict[str, str]:
        choices = (f"{'on' if flash else 'off'} for {measure}" for measure, flash in self._flash.items())
        return {"name": self._name, "settings": f"flash attention {', '.join(choices)}"}

    def close(self) -> None:
        self._child.close()

    def _at_best(self, measure: str, **arguments: Any) -> list[float]:
        """A measure's first call, which is the warm-up, settles whether flash attention is faster for it."""

        def seconds(flash: bool) -> list[float]:
            return list(self._child.ask(measure=measure, flash=flash, **arguments)["seconds"])

        if measure in self._flash:
            return seconds(self._flash[measure])
        on, off = seconds(True), seconds(False)
        if 1 / _CLEAR_LEAD < sum(on) / sum(off) < _CLEAR_LEAD:
            off, on = min(off, seconds(False), key=sum), min(on, seconds(True), key=sum)
        self._flash[measure] = sum(on) < sum(off)
        return min(on, off, key=sum)
