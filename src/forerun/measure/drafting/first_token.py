"""Whether drafting delays the first token."""

from collections.abc import Callable
from functools import partial

from forerun.errors import ForerunError
from forerun.measure.drafting.lineup import OFF, Entry, Lineup, drafter_sets
from forerun.measure.drafting.report import FirstTokenReport
from forerun.measure.passage import passage_tokens
from forerun.measure.prompts import chosen_prompts
from forerun.measure.rounds import Figure, take_turns
from forerun.measure.settings import ROUNDS, BenchSettings, Workload
from forerun.options import Options

_WARM_UP_TOKENS = 128


def bench_first_token(
    model: str, options: Options, settings: BenchSettings, workload: Workload, progress: Callable[[str], None]
) -> FirstTokenReport:
    chosen = [] if workload.prompts is None else chosen_prompts(workload)
    sets = {OFF: (), **drafter_sets(options, workload)}
    progress("loading")
    lineup = Lineup(model, options, {arm: Entry(names, options) for arm, names in sets.items()})
    llm = lineup.llm
    passage = partial(passage_tokens, llm._checkpoint.tokenizer)
    if not chosen and settings.prefill_tokens >= llm.context:
        raise ForerunError(f"the context holds {llm.context} tokens; lower prefill_tokens")
    prompts = [prompt.encode(llm) for prompt in chosen] or [passage(settings.prefill_tokens)]
    prompts *= settings.rounds or (1 if chosen else ROUNDS)

    turns = []
    for number, prompt in enumerate([passage(min(len(prompts[0]), _WARM_UP_TOKENS)), *prompts]):
        progress(f"first token: {number} of {len(prompts)}" if number else "first token: warming up")
        turns.append(take_turns({arm: partial(lineup.first_token, arm, prompt) for arm in sets}, number))
    seconds = {arm: Figure.of(turn[arm] for turn in turns[1:]) for arm in sets}
    return FirstTokenReport(
        setting=lineup.setting(model),
        seconds=seconds,
        times_off={arm: figure.over(seconds[OFF]) for arm, figure in seconds.items()},
    )
