"""What an engine must do to be compared, and how forerun does it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from time import perf_counter
from typing import Any, Protocol

from forerun.engine import Engine
from forerun.engine.results import Output
from forerun.errors import ForerunError
from forerun.measure.internals import keep_only, step_seconds, watching
from forerun.options import Options
from forerun.sampling.params import SamplingParams

ROW_TRIES = 2  # the first step of a new size may allocate, so the better one counts


@dataclass(frozen=True, kw_only=True)
class TrialRequest:
    """A prompt to answer. Sampling is from the whole distribution, so every engine does the same work."""

    tokens: list[int]
    max_tokens: int
    temperature: float
    seed: int = 0
    prediction: str | None = None
    json_schema: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class TrialAnswer:
    tokens: int  # with the first
    steps: int  # after the first token
    drafted: int
    accepted: int
    accepted_from: dict[str, int] = field(default_factory=dict)
    token_ids: list[int] | None = None  # a server gives only text,
    text: str | None = None  # and the llama_cpp package only ids


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One arm's answers to the prompts that ran at once. Times and passes count from the first token."""

    answers: list[TrialAnswer]
    decode_seconds: float
    passes: int  # of the target
    draft_seconds: float | None = None  # a peer does not give these three
    target_seconds: float | None = None
    python_seconds: float | None = None  # outside every model's backend


class Arm(Protocol):
    """Each method returns seconds. The cache starts empty, but for `kept` tokens of the last prompt."""

    def decode(self, prompt: list[int], steps: int, kept: int = 0) -> float:
        """From the first greedy token until `steps` more have become text, end tokens or not."""

    def prefill(self, prompt: list[int], kept: int = 0) -> float:
        """From the request to its first token."""

    def rows(self, tokens: list[int], depth: int, counts: Sequence[int]) -> list[float] | None:
        """One step of each count of rows, all with logits, after `tokens[:depth]`. None if it cannot."""


def greedy(tokens: int, *, ignore_eos: bool = True) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, repeat_penalty=1, ignore_eos=ignore_eos)


def undrafted(model: str, options: Options) -> Engine:
    return Engine(model, replace(options, draft="off"))


def require_context(needed: int, context: int, remedy: str) -> None:
    if needed > context:
        raise ForerunError(f"the benchmark needs {needed} tokens, and the context holds {context}; {remedy}")


class OwnArm:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.hit_rates: list[float] = []  # of attention's guesses in the last decode

    def decode(self, prompt: list[int], steps: int, kept: int = 0) -> float:
        arrivals, output = self.stream(prompt, greedy(steps + 1), kept)
        self.hit_rates = output.stats.attention_hit_rates
        return arrivals[-1] - arrivals[0]

    def prefill(self, prompt: list[int], kept: int = 0) -> float:
        return self.stream(prompt, greedy(1), kept)[0][0]

    def rows(self, tokens: list[int], depth: int, counts: Sequence[int]) -> list[float]:
        tries = step_seconds(self._engine, tokens, depth, [x for x in counts for _ in range(ROW_TRIES)])
        return [min(tries[i : i + ROW_TRIES]) for i in range(0, len(tries), ROW_TRIES)]

    def python(self, prompt: list[int], params: SamplingParams) -> float:
        """The mean time of a decoding step that is spent outside the backend."""
        passes: list[tuple[float, float]] = []
        with watching(self._engine, lambda batch, started, ended: passes.append((started, ended))):
            steps = len(self.stream(prompt, params)[0]) - 1
        return sum(started - ended for (_, ended), (started, _) in pairwise(passes[-steps - 1 :])) / steps

    def stream(self, prompt: list[int], params: SamplingParams, kept: int = 0) -> tuple[list[float], Output]:
        """When each token reached the caller, from the request; and the whole answer."""
        keep_only(self._engine, prompt, kept)
        started = perf_counter()
        pieces = [(perf_counter() - started, piece.output) for piece in self._engine.stream(prompt, params)]
        output = pieces[-1][1]
        assert output is not None
        if output.stats.cached_tokens != kept:
            raise ForerunError(f"the cache could not keep {kept} tokens between rounds; raise memory")
        return [arrival for arrival, _ in pieces], output
