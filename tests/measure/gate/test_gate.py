import json
import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tiny

from forerun import ForerunError, _native
from forerun.measure.gate.record import read_record, write_record
from forerun.measure.gate.verdict import run
from forerun.measure.settings import GateSettings
from forerun.options import Options

FIXTURES = Path(__file__).parent / "fixtures"
FROZEN = FIXTURES / "gate-v1.json"  # of `tiny_folder`; never rewritten


def gate(model, baseline=None, save=None, *, bound=0, rounds=1, drafters=None, **options):
    wanted = GateSettings(
        baseline=baseline,
        save=save,
        bound=bound,
        rounds=rounds,
        depth=["70"],
        max_tokens=12,
        drafters=drafters,
    )
    return run(str(model), Options(**{"threads": 1} | options), wanted, lambda text: None)


@pytest.fixture(scope="module")
def saved(tiny_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("gate") / "record.json"
    with pytest.MonkeyPatch.context() as patch:  # at the usual prices, no guess pays for a tiny model
        patch.setattr(
            "forerun.measure.gate.exam._TARGET", {"seconds_per_byte": 1e-7, "seconds_per_multiply": 5e-9}
        )
        assert gate(tiny_folder, save=path).passed
    return path


@pytest.fixture
def altered(saved, tmp_path):
    """A record as another build would have saved it."""

    def alter(change):
        record = read_record(saved)
        write_record(tmp_path / "altered.json", change(record) or record)
        return tmp_path / "altered.json"

    return alter


def retuned(record):
    record.exam.costs["models"]["self"]["seconds_per_byte"] = 0.1


def test_the_real_model_answers_and_drafts_as_its_committed_record():
    path = FIXTURES / "smollm2-135m.json"
    report = gate(tiny.REAL, path, threads=None)
    rewrite = f"forerun bench gate {tiny.REAL} --baseline {path} --save {path}"
    assert report.passed, report.fault + (f"\nIf meant: {rewrite}" if report.changed == "drafting" else "")
    answers = [answer for arm in read_record(path).drafting.values() for answer in arm]
    assert {name for answer in answers for name in answer.guessed_by} == {None, "lookup", "recycle", "self"}
    assert all(arm.totals.accepted for arm in report.arms.values() if arm.drafters)


def test_a_record_of_version_1_still_opens_and_its_answers_still_hold(tiny_folder):
    report = gate(tiny_folder, FROZEN)
    assert report.changed != "results", report.fault  # drafting may have been retuned since
    assert report.options["weights"] == "q8"  # what auto stood for
    assert (len(report.arms), report.answer_tokens) == (6, 48)


@pytest.mark.parametrize("isa", _native.usable_isas())
def test_one_record_serves_every_instruction_set_thread_count_and_layout(
    tiny_folder, saved, isa, monkeypatch
):
    monkeypatch.setenv("FORERUN_ISA", isa)
    report = gate(tiny_folder, saved, threads=3, kv_layout="0213")
    assert report.passed, report.fault
    assert (report.machine.isa, report.machine.threads, report.baseline_machine.threads) == (isa, 3, 1)
    assert all(arm.totals.accepted for arm in report.arms.values() if "self" in arm.drafters)


def test_no_clock_sways_the_drafting(tiny_folder, saved, monkeypatch):
    rng, now = random.Random(0), [0.0]

    def lurching():
        now[0] += 10 ** rng.uniform(-6, 1)
        return now[0]

    for name, module in list(sys.modules.items()):
        if name.startswith("forerun.") and "perf_counter" in vars(module):
            monkeypatch.setattr(module, "perf_counter", lurching)
    report = gate(tiny_folder, saved, rounds=2)
    assert report.passed, report.fault


def test_a_record_outlives_the_built_in_text_and_the_defaults(tiny_folder, tmp_path, monkeypatch):
    path = tmp_path / "record.json"
    gate(tiny_folder, save=path, drafters=["recycle"], weights="q4", draft_rows=2)
    monkeypatch.setattr("forerun.measure.gate.exam.PASSAGE", "Another text.")
    report = gate(tiny_folder, path)
    assert report.passed, report.fault
    assert list(report.arms) == ["off x1", "off x4", "recycle x1", "recycle x4"]
    assert report.options["weights"] == "q4"


def test_slightly_other_arithmetic_fails_and_is_not_saved(saved, tmp_path):
    def nudge(tensors):
        tensors["model.norm.weight"][3] *= 1.01

    other = tiny.write_folder(tmp_path / "other", edit=nudge, max_position_embeddings=1024)
    report = gate(other, saved, tmp_path / "new.json")
    assert (report.passed, report.changed, report.saved) == (False, "results", None)
    assert "results differ, first in off x1, question 1, token 1: " in report.fault
    assert not (tmp_path / "new.json").exists()


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("token", lambda x: replace(x, id=x.id + 1)),
        ("top ids", lambda x: replace(x, top_ids=[*x.top_ids[:4], -1])),
        ("log-probability", lambda x: replace(x, logprob=x.logprob + 1e-3)),
        (
            "log-probability",
            lambda x: replace(x, top_logprobs=[*x.top_logprobs[:4], x.top_logprobs[4] - 1e-3]),
        ),
    ],
)
def test_the_first_difference_is_named_and_a_bound_excuses_only_numbers(tiny_folder, altered, kind, change):
    def edit(record):
        record.answers[2][5] = change(record.answers[2][5])

    path = altered(edit)
    assert f"off x1, question 3, token 6: {kind}: " in gate(tiny_folder, path, bound=9e-4).fault
    assert gate(tiny_folder, path, bound=11e-4).passed == (kind == "log-probability")


def test_an_answer_that_ends_elsewhere_fails(tiny_folder, altered):
    def shorten(record):
        del record.answers[0][9:]

    assert "token 10: length: 12 tokens, expected 9 tokens" in gate(tiny_folder, altered(shorten)).fault


def test_other_drafting_is_told_apart_and_can_be_saved_over_the_record(tiny_folder, altered):
    path = altered(retuned)
    report = gate(tiny_folder, path, path)
    assert (report.passed, report.changed, report.saved) == (False, "drafting", str(path))
    assert "results are the same, but drafting differs, first in lookup+recycle+self x1" in report.fault
    assert gate(tiny_folder, path).passed


def test_wasted_guesses_alone_are_other_drafting(tiny_folder, altered):
    def waste(record):
        record.drafting["lookup+recycle+self x4"][1].drafted["self"] += 1

    assert "self x4, question 2: drafting: " in gate(tiny_folder, altered(waste)).fault


def test_speed_is_no_part_of_the_verdict(tiny_folder, altered):
    def faster(record):
        record.speeds.update({name: replace(x, decode=1e12) for name, x in record.speeds.items()})

    report = gate(tiny_folder, altered(faster))
    assert report.passed
    assert report.arms["off x1"].baseline_speed.decode == 1e12


def test_a_build_whose_arms_disagree_saves_no_record(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.cache.prefix.PrefixCache.gather", lambda *arguments: None)
    report = gate(tiny_folder, save=tmp_path / "record.json", draft_rows=12)
    assert (report.changed, list(tmp_path.iterdir())) == ("results", [])


def test_a_drafter_that_raises_is_not_recorded_as_one_that_never_guesses(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.speculate.drafters.lookup.Lookup.propose", None)
    with pytest.raises(ForerunError, match=r"drafting with lookup\+recycle broke down"):
        gate(tiny_folder, save=tmp_path / "record.json")


def test_another_model_or_another_type_is_refused(tiny_folder, saved, tmp_path):
    with pytest.raises(ForerunError, match="was saved for another model"):
        gate(tiny.write_folder(tmp_path / "other", seed=1), saved)
    with pytest.raises(ForerunError, match="was saved with kv=f16; leave out --kv"):
        gate(tiny_folder, saved, kv="q8")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "is not valid JSON"),
        (
            lambda text: text.replace('"version": 1', '"version": 2', 1),
            "has version 2, and this forerun reads",
        ),
        (lambda text: text.replace('"logprob": -', '"logprob": -1', 1), "is damaged or was edited"),
        (lambda text: text.replace('"answers"', '"answer"'), "is damaged or was edited"),
        (lambda text: text.replace('"version": 1', '"version": "1"', 1), "is damaged or was edited"),
        (lambda text: '{"version": 1, "models": {}}', "is not a record of the gate"),
    ],
)
def test_a_damaged_newer_or_foreign_file_is_refused(tmp_path, damage, cause):
    (tmp_path / "record.json").write_text(damage(FROZEN.read_text()))
    with pytest.raises(ForerunError, match=cause):
        read_record(tmp_path / "record.json")


def test_a_reformatted_record_reads_the_same(tmp_path):
    text = json.dumps(json.loads(FROZEN.read_text()), sort_keys=True, indent=4).replace(": 0.0,", ": 0,")
    text = text.replace('"prefill_chunk": 128', '"prefill_chunk": 128.0')
    (tmp_path / "record.json").write_text(text, encoding="utf-16", newline="\r\n")
    record = read_record(tmp_path / "record.json")
    assert record == read_record(FROZEN)
    assert Options(**record.exam.options).prefill_chunk == 128


def test_the_order_of_a_records_keys_does_not_decide_the_order_of_the_arms(tiny_folder, altered):
    def backwards(record):
        return replace(record, exam=replace(record.exam, arms=dict(reversed(record.exam.arms.items()))))

    report = gate(tiny_folder, altered(backwards))
    assert report.passed, report.fault
    assert list(report.arms)[:3] == ["off x1", "off x4", "lookup+recycle x1"]


def test_a_write_that_fails_leaves_the_old_record_whole(saved, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "record.json"
    path.write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(ForerunError, match="No space left"):
        write_record(path, read_record(saved))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
