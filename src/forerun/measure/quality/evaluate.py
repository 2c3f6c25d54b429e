"""Runs the measures that were asked for. Every input is checked before the first of them starts."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.measure.internals import Row, logit_rows
from forerun.measure.passage import PASSAGE
from forerun.measure.prompts import read_plain
from forerun.measure.quality.diary import diary
from forerun.measure.quality.likelihood import likelihood
from forerun.measure.quality.retrieval import ANSWER_TOKENS, plant, retrieve
from forerun.measure.quality.rouge import Scorer, measure_rouge, read_examples
from forerun.measure.quality.scoring import Window, cut_windows, opening, plain_tokens
from forerun.measure.quality.sides import BASELINE, CANDIDATE, configuration, load_sides
from forerun.measure.quality.tables import show_evaluation
from forerun.measure.report import Report
from forerun.measure.rounds import Finding, Progress
from forerun.measure.settings import BUILTIN, EvalSettings
from forerun.options import Options

_PROSE = Path(__file__).with_name("prose.txt")
_REPORT_EVERY = 256  # tokens


def read_prose(name: str) -> str:
    if name == BUILTIN:
        return PASSAGE + read_plain(_PROSE)
    text = read_plain(name)
    if not text.strip():
        raise ForerunError(f"{name} holds no text; give a file of prose, or {BUILTIN}")
    return text


def evaluate(
    model: str, options: Options, settings: EvalSettings, progress: Progress = lambda text: None
) -> Report:
    name = settings.scored_text
    prose = "" if name is None else read_prose(name)
    examples = [] if settings.references is None else read_examples(settings.references)
    scorer = Scorer() if examples else None
    sides = load_sides(model, options, settings)

    tokenizer, context = sides[CANDIDATE].tokenizer, min(engine.context for engine in sides.values())
    tokens, windows = plain_tokens(tokenizer, prose), []
    if name is not None:
        taken = tokens[: settings.tokens]
        for engine in sides.values():  # a tokenizer may know more tokens than its model
            engine.encode([max(taken, default=0)])
        windows = cut_windows(taken, opening(tokenizer), context, settings.depth)
    needles = []
    for length in settings.retrieval or ():
        if length + ANSWER_TOKENS > context:
            raise ForerunError(
                f"--retrieval is {length}, and the context holds {context} tokens with the answer; "
                f"ask for {context - ANSWER_TOKENS} or fewer"
            )
        filler = diary(tokenizer, length) if name in (None, BUILTIN) else tokens
        needles += plant(tokenizer, filler, length, settings.places)

    rouge = measure_rouge(sides, examples, scorer, settings.max_tokens, progress) if scorer else None
    report = Report(
        candidate=configuration(sides[CANDIDATE]),
        baseline=configuration(sides[BASELINE]) if BASELINE in sides else None,
        text=None if name is None else _score(name, sides, windows, settings.stepwise, progress),
        rouge=rouge,
        retrieval=retrieve(sides, needles, progress) if needles else None,
    )
    show_evaluation(report, list(sides))
    return report


def _score(
    name: str, sides: Mapping[str, Engine], windows: list[Window], stepwise: bool, progress: Progress
) -> Finding:
    def targets() -> Iterator[int]:
        tokens = [token for window in windows for token in window.targets]
        for done, token in enumerate(tokens):
            if not done % _REPORT_EVERY:
                progress(f"scored {done} of {len(tokens)} tokens")
            yield token

    def rows(engine: Engine) -> Iterator[Row]:
        gathered = hits if engine is sides[CANDIDATE] else None
        for window in windows:
            yield from logit_rows(engine, window.tokens, window.depth, stepwise, gathered)

    hits: list[NDArray[np.uint8]] = []  # the candidate's, [layers, rows]
    return Finding(
        name=name,
        windows=len(windows),
        longest_window=len(windows[0].tokens),
        depth=windows[0].depth,
        stepwise=stepwise,
        likelihood=likelihood(targets(), *map(rows, sides.values())),
        attention_hit_rates=np.hstack(hits).mean(axis=1).tolist() if hits else [],
    )
