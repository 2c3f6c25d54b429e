"""lm-evaluation-harness scores the server as it scores transformers."""

import pytest
import tiny
from huggingface_hub import snapshot_download

from forerun import LLM

QUESTIONS = [
    ("The capital of Italy is", ["Rome", "Oslo", "a kind of cheese"]),
    ("The United States of", ["America", "Europe", "thunder"]),
    ("Water freezes into", ["ice", "wool", "crème brûlée"]),
    ("The day after Monday is", ["Tuesday", "Sunday", "October"]),
    ("17 times 23 is", ["391", "17", "100"]),
    ("The ninth letter of the word photosynthesis is", ["t", "a", "the letter p"]),
]
KINDS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{question}} {{choices[0]}}."},
    "generate_until": {
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 3, "do_sample": False},
    },
}


def evaluate(model, **arguments):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = datasets.Dataset.from_list([{"question": text, "choices": choices} for text, choices in QUESTIONS])
    shared = {"custom_dataset": lambda **_: {"test": rows}, "test_split": "test", "doc_to_text": "question"}
    tasks = [shared | {"task": kind, "output_type": kind} | own for kind, own in KINDS.items()]
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(
        model, arguments, tasks, batch_size=6, device="cpu", task_manager=manager, bootstrap_iters=0
    )


@pytest.mark.slow
def test_local_completions_scores_a_task_as_the_hf_model_does(serve, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    server = serve(LLM(tiny.REAL, weights="bf16", threads=1, draft="lookup", draft_rows=2))
    folder = snapshot_download(tiny.REAL, allow_patterns=["config.json"], local_files_only=True)
    ours = evaluate(
        "local-completions",
        base_url=f"{server.url}/v1/completions",
        tokenizer=folder,
        tokenizer_backend="huggingface",
    )
    theirs = evaluate("hf", pretrained=folder, dtype="float32")

    def answers(run, kind):
        return [answer for sample in run["samples"][kind] for answer in sample["filtered_resps"]]

    assert ours["results"]["multiple_choice"] == theirs["results"]["multiple_choice"]
    bits = [run["results"]["loglikelihood_rolling"]["bits_per_byte,none"] for run in (ours, theirs)]
    assert bits[0] == pytest.approx(bits[1], rel=1e-3)
    assert 0.5 < ours["results"]["multiple_choice"]["acc,none"] < 1
    assert {greedy for _, greedy in answers(ours, "multiple_choice")} == {False, True}
    assert answers(ours, "generate_until") == answers(theirs, "generate_until")
    for got, wanted in zip(*(answers(run, "multiple_choice") for run in (ours, theirs)), strict=True):
        assert got == (pytest.approx(wanted[0], abs=0.02), wanted[1])
