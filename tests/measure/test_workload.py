import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from forerun import ForerunError, cli
from forerun.measure.drafting import bench, first_token
from forerun.measure.drafting.lineup import Lineup
from forerun.measure.settings import DraftingSettings, FirstTokenSettings
from forerun.options import Options
from forerun.runtime.runner import Runner


def run(model, prompts, options=None, **workload):
    options = Options(threads=1, **({"draft_rows": 2} if options is None else options))
    workload = DraftingSettings(prompts=prompts, max_tokens=10, **workload)
    return bench.run(model, options, workload, lambda text: None)


def overall(report):
    return {row.arm: row for row in report.summaries if row.task is None}


@pytest.fixture
def starts(monkeypatch):
    """For each runner, how many rows it ran each time that it began a text from nothing."""
    seen, original = {}, Runner.run

    def record(runner, batch):
        seen.setdefault(id(runner.cache), []).extend(len(x.tokens) for x in batch if not x.start)
        return original(runner, batch)

    monkeypatch.setattr(Runner, "run", record)
    return seen


def test_a_prompts_schema_constrains_every_arm(model, tmp_path):
    (tmp_path / "lines").write_text(json.dumps({"prompt": "one", "json_schema": {"const": "abc"}}))
    [heat] = run(model, str(tmp_path / "lines"), drafters=["grammar"]).heats
    assert [trial.answers[0].text for trial in heat.trials.values()] == ['"abc"'] * 2


def test_each_arm_has_only_its_own_drafters_and_gives_the_text_of_off(model, prompts):
    report = run(model, prompts, drafters=["lookup+recycle", "self", model, "auto"], temperature=0.8)
    described = {arm: text.partition(",")[0] for arm, text in report.setting.arms.items()}
    assert described.pop("tiny.gguf").startswith("model")
    assert described == {
        "off": "plain decoding",
        "lookup+recycle": "lookup + recycle",
        "self": "self",
        "auto": "lookup + recycle + grammar + suffix + window",
    }
    rows = overall(report)
    assert (rows["off"].drafted, rows["off"].tokens_a_step.value) == (0, 1)
    assert (rows["self"].accepted_from, rows["self"].same_text) == ({"self": 1}, True)
    assert report.changed_text == []


def test_auto_keeps_its_sibling_beside_the_draft_model_of_another_arm(model, prompts, monkeypatch):
    sibling = SimpleNamespace(name=model, parameters=1)
    monkeypatch.setattr("forerun.speculate.setup.published_for", lambda *_, **__: [sibling])
    arms = run(model, prompts, drafters=["self", "auto"]).setting.arms
    assert arms["auto"].startswith("lookup + recycle + grammar + suffix + model")
    assert arms["self"].startswith("self,")


def test_drafters_remember_within_a_recorded_conversation_and_not_beyond(model, tmp_path, starts):
    roles = ["user", "assistant", "user", "assistant"]
    line = json.dumps({"messages": [{"role": x, "content": f"hello {x}"} for x in roles]})
    (tmp_path / "lines").write_text(f"{line}\n{line}\n{line}")
    report = run(model, str(tmp_path / "lines"), drafters=["self"], per_task=2)
    [first, second, *again] = [(x.line, x.tokens) for x in report.prompts]
    assert first[1] < second[1]
    assert again == [(2, first[1]), (2, second[1])]
    _, draft = starts.values()
    assert len(draft) == 1 + 2  # the warm-up, and each conversation once
    with pytest.raises(ForerunError, match="one at a time"):
        run(model, str(tmp_path / "lines"), concurrency=2)


def test_the_order_of_arms_rotates_from_prompt_to_prompt(model, prompts):
    report = run(model, prompts, drafters=["lookup", "recycle"])
    assert [next(iter(heat.trials)) for heat in report.heats] == ["off", "lookup", "recycle"]


def test_a_draft_model_reads_each_prompt_afresh_in_every_arm(model, prompts, starts):
    run(model, prompts, drafters=["self", "self+lookup"], per_task=1)
    target, draft = starts.values()
    assert len(target) == 1  # later prompts find the template's opening in the cache
    assert len(draft) == 2 * 3


def test_prompts_at_once_share_every_pass(model, prompts):
    [heat] = run(model, prompts, concurrency=16).heats
    assert heat.prompts == [0, 1, 2]
    assert all(trial.passes == max(x.steps for x in trial.answers) for trial in heat.trials.values())


def test_verifiers_are_compared_with_one_drafter_and_a_chain_of_three(model, prompts):
    report = run(model, prompts, {"draft": ["lookup", "self"]}, compare_verify=True)
    assert report.setting.arms == {
        f"{verify} at {heat}": f"self, {verify}, rows 3, branches 1, temperature {heat}"
        for heat in (0.7, 1)
        for verify in ("coupled", "specinfer", "naive")
    }
    rows = overall(report)
    assert all(row.drafted for row in rows.values())
    assert (rows["naive at 1"].same_text, rows["specinfer at 1"].same_text) == (True, None)


def test_changed_text_is_reported_and_fails_the_command(model, prompts, monkeypatch, capsys):
    original = Lineup.answer

    def faulty(lineup, arm, *rest):
        trial = original(lineup, arm, *rest)
        return trial if arm == "off" else replace(trial, answers=[replace(trial.answers[0], token_ids=[])])

    monkeypatch.setattr(Lineup, "answer", faulty)
    assert cli._dispatch(["bench", model, "--prompts", prompts, "--max-tokens", "3", "--json"]) == 1
    out, errors = capsys.readouterr()
    assert json.loads(out)["changed_text"][0] == "auto differs from off on line 1"
    assert "CHANGED THE TEXT" in errors


@pytest.mark.parametrize(
    ("options", "workload", "cause"),
    [
        ({"context": 5}, {}, "line 1 of the prompts"),
        ({}, {"drafters": ["lookup+"]}, "joined by"),
        ({"draft": "off"}, {"compare_verify": True}, "needs one arm that drafts"),
    ],
)
def test_a_workload_that_cannot_run_says_why(model, prompts, options, workload, cause):
    with pytest.raises(ForerunError, match=cause):
        run(model, prompts, options, **workload)


def test_every_first_token_starts_from_an_empty_cache(model, starts):
    settings = FirstTokenSettings(rounds=2, prefill_tokens=70)
    report = first_token.run(model, Options(threads=1), settings, lambda text: None)
    assert list(starts.values()) == [[70] * 6]
    assert report.times_off["auto"] == report.seconds["auto"].over(report.seconds["off"])
