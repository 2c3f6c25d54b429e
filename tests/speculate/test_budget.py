"""The budget on simulated machines, whose costs differ in shape from its curve, with noise and stalls."""

import math
import random

import families
import pytest
import tiny
from engine.rig import core_of, draft_runners, text

from forerun import LLM, SamplingParams
from forerun.runtime import runner
from forerun.runtime.costs import CostCurve
from forerun.speculate import speculator

PARAMS = SamplingParams(max_tokens=200, temperature=1.0, seed=1, ignore_eos=True)
PROMPTS = [text(20, seed) for seed in range(3)]
# A step's time against one row's.
SHAPES = {
    "no overlap": lambda rows: 0.7 + 0.3 * rows,
    "a sharp knee": lambda rows: max(1, rows / 6),
    "tiles of four": lambda rows: 0.4 + 0.6 * math.ceil(rows / 4),
    "a cliff": lambda rows: 1 if rows == 1 else 1.7 + 0.02 * rows,
    "flat": lambda rows: 1 + 0.002 * (rows - 1),
}
STEP = 2e-3  # seconds


class Machine:
    """The clock that the engine sees. `seconds` is the time of decoding without the noise and the stalls."""

    def __init__(self, monkeypatch, llm, shape, stalls):
        self.now = self.seconds = 0.0
        self._rng, self._stalls = random.Random(0), stalls
        for module in (runner, speculator):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)
        for own, share in [(core_of(llm).runner, 1), *((x, 0.1) for x in draft_runners(llm))]:
            own.backend.run = self._timed(own.backend.run, shape, share)

    def spend(self, seconds, counted=True):
        self.seconds += seconds * counted
        stalled = self._rng.random() < self._stalls * min(seconds / STEP, 1)
        self.now += seconds * self._rng.lognormvariate(0, 0.1) + stalled * 20 * STEP

    def _timed(self, run, shape, share):
        def timed(batch):
            self.spend(
                share * STEP * shape(sum(len(x.tokens) for x in batch)), share < 1 or batch[0].start > 0
            )
            return run(batch)

        return timed


class Guesser:
    """Right at a seeded share of the places, whatever it claims."""

    machine = None

    def __init__(self, texts, right, claim, seconds):
        self._texts, self._right, self._claim, self._seconds = texts, right, claim, seconds

    def guess(self, tokens):
        self.machine.spend(self._seconds)
        whole = next(x for x in self._texts if x[:20] == tokens[:20])
        truth = whole[len(tokens)]
        return {
            truth
            if random.Random(len(tokens) + whole[0]).random() < self._right
            else (truth + 1) % tiny.VOCAB_SIZE: self._claim
        }


@pytest.fixture(scope="module")
def texts(tiny_folder):
    outputs = LLM(tiny_folder, threads=1, draft="off").generate_many(PROMPTS, PARAMS)
    return [prompt + x.token_ids for prompt, x in zip(PROMPTS, outputs, strict=True)]


def speedup(monkeypatch, folder, draft, shape, stalls=0.02):
    llm = LLM(folder, threads=1, draft=draft)
    machine = Machine(monkeypatch, llm, SHAPES[shape], stalls)
    monkeypatch.setattr(Guesser, "machine", machine)
    tokens = sum(len(llm.generate(prompt, PARAMS).token_ids) - 1 for prompt in PROMPTS)
    return tokens * STEP / machine.seconds


def best_chain(shape, right):
    return max(sum(right**n for n in range(rows)) / SHAPES[shape](rows) for rows in range(1, 64))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("right", "claim", "seconds"),
    [(0, 0.99, 0), (0.15, 0.6, 0), (0.3, 0.3, STEP / 2), (0, 0.01, STEP / 10)],
    ids=["sure and wrong", "seldom right", "slow", "slow and silent"],
)
def test_a_poor_drafter_costs_under_three_percent(
    monkeypatch, tiny_folder, texts, shape, right, claim, seconds
):
    assert speedup(monkeypatch, tiny_folder, Guesser(texts, right, claim, seconds), shape) > 0.97


@pytest.mark.parametrize("shape", SHAPES)
def test_a_useless_model_costs_under_three_percent(monkeypatch, tiny_folder, tmp_path, shape):
    assert speedup(monkeypatch, tiny_folder, tiny.write_folder(tmp_path, seed=7), shape) > 0.97


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("stalls", [0, 0.1])
def test_a_good_drafter_gets_most_of_what_the_best_chain_would(
    monkeypatch, tiny_folder, texts, shape, stalls
):
    gained = speedup(monkeypatch, tiny_folder, Guesser(texts, 0.8, 0.8, STEP / 500), shape, stalls)
    assert gained > 0.75 * best_chain(shape, 0.8)


def test_stalls_that_fall_in_drafting_do_not_put_it_to_rest(monkeypatch, tiny_folder, texts):
    class Stalled(Guesser):
        calls = 0

        def guess(self, tokens):
            self.calls += 1
            self.machine.now += 100 * STEP * (self.calls % 100 == 5)
            return super().guess(tokens)

    gained = speedup(monkeypatch, tiny_folder, Stalled(texts, 0.8, 0.8, STEP / 500), "a sharp knee")
    assert gained > 0.75 * best_chain("a sharp knee", 0.8)


def test_a_row_of_a_mixture_is_priced_by_the_experts_that_it_adds(tmp_path):
    llm = LLM(families.write("granitemoe", tmp_path), threads=1, draft="off")
    plan, rng = core_of(llm).runner.plan, random.Random(0)
    mixtures = [op for op in plan.ops if hasattr(op, "ups")]
    size, count, active = (
        sum(x[0].nbytes for op in mixtures for x in op.stacks),
        len(mixtures[0].ups),
        mixtures[0].active,
    )
    curve = CostCurve(plan)
    alone = curve.load([(0, 1, 1)])
    for rows in (2, 5, 40):
        read = [len({x for _ in range(rows) for x in rng.sample(range(count), active)}) for _ in range(2000)]
        added = curve.more(alone, rows - 1, 0).read - alone.read
        assert added == pytest.approx((sum(read) / len(read) - active) * size, rel=0.05)
        assert added > 0
