"""Runs the measures that were asked for. Every input is checked before the first of them starts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.measure.passage import PASSAGE
from forerun.measure.prompts import read_plain
from forerun.measure.quality.diary import diary
from forerun.measure.quality.likelihood import Likelihood, likelihood
from forerun.measure.quality.retrieval import ANSWER_TOKENS, Retrieval, plant, retrieve
from forerun.measure.quality.rouge import Rouge, Scorer, measure_rouge, read_examples
from forerun.measure.quality.scoring import Row, Window, cut_windows, logit_rows, opening, plain_tokens
from forerun.measure.quality.settings import BUILTIN, EvalSettings
from forerun.measure.quality.sides import BASELINE, CANDIDATE, Configuration, load_sides
from forerun.options import Options

_PROSE = Path(__file__).with_name("prose.txt")
_REPORT_EVERY = 256  # tokens


@dataclass(frozen=True)
class ScoredText:
    name: str
    windows: int
    longest_window: int
    depth: int
    stepwise: bool
    likelihood: Likelihood
    attention_hit_rates: list[float]  # the candidate's, by layer; empty if no row could take a guess


@dataclass(frozen=True)
class Evaluation:
    candidate: Configuration
    baseline: Configuration | None
    text: ScoredText | None
    rouge: Rouge | None
    retrieval: list[Retrieval] | None


def read_prose(name: str) -> str:
    if name == BUILTIN:
        return PASSAGE + read_plain(_PROSE)
    text = read_plain(name)
    if not text.strip():
        raise ForerunError(f"{name} holds no text; give a file of prose, or {BUILTIN}")
    return text


def evaluate(
    model: str, options: Options, settings: EvalSettings, progress: Callable[[str], None] = lambda text: None
) -> Evaluation:
    name = settings.scored_text
    prose = "" if name is None else read_prose(name)
    examples = [] if settings.references is None else read_examples(settings.references)
    scorer = Scorer() if examples else None
    sides = load_sides(model, options, settings)

    tokenizer, context = sides[CANDIDATE]._checkpoint.tokenizer, min(llm.context for llm in sides.values())
    tokens, windows = plain_tokens(tokenizer, prose), []
    if name is not None:
        taken = tokens[: settings.tokens]
        for llm in sides.values():  # a tokenizer may know more tokens than its model
            llm._checked([max(taken, default=0)])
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
    return Evaluation(
        candidate=Configuration.of(sides[CANDIDATE]),
        baseline=Configuration.of(sides[BASELINE]) if BASELINE in sides else None,
        text=None if name is None else _score(name, sides, windows, settings.stepwise, progress),
        rouge=rouge,
        retrieval=retrieve(sides, needles, progress) if needles else None,
    )


def _score(
    name: str,
    sides: Mapping[str, LLM],
    windows: list[Window],
    stepwise: bool,
    progress: Callable[[str], None],
) -> ScoredText:
    def targets() -> Iterator[int]:
        tokens = [token for window in windows for token in window.targets]
        for done, token in enumerate(tokens):
            if not done % _REPORT_EVERY:
                progress(f"scored {done} of {len(tokens)} tokens")
            yield token

    def rows(llm: LLM) -> Iterator[Row]:
        for window in windows:
            yield from logit_rows(llm, window, stepwise, hits if llm is sides[CANDIDATE] else None)

    hits: list[NDArray[np.uint8]] = []
    result = likelihood(targets(), *map(rows, sides.values()))
    rates = np.hstack(hits).mean(axis=1).tolist() if hits else []
    return ScoredText(name, len(windows), len(windows[0].tokens), windows[0].depth, stepwise, result, rates)
