import json

import pytest
import tiny

from forerun.measure.quality.evaluate import evaluate
from forerun.measure.settings import EvalSettings
from forerun.options import Options

EXAMPLES = [
    {"prompt": "What is the capital of France?", "reference": "The capital of France is Paris."},
    {
        "prompt": "Summarise in one sentence: The old stone bridge will be closed to cars until May, because "
        "two of its five arches are sinking. People on foot may still cross it, and a bus will run by the "
        "ring road every twenty minutes.",
        "reference": "The old stone bridge is closed to cars until May because its arches are sinking.",
    },
]


@pytest.mark.parametrize(("weights", "kv"), [("bf16", "f16"), ("q8", "q8")])
def test_both_compute_layouts_give_the_same_text_and_so_the_same_rouge(weights, kv, tmp_path):
    (tmp_path / "lines").write_text("\n".join(map(json.dumps, EXAMPLES)))
    result = evaluate(
        tiny.REAL,
        Options(weights=weights, kv=kv, compute_layout="0123", draft="off", threads=1),
        EvalSettings(baseline=["compute_layout=0213"], references=str(tmp_path / "lines"), max_tokens=20),
    )
    assert result.baseline.options == result.candidate.options | {"compute_layout": "0213"}
    assert result.rouge.same_text == len(EXAMPLES)
    assert result.rouge.candidate == result.rouge.baseline
    assert result.rouge.candidate.scores["rougeL"].value > 0.5
