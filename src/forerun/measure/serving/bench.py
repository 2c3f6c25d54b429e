"""The benchmark of servers: one client, many at once, a second turn, and a long prompt's arrival."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from forerun.llm import LLM
from forerun.measure.peers.server import loopback_address
from forerun.measure.rounds import Figure, Rounds
from forerun.measure.serving import trials
from forerun.measure.serving.clients import Client, Exchange, HttpClient, LibraryClient, ask
from forerun.measure.serving.prompts import FreshPrompts
from forerun.measure.serving.report import Interruption, SecondTurn, ServingReport, Throughput
from forerun.measure.serving.settings import LIBRARY, Serving, Target
from forerun.measure.settings import ROUNDS, BenchSettings
from forerun.models import open_checkpoint
from forerun.options import Options

T = TypeVar("T")

_FIRST_TURN = 96  # tokens: more than a page of the cache


def bench_serving(
    model: str, options: Options, settings: BenchSettings, serving: Serving, progress: Callable[[str], None]
) -> ServingReport:
    rounds, tokens = Rounds(settings.rounds or ROUNDS, progress), settings.decode_tokens + 1
    lineup = _Lineup(model, options, serving.targets, rounds)
    return ServingReport(
        model=model,
        rounds=rounds.count,
        max_tokens=tokens,
        long_prompt=serving.long_prompt,
        one=lineup.throughput(1, tokens) if serving.wants("one") else None,
        many=lineup.throughput(serving.clients, tokens) if serving.wants("many") else None,
        turn=lineup.second_turns() if serving.wants("turn") else None,
        pause=lineup.interruptions(serving.long_prompt) if serving.wants("pause") else None,
    )


class _Lineup:
    def __init__(self, model: str, options: Options, targets: list[Target], rounds: Rounds) -> None:
        self._model, self._targets, self._rounds = model, targets, rounds
        self._addresses = {x.place: loopback_address(x.place) for x in targets if x.place != LIBRARY}
        self._prompts = FreshPrompts(open_checkpoint(model).tokenizer, secrets.randbits(64))
        self._llm = None
        for target in targets:  # a server that is not there is found before anything is loaded
            if target.place != LIBRARY:
                ask(self._client(target), Exchange.of("Hello.", 1))
        if any(target.place == LIBRARY for target in targets):
            self._llm = LLM(model, **vars(options))

    def throughput(self, clients: int, tokens: int) -> list[Throughput]:
        counts = dict.fromkeys(self._targets, clients)
        if clients > 1:  # what batching is measured against, in the same rounds
            place = self._targets[0].place
            counts[Target(f"{place}+off, one client", place, drafts=False)] = 1

        def trial(target: Target) -> trials.Load:
            prompts = [self._prompt(target, f"load {counts[target]}") for _ in range(counts[target])]
            return trials.load(self._client(target), prompts, tokens)

        rows = {
            target: Throughput(
                target.name,
                counts[target],
                Figure.of(x.total for x in loads),
                _figure(x.decode for x in loads),
                Figure.of(x.first_token for x in loads),
            )
            for target, loads in self._run(f"clients: {clients}", trial, counts).items()
        }
        alone = [target for target in counts if target not in self._targets]
        for i, target in enumerate(self._targets):
            references = [*reference(target, self._targets[:i]), *alone]
            rows[target] = replace(rows[target], ratios=tuple(rows[target].over(rows[x]) for x in references))
        return list(rows.values())

    def second_turns(self) -> list[SecondTurn]:
        def trial(target: Target) -> trials.Turn:
            return trials.second_turn(self._client(target), self._prompt(target, "turn", _FIRST_TURN))

        return [
            SecondTurn(
                target.name,
                Figure.of(x.prompt_tokens for x in turns),
                Figure.of(x.new_tokens for x in turns),
                _figure(x.prefilled_tokens for x in turns),
                Figure.of(x.first_token for x in turns),
            )
            for target, turns in self._run("second turn", trial, self._targets).items()
        ]

    def interruptions(self, length: int) -> list[Interruption]:
        def trial(target: Target) -> trials.Pause:
            prompts = self._prompt(target, "stream"), self._prompt(target, "long", length)
            # Prefill outruns decode, so a stream of as many tokens outlasts the long prompt.
            return trials.pause(self._client(target), *prompts, max_tokens=length)

        return [
            Interruption(
                target.name, _figure(x.longest for x in each), Figure.of(x.first_token for x in each)
            )
            for target, each in self._run("long prompt", trial, self._targets).items()
        ]

    def _run(
        self, title: str, trial: Callable[[Target], T], targets: Iterable[Target]
    ) -> dict[Target, list[T]]:
        results = self._rounds.run(title, {target.name: partial(trial, target) for target in targets})
        return {target: results[target.name] for target in targets}

    def _prompt(self, target: Target, purpose: str, length: int | None = None) -> str:
        address = self._addresses.get(target.place)  # one server may go by two spellings
        place = f"{address.host}:{address.port}" if address else LIBRARY
        return self._prompts.take(place, (purpose, target.drafts), length)

    def _client(self, target: Target) -> Client:
        if target.place != LIBRARY:
            return HttpClient(self._addresses[target.place], target, self._model)
        assert self._llm is not None
        return LibraryClient(self._llm, target)


def reference(target: Target, earlier: list[Target]) -> list[Target]:
    """Of the plain arms that draft as it does, the first; or the nearest, to price log-probabilities."""
    plain = [x for x in earlier if x.drafts == target.drafts and not x.logprobs]
    return plain[-1:] if target.logprobs else plain[:1]


def _figure(values: Iterable[float | None]) -> Figure | None:
    """None unless every round gave a value."""
    samples = list(values)
    return None if None in samples else Figure.of(x for x in samples if x is not None)
