import json
from dataclasses import replace

import pytest

from forerun.measure.gate.record import read_record, write_record


def test_a_saved_record_passes_and_one_with_another_token_fails(forerun, model, tmp_path):
    path = tmp_path / "record.json"
    done = forerun("bench", model, "--save", path, "--depth", 70, "--max-tokens", 8, "--threads", 1)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, f"passed; saved {path}")

    done = forerun("bench", model, "--gate", path, "--threads", 2)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "passed")
    assert "The baseline's machine differs" in done.stdout

    record = read_record(path)
    record.answers[1][0] = replace(record.answers[1][0], id=0)
    write_record(path, record)
    done = forerun("bench", model, "--gate", path, "--threads", 1, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], report["changed"]) == (1, False, "results")
    assert report["arms"]["off x4"]["results"]["first"]["question"] == 2
    assert "results differ, first in off x1, question 2, token 1: token: " in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gate", "none.json"], "cannot read none.json"),
        (["--save", "none/record.json"], "cannot write none/record.json"),
        (["--bound", "0.1"], "--bound needs a record"),
        (["--gate", "none.json", "--bound", "nan"], "bound must be a number"),
        (["--gate", "none.json", "--max-tokens", "9"], "--max-tokens has no effect with --gate"),
        (["--save", "none.json", "--peer", "llama.cpp"], "--peer has no effect with --save"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_opened(forerun, flags, cause):
    done = forerun("bench", "none.gguf", *flags)
    assert done.returncode == 1
    assert cause in done.stderr
