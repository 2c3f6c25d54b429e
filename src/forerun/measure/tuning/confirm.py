"""The finalists end to end: real requests to the real model, over a cache that is made deep cheaply."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple

from forerun.engine import Engine
from forerun.measure.arm import greedy, undrafted
from forerun.measure.internals import forget, planted, too_small
from forerun.measure.passage import passage_tokens
from forerun.measure.rounds import Figure, Finding, take_turns
from forerun.measure.tuning.sweep import PROMPT_SHARE, CountedProgress
from forerun.options import Options
from forerun.plan.layout import Layouts

BATCH = 4  # sequences, each half as deep as the single one
NEW_TOKENS = 24  # in an answer
_FRESH = 32  # prompt tokens that a step computes, for all its sequences together
_LEAST_GAIN = 1.02  # a smaller one may come from where a load's memory happens to lie


class LayoutTurn(NamedTuple):
    single_seconds: float
    batch_seconds: float
    answers: object


def confirm(
    model: str,
    options: Options,
    candidates: Sequence[Layouts],
    depth: int,
    rounds: int,
    progress: CountedProgress,
) -> list[Finding]:
    """The first candidate is the default. Each turn loads the model anew, so it is never in memory twice."""
    done = 0

    def turn(layouts: Layouts) -> LayoutTurn:
        nonlocal done
        progress(f"end to end: {label(layouts)}", done, rounds * len(candidates))
        done += 1
        with load_with(model, options, layouts) as engine:
            single, batch = serve(engine, 1, depth), serve(engine, BATCH, depth // 2)
        return LayoutTurn(single[0], batch[0], (single[1], batch[1]))

    arms = {label(layouts): partial(turn, layouts) for layouts in candidates}
    heats = [take_turns(arms, number) for number in range(rounds)]
    return rank({layouts: [heat[label(layouts)] for heat in heats] for layouts in candidates})


def label(layouts: Layouts) -> str:
    return f"{layouts.compute} {layouts.prompt}-{layouts.decode}"


def load_with(model: str, options: Options, layouts: Layouts) -> Engine:
    """Undrafted, and whatever a saved profile says."""
    pages = f"{layouts.prompt}-{layouts.decode}"
    return undrafted(model, replace(options, compute_layout=layouts.compute, kv_layout=pages))


def rank(turns: dict[Layouts, list[LayoutTurn]]) -> list[Finding]:
    both = {x: Figure.of(turn.single_seconds + turn.batch_seconds for turn in turns[x]) for x in turns}
    found = [
        Finding(
            layouts=layouts,
            single_seconds=Figure.of(turn.single_seconds for turn in own),
            batch_seconds=Figure.of(turn.batch_seconds for turn in own),
            speedup=both[Layouts()].over(both[layouts]),
            same_text=all(turn.answers == turns[Layouts()][0].answers for turn in own),
        )
        for layouts, own in turns.items()
    ]
    return sorted(found, key=lambda row: -row.speedup.median)


def winner(ranked: Sequence[Finding]) -> Layouts:
    """To displace the default, a layout must beat it in every round."""
    clear = (row.layouts for row in ranked if row.speedup.low > 1 and row.speedup.median >= _LEAST_GAIN)
    return next(clear, Layouts())


def serve(engine: Engine, sequences: int, depth: int) -> tuple[float, object]:
    """Seconds for prompts of `depth` tokens, nearly all cached, and their answers; and those answers."""
    passage = passage_tokens(engine.tokenizer, depth)
    prompts = [[i, *passage[1:]] for i in range(sequences)]  # so that they share no page
    kept, params = depth - _FRESH // sequences, replace(greedy(NEW_TOKENS), logprobs=1)
    forget(engine)
    with planted(engine, [prompt[:kept] for prompt in prompts], int(PROMPT_SHARE * depth)):
        started = perf_counter()
        outputs = engine.generate_many(prompts, [params] * sequences)
        seconds = perf_counter() - started
    if any(output.stats.cached_tokens != kept or output.stats.preemptions for output in outputs):
        raise too_small(sequences, depth)
    return seconds, [(output.token_ids, output.logprobs) for output in outputs]
