"""The cost curve, and the file that pins it."""

import itertools
import json
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
from engine.rig import core_of, draft_runners, pages_in_use, text

from forerun import LLM, ForerunError, SamplingParams
from forerun.runtime import runner
from forerun.runtime.costs import CostCurve, Prices
from forerun.speculate import speculator

VERSION_1 = Path(__file__).parent / "fixtures" / "draft-costs-v1.json"
PARAMS = SamplingParams(max_tokens=80, temperature=1.0, seed=1, ignore_eos=True)


def prices(llm):
    return [x.costs.prices for x in (core_of(llm).runner, *draft_runners(llm))]


@pytest.mark.parametrize("truth", [Prices(1 / 8e9, 1 / 40e9), Prices(1 / 100e9, 1 / 200e9)])
def test_the_curve_learns_a_machine_through_noise_and_stalls(llm, truth):
    curve, machine, rng = (
        CostCurve(core_of(llm).runner.plan),
        CostCurve(core_of(llm).runner.plan),
        random.Random(0),
    )
    machine.prices = truth
    small = [curve.load([(100, rows, rows)]) for rows in (1, 2, 4, 8, 16, 64)]
    loads = [x._replace(read=x.read * 2e4, work=x.work * 2e4) for x in small]  # as for a model of real size
    for step in range(200):
        load, stall = rng.choice(loads), 30 if step % 50 == 20 else 1
        curve.observe(load, machine.seconds(*load) * rng.uniform(0.95, 1.05) * stall)
    assert [curve.seconds(*x) for x in loads] == pytest.approx([machine.seconds(*x) for x in loads], rel=0.1)


def test_a_stall_hardly_moves_the_prices(llm):
    curve = CostCurve(core_of(llm).runner.plan)
    load = curve.load([(0, 10**4, 0)])
    for seconds in [0.05] * 30 + [10]:
        curve.observe(load, seconds)
    assert 0.05 < curve.seconds(*load) < 0.053


def test_a_cold_step_moves_no_price(llm, monkeypatch):
    own = core_of(llm).runner
    before, run = own.costs.prices, own.backend.run
    monkeypatch.setattr(own.backend, "run", lambda batch: replace(run(batch), cold=True))
    llm.generate([1, 2, 3], SamplingParams(max_tokens=3, ignore_eos=True))
    assert own.costs.prices == before
    monkeypatch.undo()
    llm.generate([1, 2, 3], SamplingParams(max_tokens=3, ignore_eos=True))
    assert own.costs.prices != before


def test_a_missing_file_is_measured_and_then_only_read(tiny_folder, tmp_path):
    path = tmp_path / "costs.json"
    first = LLM(tiny_folder, threads=1, draft="self", draft_costs=path)
    written = path.read_bytes()
    assert (os.listdir(tmp_path), pages_in_use(first)) == (["costs.json"], 0)
    assert Prices() not in prices(first)

    first.generate(text(30), PARAMS)
    assert prices(first) == prices(LLM(tiny_folder, draft="self", draft_costs=str(path)))
    assert path.read_bytes() == written


def test_a_write_that_fails_midway_leaves_no_file(tiny_folder, tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        os.ftruncate(descriptor, 10)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(ForerunError, match="No space left"):
        LLM(tiny_folder, draft_costs=tmp_path / "costs.json")
    assert os.listdir(tmp_path) == []


def test_a_tilde_is_the_home_folder(tiny_folder, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    LLM(tiny_folder, draft_costs="~/costs.json")
    assert (tmp_path / "costs.json").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_opens(tiny_folder, tmp_path, encoding):
    path = tmp_path / "costs.json"
    path.write_text(VERSION_1.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert prices(LLM(tiny_folder, draft="self", draft_costs=path)) == [(7e-7, 1e-7), (7e-8, 1e-8)]


def test_pinned_drafting_repeats_whatever_the_clock(tiny_folder, monkeypatch):
    def drafting():
        llm = LLM(tiny_folder, threads=1, draft=["auto", "self"], draft_costs=VERSION_1)
        outputs = [llm.generate(text(200), PARAMS), *llm.generate_many([text(9, 1), text(70, 2)], PARAMS)]
        return [(x.stats.drafted, x.guessed_by) for x in outputs]

    usual, slow_clock = drafting(), itertools.count(step=7.0)
    for module in (runner, speculator):
        monkeypatch.setattr(module, "perf_counter", slow_clock.__next__)
    assert drafting() == usual
    assert usual[0][0] > 0


def priced(price):
    return json.dumps(
        {"version": 1, "models": {"target": {"seconds_per_byte": price, "seconds_per_multiply": 1e-9}}}
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((x, "is not a file of draft costs") for x in ("", "[]", "3", "{}", priced(1e-9)[:40])),
        pytest.param("[" * 100_000, "is not a file of draft costs", id="nested"),
        ('{"version": 1, "models": 3}', "is not a file of draft costs"),
        ('{"version": 2, "curves": []}', "has version 2, and this forerun reads version 1"),
        ('{"version": 1, "models": {}}', "no usable prices for 'target'"),
        *((priced(x), "no usable prices") for x in (0.0, -1e-9, float("nan"), 1e300, "1e-9", None, True)),
    ],
)
def test_an_unusable_file_is_refused_in_one_line_and_left_alone(tiny_folder, tmp_path, content, cause):
    path = tmp_path / "costs.json"
    path.write_text(content, encoding="utf-8")
    with pytest.raises(
        ForerunError, match=rf"^.*costs\.json .*{cause}.*; name a file that does not exist.*$"
    ):
        LLM(tiny_folder, draft_costs=path)
    assert path.read_text(encoding="utf-8") == content


@pytest.mark.parametrize(
    "name", [".", "absent/costs.json", "file/costs.json", "x" * 300, "file"], ids=range(5)
)
def test_a_path_that_cannot_hold_costs_is_refused_by_name(tiny_folder, tmp_path, name):
    (tmp_path / "file").write_bytes(bytes(range(128, 256)))
    with pytest.raises(ForerunError) as refusal:
        LLM(tiny_folder, draft_costs=tmp_path / name)
    assert str(tmp_path / name) in str(refusal.value)
    assert "\n" not in str(refusal.value)
