import json
import re

import pytest

SHORT = ["--rounds", 1, "--decode-tokens", 4, "--prefill-tokens", 40]


def test_bench_prints_every_section(forerun, model):
    done = forerun("bench", model, *SHORT)
    assert done.returncode == 0
    for text in ["first token", "x the file", "read bandwidth", "int8 peak", "to one row", "Python's time"]:
        assert text in done.stdout
    assert done.stdout.count("forerun, draft=off") == 2
    assert "round 1 of 1" in done.stderr


def test_only_picks_the_sections_of_the_json(forerun, model):
    report = json.loads(forerun("bench", model, *SHORT, "--json", "--only", "rows,python").stdout)
    assert [cost["rows"] for cost in report["rows"]] == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert report["rows"][0]["times_one_row"]["median"] == 1
    assert len(report["python"]["sampled"]["samples"]) == 1
    assert [report[name] for name in ("startup", "memory", "decode", "prefill", "peer")] == [None] * 5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--only", "prefill", "--context", 100], "lower prefill_tokens"),
        (["--memory", "1kB"], "raise memory"),
    ],
)
def test_a_benchmark_that_does_not_fit_says_what_to_change(forerun, model, flags, cause):
    done = forerun("bench", model, *flags)
    assert done.returncode == 1
    assert cause in done.stderr.splitlines()[-1]


def test_prompts_give_a_row_for_each_task_and_arm(forerun, model):
    flags = [
        "--task",
        "chat,math",
        "--per-task",
        2,
        "--max-tokens",
        6,
        "--draft-rows",
        2,
        "--drafters",
        "self",
    ]
    done = forerun("bench", model, "--prompts", "builtin", *flags)
    assert done.returncode == 0
    rows = [line.split()[:2] for line in done.stdout.splitlines()]
    assert all([task, arm] in rows for task in ("chat", "math", "overall") for arm in ("off", "self"))
    for text in ["acceptance", "self 100%", "over off", "in target", "Python"]:
        assert text in done.stdout
    assert "prompt 4 of 4" in done.stderr


def test_first_token_is_a_section_of_its_own(forerun, model):
    assert "to off" in forerun("bench", model, *SHORT, "--only", "first-token").stdout


def test_attention_needs_no_model_and_says_that_it_is_synthetic(forerun):
    flags = ["--shape", "2x32x2", "--depth", "100,1K", "--kv", "q8-q4", "--rounds", 1, "--threads", 1]
    done = forerun("bench", "--attention", *flags)
    assert done.returncode == 0
    rows = [line.split()[:3] for line in done.stdout.splitlines()]
    assert all([n, kv, depth] in rows for n in "14" for kv in ("f16", "q8-q4") for depth in ("100", "1K"))
    for text in ["synthetic", "int16 peak", "speed over f16", "cost over 1 row", "idle pages"]:
        assert text in done.stdout


def test_depth_gives_the_fill_and_both_speeds(forerun, model):
    done = forerun("bench", model, *SHORT, "--depth", 200, "--kv-layout", "0213-0132")
    for text in ["0213-0132", "all 200 tokens, in a single run", "memory grew", "depth of 200", "last 40"]:
        assert text in done.stdout


def test_a_cache_of_copies_is_labelled_and_gives_no_fill(forerun, model):
    done = forerun("bench", model, *SHORT, "--depth", 200, "--no-fill")
    assert "copies of one block" in done.stdout
    assert "depth of 200" in done.stdout
    assert "all 200 tokens" not in done.stdout


def test_ab_gives_the_ratio_and_whether_the_results_agree(forerun, model):
    done = forerun("bench", model, *SHORT, "--ab", "scan-once", "--only", "decode")
    assert done.returncode == 0
    assert re.fullmatch(r" +decode of 4 tokens at 40 .*x \(.*\) +yes", done.stdout.splitlines()[-1])


def test_bench_without_a_model_is_a_usage_error(forerun):
    done = forerun("bench")
    assert (done.returncode, "MODEL" in done.stderr) == (2, True)
