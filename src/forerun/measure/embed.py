"""Texts embedded a second, beside other libraries on the same cores.

Every arm is timed from text to vector, on the same texts and threads: many sentences in one call, a quarter
as many paragraphs, and a call for each sentence. A peer first tries its batch sizes and keeps the fastest.
sentence-transformers computes in f32, so the cosine to its vectors shows what a weight type costs.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle, islice
from time import perf_counter

import numpy as np

from forerun.backends.cpu import chosen_isa
from forerun.engine import Encoder
from forerun.errors import ForerunError
from forerun.measure.passage import PASSAGE
from forerun.measure.peers.libraries import PeerLibrary, TimedResult, library_setups
from forerun.measure.prompts import read_plain
from forerun.measure.report import SPREAD, Report
from forerun.measure.rounds import Figure, Finding, Progress, Rounds
from forerun.measure.settings import EmbedSettings
from forerun.options import Options
from forerun.runtime.machine import cpu_name

Calls = list[list[str]]

_OURS = "forerun"
_TEXTS_FOR_A_PASSAGE = 4  # passages are longer, so fewer of them are timed


def run(model: str, options: Options, settings: EmbedSettings, progress: Progress) -> Report:
    setups, work = library_setups(model, settings), _work(settings)
    rounds = Rounds(settings.rounds, progress)
    progress("loading")
    with ExitStack() as stack:
        encoder = stack.enter_context(Encoder(model, options))
        peers = [
            stack.enter_context(closing(PeerLibrary("embedding_libraries", x, encoder.threads)))
            for x in setups
        ]
        sections = {title: _compare(title, calls, encoder, peers, rounds) for title, calls in work.items()}
    ran = Finding(model=model, weights=encoder.weights, cpu=cpu_name(), isa=chosen_isa())
    report = Report(conditions=ran.plus(threads=encoder.threads, rounds=rounds.count), sections=sections)
    report.shown.append(
        [
            ("model", f"{model} (weights in {encoder.weights})"),
            ("machine", f"{ran.cpu}, {ran.isa}, threads: {encoder.threads}"),
            ("figures", f"{SPREAD}, rounds: {rounds.count}"),
        ]
    )
    for title, found in sections.items():
        about = f"{title}: {found.texts} texts of {found.mean_tokens:.0f} tokens, calls: {found.calls}"
        report.table(about, found.arms, times="forerun is", least_cosine="least cosine to forerun's")
    return report


def _work(settings: EmbedSettings) -> dict[str, Calls]:
    """No arm remembers a text, so the shipped ones may repeat."""
    if settings.texts is None:
        sentences, passages = re.split(r"(?<=\.)\s+", PASSAGE.strip()), PASSAGE.strip().split("\n\n")
    else:
        sentences = passages = [line for line in read_plain(settings.texts).split("\n") if line.strip()]
        if not sentences:
            raise ForerunError(f"{settings.texts} holds no text; give one on each line")
    few = max(settings.count // _TEXTS_FOR_A_PASSAGE, 1)
    work = {
        "batch": [list(islice(cycle(sentences), settings.count))],
        "passages": [list(islice(cycle(passages), few))] if settings.texts is None else [],
        "single": [[text] for text in islice(cycle(sentences), few)],
    }
    return {title: calls for title, calls in work.items() if calls and settings.wants(title)}


def _compare(
    title: str, calls: Calls, encoder: Encoder, peers: Sequence[PeerLibrary], rounds: Rounds
) -> Finding:
    tokens = [count for texts in calls for count in encoder.embed(texts).tokens]
    for peer in peers:
        rounds.progress(f"{title}: finding the best settings of {peer.name}")
        peer.settle(calls=calls)
    arms = {_OURS: partial(_embed, encoder, calls)} | {x.name: partial(x.run, calls=calls) for x in peers}
    found = rounds.run(title, arms)
    speeds = {name: Figure.of(len(tokens) / x.seconds for x in each) for name, each in found.items()}
    rows = [Finding(arm=_OURS, texts_per_second=speeds[_OURS], setting=None, times=None, least_cosine=None)]
    for peer in peers:
        rows.append(
            Finding(
                arm=peer.name,
                texts_per_second=speeds[peer.name],
                setting=peer.setting,
                times=speeds[_OURS].over(speeds[peer.name]),
                least_cosine=_least_cosine(found[_OURS][0], found[peer.name][0]),
            )
        )
    return Finding(texts=len(tokens), mean_tokens=sum(tokens) / len(tokens), calls=len(calls), arms=rows)


def _embed(encoder: Encoder, calls: Calls) -> TimedResult:
    started = perf_counter()
    vectors = [encoder.embed(texts).vectors for texts in calls]
    return TimedResult(perf_counter() - started, np.concatenate(vectors))


def _least_cosine(ours: TimedResult, theirs: TimedResult) -> float:
    a, b = (x.result / np.linalg.norm(x.result, axis=1, keepdims=True) for x in (ours, theirs))
    return float((a * b).sum(axis=1).min())
