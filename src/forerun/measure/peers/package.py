"""llama.cpp through the llama_cpp package, in a process of its own."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from forerun.measure.arm import ROW_TRIES, Trial, TrialAnswer, TrialRequest
from forerun.measure.child import Child
from forerun.options import pair

_WORKER = Path(__file__).with_name("llama_worker.py")
_TRIAL_TOKENS = 128
_CLEAR_LEAD = 1.15  # a smaller one may be noise, and earns both settings another try


def start_worker(python: str) -> Child:
    return Child(f"the peer {python}", [python, str(_WORKER)])


@dataclass(frozen=True)
class PeerSetup:
    """What forerun and a peer share."""

    file: str
    threads: int
    context: int
    kv: str = "f16"
    deep: bool = False  # whether calls will keep tokens

    def for_worker(self) -> dict[str, Any]:
        return asdict(self) | {"kv": pair(self.kv)}


class PackagePeer:
    def __init__(self, python: str, setup: PeerSetup) -> None:
        self._child = start_worker(python)
        self._kv = setup.kv
        self._flash: dict[str, bool] = {}  # by kind of work
        try:
            self._name: str = self._child.ask(**setup.for_worker())["name"]
        except BaseException:
            self.close()
            raise

    def decode(self, prompt: list[int], steps: int, kept: int = 0) -> float:
        return self._seconds("decode", prompt=prompt, steps=steps, kept=kept)[0]

    def prefill(self, prompt: list[int], kept: int = 0) -> float:
        return self._seconds("prefill", prompt=prompt, kept=kept)[0]

    def settle(self, prompt: list[int]) -> None:
        """The worker makes up the tokens that it is told to keep, so both trials run at the full depth."""
        self.prefill(prompt, max(len(prompt) - _TRIAL_TOKENS, 0))

    def rows(self, tokens: list[int], depth: int, counts: Sequence[int]) -> list[float]:
        return self._seconds("rows", tokens=tokens, depth=depth, counts=counts, tries=ROW_TRIES)

    def answer(self, request: TrialRequest, lookup: int) -> Trial:
        found = self._at_best(
            f"lookup of {lookup}" if lookup else "plain answers",
            lambda x: x["seconds"] / max(x["steps"], 1),
            measure="answer",
            prompt=request.tokens,
            most=request.max_tokens,
            temperature=request.temperature,
            seed=request.seed,
            lookup=lookup,
        )
        seconds, steps = found.pop("seconds"), found["steps"]
        answer = TrialAnswer(tokens=len(found["token_ids"]), **found)
        return Trial(answers=[answer], decode_seconds=seconds, passes=steps)

    def describe(self) -> dict[str, str]:
        choices = (f"{'on' if flash else 'off'} for {measure}" for measure, flash in self._flash.items())
        cache = "" if self._kv == "f16" else f"{self._kv} cache, "
        return {"name": self._name, "settings": f"{cache}flash attention {', '.join(choices)}"}

    def close(self) -> None:
        self._child.close()

    def _seconds(self, measure: str, **arguments: Any) -> list[float]:
        found = self._at_best(measure, lambda x: sum(x["seconds"]), measure=measure, **arguments)
        return list(found["seconds"])

    def _at_best(self, work: str, cost: Callable[[dict[str, Any]], float], **question: Any) -> dict[str, Any]:
        """The first call for a kind of work, which is the warm-up, settles whether flash attention helps."""

        def ask(flash: bool) -> dict[str, Any]:
            return self._child.ask(flash=flash, **question)

        if pair(self._kv)[1] != "f16":  # llama.cpp reads quantized values with flash attention only
            self._flash[work] = True
        if work in self._flash:
            return ask(self._flash[work])
        on, off = ask(True), ask(False)
        if cost(off) / _CLEAR_LEAD < cost(on) < cost(off) * _CLEAR_LEAD:
            off, on = min(off, ask(False), key=cost), min(on, ask(True), key=cost)
        self._flash[work] = cost(on) < cost(off)
        return min(on, off, key=cost)
