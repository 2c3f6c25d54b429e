"""What `draft=` loads, and what it refuses."""

import gc
import logging
import weakref

import pytest
import tiny
from engine.rig import Knowing, core_of, draft_runners, settle, text, with_pages

from forerun import LLM, ForerunError, SamplingParams
from forerun.models import locate
from forerun.plan.weights import QuantType
from forerun.speculate import draft_models

PARAMS = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)


@pytest.fixture
def hub(monkeypatch, caplog, kin_folder):
    """Stands in for the hub: it serves the tiny draft as the sibling, and lists what it was asked for."""
    asked = []

    def fetch(name, *_):
        asked.append(name)
        if name != tiny.REAL:
            raise ForerunError(f"{name} is neither a path here nor a model on the hub")
        return kin_folder

    monkeypatch.setattr(locate, "fetch", fetch)
    monkeypatch.setattr(locate, "cached", fetch)
    caplog.set_level(logging.INFO, "forerun")
    return asked


@pytest.fixture
def large(monkeypatch):
    """The tiny model has SmolLM2's control tokens; this makes it count as large enough for a sibling."""
    monkeypatch.setattr(draft_models, "_LEAST_RATIO", 1e-5)


def test_auto_drafts_with_a_large_models_sibling_and_says_so(tiny_folder, hub, large, caplog):
    llm = LLM(tiny_folder, threads=1, draft_rows=4)
    llm._engine.wait_for_draft()
    output = llm.generate(text(20), PARAMS)
    assert hub == [tiny.REAL]
    assert f"drafting with {tiny.REAL}" in caplog.text
    assert "model" in output.guessed_by


@pytest.mark.parametrize(
    ("weights", "share", "form"),
    [
        ("auto", 0.1, QuantType.Q4),
        ("auto", 1, QuantType.Q5_0),
        ("q5", 0.1, QuantType.Q5_0),
        ("q4", 1, QuantType.Q4),
        ("q8", 1, QuantType.Q8),
    ],
)
def test_a_draft_takes_a_fifth_bit_where_it_is_small_beside_its_target(
    tiny_folder, monkeypatch, weights, share, form
):
    monkeypatch.setattr(draft_models, "_FINE_SHARE", share)
    llm = LLM(tiny_folder, threads=1, draft="self", draft_weights=weights, draft_rows=4)
    [draft] = draft_runners(llm)
    assert {weight.form for weight in draft.plan.matrices} == {form}
    output = llm.generate(text(20), PARAMS)
    assert output.stats.accepted > 10
    assert output.token_ids == LLM(tiny_folder, draft="off").generate(text(20), PARAMS).token_ids


def test_under_specinfer_a_seed_keeps_its_text_however_small_the_draft_is(tiny_folder, monkeypatch):
    def answer(**options):
        llm = LLM(tiny_folder, threads=1, draft="self", verify="specinfer", **options)
        return llm.generate(text(20), SamplingParams(max_tokens=200, temperature=1, seed=1, ignore_eos=True))

    monkeypatch.setattr(draft_models, "_FINE_SHARE", 1)
    assert answer().token_ids == answer(draft_weights="q4").token_ids != answer(draft_weights="q5").token_ids


def test_auto_seeks_no_sibling_for_a_small_model(tiny_folder, hub):
    assert (draft_runners(LLM(tiny_folder)), hub) == ([], [])


@pytest.mark.parametrize("options", [{"draft": "off"}, {"draft": "lookup"}, {"draft_rows": 0}])
def test_only_auto_seeks_a_sibling(tiny_folder, hub, large, options):
    assert (draft_runners(LLM(tiny_folder, **options)), hub) == ([], [])


@pytest.mark.parametrize("order", [1, -1])
def test_a_named_draft_takes_the_siblings_place(tiny_folder, hub, large, order):
    llm = LLM(tiny_folder, draft=[tiny_folder, "auto"][::order])
    assert (len(draft_runners(llm)), hub) == (1, [])


@pytest.mark.parametrize(("pages", "drafts"), [(15, 0), (16, 1)])
def test_the_sibling_never_shortens_a_modest_context(
    tiny_folder, hub, large, monkeypatch, caplog, pages, drafts
):
    monkeypatch.setattr("forerun.speculate.setup.allowance", lambda *_: 10**7)
    llm = LLM(tiny_folder, memory=with_pages(tiny_folder, pages)._engine.options.memory + 10**7)
    llm._engine.wait_for_draft()
    assert (llm.context, len(draft_runners(llm))) == (1024, drafts)
    assert caplog.text.count("memory is short") == 1 - drafts


def test_a_named_draft_that_does_not_fit_is_dropped_with_one_warning(tiny_folder, caplog):
    llm = LLM(tiny_folder, draft="self", memory=with_pages(tiny_folder, 2)._engine.options.memory)
    assert (draft_runners(llm), llm.context) == ([], 128)
    [warning] = caplog.records
    assert "and its draft needs" in warning.getMessage()


def test_a_draft_model_that_fails_is_dropped_and_the_others_go_on(llm, tiny_folder, monkeypatch, caplog):
    drafted = LLM(tiny_folder, threads=1, draft=["self", "lookup"], draft_rows=4)
    monkeypatch.setattr(draft_runners(drafted)[0].backend, "run", lambda _: 1 / 0)
    for prompt in (text(20) * 2, text(20, 1) * 2):
        output = drafted.generate(prompt, PARAMS)
        assert output.token_ids == llm.generate(prompt, PARAMS).token_ids
        assert set(output.stats.drafted_by) == {"lookup"}
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        *((x, "draft must be auto, off") for x in (None, True, 3, b"auto", {"auto"}, [["auto"]], Knowing)),
        ("lokup", "not auto, off, lookup, suffix, recycle, grammar, mtp, window or self.*lokup"),
        ("absent.gguf", "absent.gguf: no such file"),
        ("", "name is empty"),
        ("mtp", "multi-token-prediction head"),
        (["off", "lookup"], "give off alone"),
    ],
)
def test_a_bad_draft_is_refused_in_one_line(tiny_folder, hub, draft, message):
    with pytest.raises(ForerunError, match=message) as refusal:
        LLM(tiny_folder, draft=draft)
    assert "\n" not in str(refusal.value)


def test_an_idle_model_and_its_draft_are_freed_without_the_collector(tiny_folder):
    llm = LLM(tiny_folder, threads=2, draft=["auto", "self", Knowing([])], draft_rows=4)
    llm.generate(text(20), PARAMS)
    settle()
    parts = [weakref.ref(x) for x in (llm, core_of(llm).runner.backend, draft_runners(llm)[0].backend)]
    gc.disable()
    try:
        del llm
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()
