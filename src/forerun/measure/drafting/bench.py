"""The benchmark of drafting: every arm answers the same prompts, and only decoding is timed.

The target is loaded once. After a warm-up on a prompt of its own, each prompt is prefilled once, and the arms
decode it in rotated order. A draft model's reading of the prompt counts as decoding time. The cost curves and
each arm's calibration carry over, as they do in a running engine. Sampling is from the whole distribution,
and each round adds one to the seed. A server's steps are taken to be its tokens less those accepted.

To compare the ways to verify, all have one drafter and a chain of 3, or the given shape. A draft model then
guesses alone, as it must under `specinfer`, and the text of `naive` must equal that of `coupled`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from forerun.errors import ForerunError
from forerun.measure.arm import Trial, TrialRequest, greedy
from forerun.measure.drafting.lineup import OFF, DraftingArm, Lineup, drafter_sets
from forerun.measure.drafting.summary import Heat, summarise
from forerun.measure.internals import prefilled
from forerun.measure.peers import Peers
from forerun.measure.prompts import Prompt, chosen_prompts, encode_prompts
from forerun.measure.report import Report
from forerun.measure.rounds import Finding, Progress, take_turns
from forerun.measure.settings import DraftingSettings
from forerun.options import MAX_GUESSES, Options

_WARM_UP = Prompt("", "Describe, step by step, how a ferry crosses a tidal river.")
_WARM_UP_TOKENS = 32
_VERIFIERS = ("coupled", "specinfer", "naive")
_VERIFY_TEMPERATURES = (0.7, 1.0)
_VERIFY_DEPTH, _VERIFY_BATCH = 3, 8
_Arms = tuple[dict[str, DraftingArm], dict[str, str]]  # with the arm whose text each must match, if any


def run(model: str, options: Options, settings: DraftingSettings, progress: Progress) -> Report:
    prompts, rounds = chosen_prompts(settings), settings.rounds or 1
    entries, references = (_verify_arms if settings.compare_verify else _drafter_arms)(options, settings)
    at_once = min(settings.concurrency or _usual_batch(entries, settings), len(prompts))
    if at_once > 1 and len({x.line for x in prompts}) < len(prompts):
        raise ForerunError("the turns of a recorded conversation run one at a time; give --concurrency 1")
    peers = Peers(settings.peer, model, options, drafting=True)
    progress("loading")
    lineup = Lineup(model, options, entries)
    engine = lineup.engine

    def requests_of(prompts: list[Prompt], most: int) -> list[TrialRequest]:
        encoded = encode_prompts(engine, prompts)
        if (longest := max(map(len, encoded))) + most > engine.context:
            raise ForerunError(
                f"a prompt of {longest} tokens and {most} more do not fit the context of {engine.context}; "
                "lower max_tokens"
            )
        return [
            TrialRequest(
                tokens=tokens,
                max_tokens=most,
                temperature=settings.temperature or 0,
                prediction=prompt.prediction,
                json_schema=None if peers.names else prompt.json_schema,  # every arm does the same work
            )
            for prompt, tokens in zip(prompts, encoded, strict=True)
        ]

    def heat(
        requests: Sequence[TrialRequest], seed: int, number: int, goes_on: bool = False
    ) -> dict[str, Trial]:
        requests = [replace(request, seed=seed) for request in requests]
        arms: dict[str, Callable[[], Trial]] = {}
        for arm, entry in entries.items():
            own = [replace(request, temperature=entry.temperature) for request in requests]
            arms[arm] = partial(lineup.answer, arm, own, goes_on)
        for arm, peer in running.items():
            arms[arm] = partial(peer.answer, requests[0], peers.lookups[arm])
        # So no arm's decoding shares a step with a prefill.
        prefill = partial(engine.generate, params=greedy(1))
        with prefilled(engine, [x.tokens for x in requests], requests[0].max_tokens, prefill):
            return take_turns(arms, number)

    requests = requests_of(prompts, settings.max_tokens)
    warm_up = requests_of([_WARM_UP], min(settings.max_tokens, _WARM_UP_TOKENS))
    with peers.started(engine, max(len(x.tokens) + x.max_tokens for x in requests + warm_up)) as running:
        progress("warming up")
        heat(warm_up * at_once, settings.seed, 0)
        heats: list[Heat] = []
        for number in range(rounds):
            for start in range(0, len(prompts), at_once):
                progress(f"round {number + 1} of {rounds}: prompt {start + 1} of {len(prompts)}")
                batch = list(range(start, min(start + at_once, len(prompts))))
                goes_on = [x.line for x in prompts[start + 1 : start + 2]] == [prompts[start].line]
                trials = heat([requests[i] for i in batch], settings.seed + number, len(heats), goes_on)
                heats.append(Heat(round=number, prompts=batch, trials=trials))
        described = [peer.describe() for peer in dict.fromkeys(running.values())]

    changed = {arm: _changed(heats, arm, reference) for arm, reference in references.items()}
    baselines = [] if settings.compare_verify else [OFF, *peers.names]
    setting = lineup.setting(model, rounds)
    report = Report(
        setting=setting.plus(arms=setting.arms | peers.names),
        peers=described,
        rounds=rounds,
        concurrency=at_once,
        max_tokens=settings.max_tokens,
        seed=settings.seed,
        changed_text=[
            f"{arm} differs from {references[arm]} on line {prompts[i].line}"
            for arm, indexes in changed.items()
            for i in sorted(indexes)
        ],
        summaries=summarise(heats, [x.task for x in prompts], [*entries, *peers.names], baselines, changed),
        prompts=[
            Finding(task=prompt.task, line=prompt.line, tokens=len(request.tokens))
            for prompt, request in zip(prompts, requests, strict=True)
        ],
        heats=heats,
    )
    report.fail_if_changed("DRAFTING CHANGED THE TEXT", report.changed_text)
    _show(report, baselines)
    return report


def _show(report: Report, baselines: list[str]) -> None:
    arms = [("arm", f"{name}: {description}") for name, description in report.setting.arms.items()]
    peers = [("peer", f"{peer['name']}; settings: {peer['settings']}") for peer in report.peers]
    work = f"{len(report.prompts)}, {report.concurrency} at once, up to {report.max_tokens} new tokens"
    figures = "value (95% confidence interval)"
    report.heading(report.setting, *arms, *peers, ("prompts", work), figures=figures)
    over = {f"times_{i}": name for i, name in enumerate(baselines)}
    rows = [
        x.plus(
            task=x.task or "overall",
            accepted_from=", ".join(f"{name} {share:.0%}" for name, share in x.accepted_from.items()),
            **{key: x.speedups.get(name) for key, name in over.items()},
        )
        for x in report.summaries
    ]
    columns = "task arm drafted accepted acceptance tokens_a_step same_text accepted_from"
    report.table("Guesses", [x for x in rows if x.drafted or x.same_text is not None], columns)
    timed = [x for x in rows if x.tokens_per_second]
    title = "Decode speed" + (", all sequences together" if report.concurrency > 1 else "")
    headings = {key: f"over {name}" for key, name in over.items()}
    report.table(title, timed, "task arm tokens tokens_per_second", **headings)
    headings = {"draft_seconds": "in draft", "target_seconds": "in target", "python_seconds": "in Python"}
    report.table("A step's time", [x for x in timed if x.target_seconds], "task arm", **headings)


def _drafter_arms(options: Options, settings: DraftingSettings) -> _Arms:
    temperature, sets = settings.temperature or 0, drafter_sets(options, settings.drafters)
    entries = {arm: DraftingArm(names, options, temperature) for arm, names in {OFF: (), **sets}.items()}
    return entries, {} if options.verify == "specinfer" and temperature else dict.fromkeys(sets, OFF)


def _verify_arms(options: Options, settings: DraftingSettings) -> _Arms:
    sets = drafter_sets(options, settings.drafters)
    if len(sets) != 1 or options.draft_rows == 0:
        raise ForerunError("--compare-verify needs one arm that drafts; give its drafter with --draft")
    [names] = sets.values()
    branches = options.draft_branches or 1
    rows = options.draft_rows or min((options.draft_depth or _VERIFY_DEPTH) * branches, MAX_GUESSES // 2)
    shaped = replace(options, draft_rows=rows, draft_branches=branches)
    entries, references = {}, {}
    for temperature in _VERIFY_TEMPERATURES if settings.temperature is None else [settings.temperature]:
        for verify in _VERIFIERS:
            entry = DraftingArm(names, replace(shaped, verify=verify), temperature, like_specinfer=True)
            entries[f"{verify} at {temperature:g}"] = entry
        references[f"naive at {temperature:g}"] = f"coupled at {temperature:g}"
    return entries, references


def _usual_batch(entries: Mapping[str, DraftingArm], settings: DraftingSettings) -> int:
    """Counts of guesses do not depend on the batch while every sequence can have its whole tree."""
    if not settings.compare_verify:
        return 1
    return min(_VERIFY_BATCH, MAX_GUESSES // max(x.options.draft_rows or 1 for x in entries.values()))


def _changed(heats: Sequence[Heat], arm: str, reference: str) -> set[int]:
    return {
        prompt
        for heat in heats
        for i, prompt in enumerate(heat.prompts)
        if heat.trials[arm].answers[i].token_ids != heat.trials[reference].answers[i].token_ids
    }
