"""The benchmark of drafting: every arm answers the same prompts, and only decoding is timed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from forerun.errors import ForerunError
from forerun.measure.drafting.lineup import OFF, Entry, Lineup, drafter_sets
from forerun.measure.drafting.report import PromptFacts, WorkloadReport
from forerun.measure.drafting.summary import summarise
from forerun.measure.drafting.trials import Heat, Request, Trial
from forerun.measure.peers import Peer, PeerSetup, find_peer, require_same_weights, split_lookup
from forerun.measure.prompts import Prompt, chosen_prompts
from forerun.measure.rounds import take_turns
from forerun.measure.settings import BenchSettings, Workload
from forerun.models import open_checkpoint
from forerun.options import MAX_GUESSES, Options

_WARM_UP = Prompt("", "Describe, step by step, how a ferry crosses a tidal river.")
_WARM_UP_TOKENS = 32
_VERIFIERS = ("coupled", "specinfer", "naive")
_VERIFY_TEMPERATURES = (0.7, 1.0)
_VERIFY_DEPTH, _VERIFY_BATCH = 3, 8


def bench_workload(
    model: str, options: Options, settings: BenchSettings, workload: Workload, progress: Callable[[str], None]
) -> WorkloadReport:
    prompts, rounds = chosen_prompts(workload), settings.rounds or 1
    entries, references = (_verify_arms if workload.compare_verify else _drafter_arms)(options, workload)
    at_once = min(workload.concurrency or _usual_batch(entries, workload), len(prompts))
    peer_arms = {f"peer {i}": split_lookup(name) for i, name in enumerate(settings.peers, 1)}
    starters = {name: find_peer(name) for name, _ in peer_arms.values()}
    if starters:
        require_same_weights(open_checkpoint(model), options)

    progress("loading")
    lineup = Lineup(model, options, entries)
    llm = lineup.llm

    def request(prompt: Prompt, most: int) -> Request:
        tokens = prompt.encode(llm)
        if len(tokens) + most > llm.context:
            raise ForerunError(
                f"a prompt of {len(tokens)} tokens and {most} more do not fit the context of {llm.context}; "
                "lower max_tokens"
            )
        return Request(
            tokens=tokens,
            max_tokens=most,
            temperature=workload.temperature or 0,
            seed=0,
            prediction=prompt.prediction,
            json_schema=None if settings.peers else prompt.json_schema,  # every arm does the same work
        )

    requests = [request(prompt, workload.max_tokens) for prompt in prompts]
    warm_up = request(_WARM_UP, min(workload.max_tokens, _WARM_UP_TOKENS))
    context = max(len(x.tokens) + x.max_tokens for x in [*requests, warm_up])
    with ExitStack() as stack:
        # A package's plain and lookup arms share one process, and so its prefill.
        setup = PeerSetup(str(llm._checkpoint.path), llm._runner.threads, context, options.kv)
        peers = {name: stack.enter_context(closing(start(setup))) for name, start in starters.items()}
        field = _Field(lineup, entries, {arm: (peers[x], lookup) for arm, (x, lookup) in peer_arms.items()})
        progress("warming up")
        field.heat([warm_up] * at_once, workload.seed, 0)
        heats: list[Heat] = []
        for number in range(rounds):
            for start in range(0, len(prompts), at_once):
                progress(f"round {number + 1} of {rounds}: prompt {start + 1} of {len(prompts)}")
                batch = list(range(start, min(start + at_once, len(prompts))))
                trials = field.heat([requests[i] for i in batch], workload.seed + number, len(heats))
                heats.append(Heat(round=number, prompts=batch, trials=trials))
        described = [peer.describe() for peer in peers.values()]

    changed = {arm: _changed(heats, arm, reference) for arm, reference in references.items()}
    baselines = [] if workload.compare_verify else [OFF, *peer_arms]
    setting = lineup.setting(model)
    return WorkloadReport(
        setting=replace(setting, arms=setting.arms | dict(zip(peer_arms, settings.peers, strict=True))),
        peers=described,
        rounds=rounds,
        concurrency=at_once,
        max_tokens=workload.max_tokens,
        seed=workload.seed,
        changed_text=[
            f"{arm} differs from {references[arm]} on line {prompts[i].line}"
            for arm, indexes in changed.items()
            for i in sorted(indexes)
        ],
        summaries=summarise(heats, [x.task for x in prompts], [*entries, *peer_arms], baselines, changed),
        prompts=[
            PromptFacts(task=prompt.task, line=prompt.line, tokens=len(request.tokens))
            for prompt, request in zip(prompts, requests, strict=True)
        ],
        heats=heats,
    )


@dataclass(frozen=True)
class _Field:
    lineup: Lineup
    entries: Mapping[str, Entry]
    peers: Mapping[str, tuple[Peer, int]]  # each with its guesses a step

    def heat(self, requests: Sequence[Request], seed: int, number: int) -> dict[str, Trial]:
        requests = [replace(request, seed=seed) for request in requests]
        arms: dict[str, Callable[[], Trial]] = {}
        for arm, entry in self.entries.items():
            own = [replace(request, temperature=entry.temperature) for request in requests]
            arms[arm] = partial(self.lineup.answer, arm, own)
        for arm, (peer, lookup) in self.peers.items():
            arms[arm] = partial(peer.answer, requests[0], lookup)
        with self.lineup.prefilled([request.tokens for request in requests], requests[0].max_tokens):
            return take_turns(arms, number)


def _drafter_arms(options: Options, workload: Workload) -> tuple[dict[str, Entry], dict[str, str]]:
    """The arms, and for each that promises the same text, the arm that it must match."""
    temperature, sets = workload.temperature or 0, drafter_sets(options, workload)
    entries = {arm: Entry(names, options, temperature) for arm, names in {OFF: (), **sets}.items()}
    return entries, {} if options.verify == "specinfer" and temperature else dict.fromkeys(sets, OFF)


def _verify_arms(options: Options, workload: Workload) -> tuple[dict[str, Entry], dict[str, str]]:
    sets = drafter_sets(options, workload)
    if len(sets) != 1 or options.draft_rows == 0:
        raise ForerunError("--compare-verify needs one arm that drafts; give its drafter with --draft")
    [names] = sets.values()
    branches = options.draft_branches or 1
    rows = options.draft_rows or min((options.draft_depth or _VERIFY_DEPTH) * branches, MAX_GUESSES // 2)
    shaped = replace(options, draft_rows=rows, draft_branches=branches)
    entries, references = {}, {}
    for temperature in _VERIFY_TEMPERATURES if workload.temperature is None else [workload.temperature]:
        for verify in _VERIFIERS:
            entry = Entry(names, replace(shaped, verify=verify), temperature, like_specinfer=True)
            entries[f"{verify} at {temperature:g}"] = entry
        references[f"naive at {temperature:g}"] = f"coupled at {temperature:g}"
    return entries, references


def _usual_batch(entries: Mapping[str, Entry], workload: Workload) -> int:
    """Counts of guesses do not depend on the batch while every sequence can have its whole tree."""
    if not workload.compare_verify:
        return 1
    return min(_VERIFY_BATCH, MAX_GUESSES // max(x.options.draft_rows or 1 for x in entries.values()))


def _changed(heats: Sequence[Heat], arm: str, reference: str) -> set[int]:
    return {
        prompt
        for heat in heats
        for i, prompt in enumerate(heat.prompts)
        if heat.trials[arm].answers[i].token_ids != heat.trials[reference].answers[i].token_ids
    }
