import pytest

from forerun.measure.arm import Trial, TrialAnswer
from forerun.measure.drafting.summary import Heat, summarise


def heat(prompts, seconds, number=0):
    """Each answer has 8 tokens after its first, and drafting halves the steps and the time."""
    plain = TrialAnswer(tokens=9, steps=8, drafted=0, accepted=0)
    drafted = TrialAnswer(tokens=9, steps=4, drafted=16, accepted=4, accepted_from={"lookup": 3, "model": 1})
    trials = {
        "off": Trial(answers=[plain] * len(prompts), decode_seconds=seconds, passes=8),
        "on": Trial(answers=[drafted] * len(prompts), decode_seconds=seconds / 2, passes=4, draft_seconds=1),
    }
    return Heat(round=number, prompts=prompts, trials=trials)


def rows(heats, tasks, changed=()):
    found = summarise(heats, tasks, ["off", "on"], ["off"], {"on": set(changed)})
    return {row.task: row for row in found if row.arm == "on"}


def test_figures_are_ratios_of_sums_and_a_speedup_is_paired():
    heats = [heat([0], 2), heat([1], 4), heat([2], 10)]
    overall = rows(heats, "aab")[None]
    assert (overall.acceptance.value, overall.tokens_a_step.value) == (0.25, 2)
    assert overall.accepted_from == {"lookup": 0.75, "model": 0.25}
    assert overall.draft_seconds.value == 0.25
    assert (
        overall.tokens_per_second.low < overall.tokens_per_second.value == 3 < overall.tokens_per_second.high
    )
    assert list(vars(overall.speedups["off"]).values()) == pytest.approx([2, 2, 2])
    assert rows(heats, "aab")[None] == overall


def test_one_prompt_has_an_interval_only_over_several_rounds():
    assert rows([heat([0], 2)], "a")[None].tokens_per_second.low is None
    assert rows([heat([0], 2), heat([0], 4, 1)], "a")[None].tokens_per_second.low == 4


def test_tasks_that_shared_a_batch_have_counts_but_no_times_of_their_own():
    found = rows([heat([0, 1], 4)], "ab")
    assert (found["a"].drafted, found["a"].tokens_per_second, found["a"].speedups) == (16, None, {})
    assert found[None].tokens_per_second.value == 8


def test_changed_text_marks_its_task_and_the_whole():
    found = rows([heat([0], 1), heat([1], 1)], "ab", changed=[1])
    assert {task: row.same_text for task, row in found.items()} == {"a": True, "b": False, None: False}
