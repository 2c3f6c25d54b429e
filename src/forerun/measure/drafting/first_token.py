"""Whether drafting delays the first token."""

from functools import partial

from forerun.errors import ForerunError
from forerun.measure.drafting.lineup import OFF, DraftingArm, Lineup, drafter_sets
from forerun.measure.passage import passage_tokens
from forerun.measure.prompts import chosen_prompts, encode_prompts
from forerun.measure.report import Report, show
from forerun.measure.rounds import Figure, Progress, take_turns
from forerun.measure.settings import ROUNDS, FirstTokenSettings
from forerun.options import Options

_WARM_UP_TOKENS = 128


def run(model: str, options: Options, settings: FirstTokenSettings, progress: Progress) -> Report:
    chosen = [] if settings.prompts is None else chosen_prompts(settings)
    sets = {OFF: (), **drafter_sets(options, settings.drafters)}
    rounds = settings.rounds or (1 if chosen else ROUNDS)
    progress("loading")
    lineup = Lineup(model, options, {arm: DraftingArm(names, options) for arm, names in sets.items()})
    engine = lineup.engine
    passage = partial(passage_tokens, engine.tokenizer)
    if not chosen and settings.prefill_tokens >= engine.context:
        raise ForerunError(f"the context holds {engine.context} tokens; lower prefill_tokens")
    prompts = rounds * (encode_prompts(engine, chosen) or [passage(settings.prefill_tokens)])

    turns = []
    for number, prompt in enumerate([passage(min(len(prompts[0]), _WARM_UP_TOKENS)), *prompts]):
        progress(f"first token: {number} of {len(prompts)}" if number else "first token: warming up")
        turns.append(take_turns({arm: partial(lineup.first_token, arm, prompt) for arm in sets}, number))
    seconds = {arm: Figure.of(turn[arm] for turn in turns[1:]) for arm in sets}
    times_off = {arm: figure.over(seconds[OFF]) for arm, figure in seconds.items()}
    report = Report(setting=lineup.setting(model, rounds), seconds=seconds, times_off=times_off)
    report.heading(report.setting, *(("arm", f"{x}: {y}") for x, y in report.setting.arms.items()))
    rows = [(arm, show(seconds[arm], "seconds"), show(times_off[arm], "speedup")) for arm in sets]
    report.section("First token, from empty caches", [("arm", "time", "to off"), *rows])
    return report
