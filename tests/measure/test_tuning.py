import sys
from dataclasses import replace

import pytest
from engine.rig import core_of

from forerun import LLM, ForerunError
from forerun.measure.internals import runner_of
from forerun.measure.outputs import check_plot
from forerun.measure.rounds import Figure, Finding
from forerun.measure.settings import TuneSettings
from forerun.measure.tuning.confirm import LayoutTurn, rank, serve, winner
from forerun.measure.tuning.sweep import finalists, likeliest_first, sweep
from forerun.measure.tuning.tuner import tune_layouts
from forerun.options import CACHE_LAYOUTS, COMPUTE_LAYOUTS, Options
from forerun.plan.layout import Layouts
from forerun.plan.shapes import PagedGroup

OTHER = Layouts("0123", "0213", "0132")
QUICK = TuneSettings(seconds=0, depth=128, finalists=1, rounds=3)


def silent(*progress):
    pass


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_PROFILES", str(tmp_path / "profiles"))
    return tmp_path / "profiles"


def test_the_default_and_the_orders_with_vector_loaders_come_first():
    first, *orders = likeliest_first()
    assert first == "tiled"
    assert [order[-1] in "13" for order in orders] == [True] * 12 + [False] * 12


@pytest.mark.parametrize(("seconds", "tried"), [(0, 1), (1e9, len(CACHE_LAYOUTS))])
def test_a_sweep_names_what_it_had_no_time_for(seconds, tried):
    swept, left_out = sweep(PagedGroup(1, 1, 16), 1, 64, 1, seconds, silent)
    assert left_out == likeliest_first()[tried:]
    assert sorted((row.layout, row.compute) for row in swept) == sorted(
        (layout, compute) for layout in likeliest_first()[:tried] for compute in COMPUTE_LAYOUTS
    )


def test_a_latent_cache_is_swept_too():
    assert sweep(PagedGroup(1, 1, 48, latent=True), 3, 64, 1, 0, silent)[0]


def test_prompt_pages_and_decode_pages_are_chosen_apart():
    costs = {"tiled": (1, 1), "0213": (0.5, 1), "0132": (2, 0.6)}
    swept = [
        Finding(compute="0213", layout=layout, prefill=Figure.of([prefill]), decode=Figure.of([decode]))
        for layout, (prefill, decode) in costs.items()
    ]
    assert finalists(swept, 1) == [Layouts(), Layouts("0213", "0213", "0132")]


@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [([0.9, 0.8, 0.9], OTHER), ([0.8, 0.8, 1.01], Layouts()), ([0.99] * 3, Layouts()), ([2] * 3, Layouts())],
)
def test_the_default_wins_unless_a_gain_is_beyond_the_noise(seconds, chosen):
    turns = {Layouts(): [LayoutTurn(1, 1, "text")] * 3, OTHER: [LayoutTurn(x, x, "text") for x in seconds]}
    assert winner(rank(turns)) == chosen


def test_a_served_batch_is_deep_shares_no_page_and_computes_only_the_ends(engine, monkeypatch):
    batches, run = [], runner_of(engine).backend.run

    def record(batch):
        batches.append([(x.start, len(x.tokens), tuple(x.pages)) for x in batch])
        return run(batch)

    monkeypatch.setattr(runner_of(engine).backend, "run", record)
    serve(engine, 4, 150)
    assert [segment[:2] for segment in batches[4]] == [(142, 8)] * 4
    assert len({page for *_, pages in batches[-1] for page in pages}) == 4 * 3


def test_the_winner_is_saved_where_auto_finds_it(model, monkeypatch):
    monkeypatch.setattr("forerun.measure.tuning.tuner.finalists", lambda *_: [Layouts(), OTHER])
    monkeypatch.setattr("forerun.measure.tuning.tuner.winner", lambda ranked: OTHER)
    assert tune_layouts(model, Options(threads=1), replace(QUICK, save=False), silent).profile is None
    assert core_of(LLM(model, threads=1)).runner.layouts == Layouts()
    assert not tune_layouts(model, Options(threads=1), QUICK, silent).failure
    assert core_of(LLM(model, threads=1)).runner.layouts == OTHER


def test_a_layout_that_changes_the_text_is_a_fault_and_nothing_is_saved(model, monkeypatch, profiles):
    monkeypatch.setattr("forerun.measure.tuning.confirm.serve", lambda x, *_: (1.0, runner_of(x).layouts))
    assert "0213 tiled-tiled" in tune_layouts(model, Options(threads=1), QUICK, silent).failure
    assert not list(profiles.iterdir())


@pytest.mark.parametrize(
    ("options", "depth", "remedy"),
    [({}, 1 << 20, "lower depth"), ({"context": 100}, None, "; raise context")],
)
def test_a_depth_that_does_not_fit_says_what_to_change(model, options, depth, remedy):
    with pytest.raises(ForerunError, match=remedy):
        tune_layouts(model, Options(threads=1, **options), TuneSettings(depth=depth), silent)


def test_a_plot_without_matplotlib_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ForerunError, match=r'pip install "\.\[eval\]"'):
        check_plot(tmp_path / "plot.png")
