"""The benchmark of servers: one client, many at once, a second turn, and a long prompt's arrival."""

import secrets
from collections.abc import Callable, Iterable
from functools import partial

from forerun.chat import Chat
from forerun.engine import Engine
from forerun.measure.peers.server import loopback_address
from forerun.measure.report import SPREAD, Report, by_arm, show
from forerun.measure.rounds import Finding, Progress, Rounds, ratio
from forerun.measure.serving import trials
from forerun.measure.serving.clients import Client, HttpClient, LibraryClient, Target, TimedChat, ask
from forerun.measure.serving.prompts import FreshPrompts
from forerun.measure.settings import LIBRARY, ServingSettings
from forerun.models import open_checkpoint
from forerun.options import Options

_FIRST_TURN = 96  # tokens: more than a page of the cache


def run(model: str, options: Options, settings: ServingSettings, progress: Progress) -> Report:
    rounds = Rounds(settings.rounds, progress)
    tokens, length = settings.decode_tokens + 1, settings.long_prompt
    arms = _ServingArms(model, options, [Target.parse(x) for x in dict.fromkeys(settings.url or ())], rounds)
    report = Report(model=model, rounds=rounds.count, max_tokens=tokens, long_prompt=length)
    report.one = arms.throughput(1, tokens) if settings.wants("one") else None
    report.many = arms.throughput(settings.clients, tokens) if settings.wants("many") else None
    report.turn = arms.second_turns() if settings.wants("turn") else None
    report.pause = arms.interruptions(length) if settings.wants("pause") else None

    report.shown.append([("model", model), ("figures", f"{SPREAD}, rounds: {rounds.count}")])
    for who, rows in (("One client", report.one), (f"{settings.clients} clients at once", report.many)):
        columns = "arm total_tokens_per_second decode_tokens_per_second first_token_seconds"
        report.table(f"{who}, answers of up to {tokens} tokens", rows or (), columns)
        ratios = [
            Finding(arm=row.arm, to=x.to, total=show(x.total, "speedup"), decode=show(x.decode, "speedup"))
            for row in rows or ()
            for x in row.ratios
        ]
        report.table(f"{who}, ratios within each round", ratios)
    report.table("A chat's second turn", report.turn or ())
    title = f"A prompt of about {length} tokens arrives during a stream"
    report.table(title, report.pause or (), first_token_seconds="the prompt's first token")
    return report


class _ServingArms:
    def __init__(self, model: str, options: Options, targets: list[Target], rounds: Rounds) -> None:
        self._model, self._targets, self._rounds = model, targets, rounds
        self._addresses = {x.place: loopback_address(x.place) for x in targets if x.place != LIBRARY}
        self._prompts = FreshPrompts(open_checkpoint(model).tokenizer, secrets.randbits(64))
        for target in targets:  # a server that is not there is found before anything is loaded
            if target.place != LIBRARY:
                ask(self._client(target), TimedChat.of("Hello.", 1))
        if any(target.place == LIBRARY for target in targets):
            self._engine = Engine(model, options)
            self._engine.wait_for_draft()
            self._chat = Chat(self._engine)

    def throughput(self, clients: int, tokens: int) -> list[Finding]:
        counts = dict.fromkeys(self._targets, clients)
        if clients > 1:  # what batching is measured against, in the same rounds
            place = self._targets[0].place
            counts[Target(f"{place}+off, one client", place, drafts=False)] = 1

        def trial(target: Target) -> Finding:
            prompts = [self._prompt(target, f"load {counts[target]}") for _ in range(counts[target])]
            return trials.load(self._client(target), prompts, tokens)

        found = zip(counts, self._run(f"clients: {clients}", trial, counts), strict=True)
        rows = {target: row.plus(clients=counts[target], ratios=[]) for target, row in found}
        alone = [target for target in counts if target not in self._targets]
        for i, target in enumerate(self._targets):
            references = [*reference(target, self._targets[:i]), *alone]
            rows[target].ratios = [_over(rows[target], rows[x]) for x in references]
        return list(rows.values())

    def second_turns(self) -> list[Finding]:
        def trial(target: Target) -> Finding:
            return trials.second_turn(self._client(target), self._prompt(target, "turn", _FIRST_TURN))

        return self._run("second turn", trial, self._targets)

    def interruptions(self, length: int) -> list[Finding]:
        def trial(target: Target) -> Finding:
            prompts = self._prompt(target, "stream"), self._prompt(target, "long", length)
            # Prefill outruns decode, so a stream of as many tokens outlasts the long prompt.
            return trials.pause(self._client(target), *prompts, max_tokens=length)

        return self._run("long prompt", trial, self._targets)

    def _run(
        self, title: str, trial: Callable[[Target], Finding], targets: Iterable[Target]
    ) -> list[Finding]:
        return by_arm(self._rounds.findings(title, {x.name: partial(trial, x) for x in targets}))

    def _prompt(self, target: Target, purpose: str, length: int | None = None) -> str:
        address = self._addresses.get(target.place)  # one server may go by two spellings
        place = f"{address.host}:{address.port}" if address else LIBRARY
        return self._prompts.take(place, (purpose, target.drafts), length)

    def _client(self, target: Target) -> Client:
        if target.place == LIBRARY:
            return LibraryClient(self._engine, self._chat, target)
        return HttpClient(self._addresses[target.place], target, self._model)


def reference(target: Target, earlier: list[Target]) -> list[Target]:
    """Of the plain arms that draft as it does, the first; or the nearest, to price log-probabilities."""
    plain = [x for x in earlier if x.drafts == target.drafts and not x.logprobs]
    return plain[-1:] if target.logprobs else plain[:1]


def _over(own: Finding, other: Finding) -> Finding:
    total = own.total_tokens_per_second.over(other.total_tokens_per_second)
    decode = ratio(own.decode_tokens_per_second, other.decode_tokens_per_second)
    return Finding(to=other.arm, total=total, decode=decode)
