import json
import re
import sys

import pytest
import tiny

from forerun import ForerunError
from forerun.engine.results import Output, Stats
from forerun.measure.quality.diary import diary
from forerun.measure.quality.evaluate import evaluate, read_prose
from forerun.measure.quality.retrieval import plant, retrieve
from forerun.measure.quality.rouge import Scorer, read_examples
from forerun.measure.quality.sides import baseline_changes
from forerun.measure.settings import EvalSettings
from forerun.options import Options


def run(model, options=None, **settings):
    options = Options(**{"threads": 1, "draft": "off"} | (options or {}))
    return evaluate(str(model), options, EvalSettings(**settings))


def write_lines(path, *entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return str(path)


def spelled(tokenizer, tokens):
    return b"".join(map(tokenizer.token_bytes, tokens)).decode()


def test_coarser_weights_lie_farther_from_the_default_baseline(tiny_folder):
    q8, q4 = (run(tiny_folder, {"weights": weights}, tokens=200) for weights in ("q8", "q4"))
    assert (q4.baseline.options["weights"], q4.baseline.kv, q4.text.likelihood.tokens) == ("bf16", "f16", 199)
    near, far = q8.text.likelihood.divergence, q4.text.likelihood.divergence
    assert 0 < 10 * near.kl.value < far.kl.value < far.kl_p99 <= far.kl_max
    assert near.baseline_perplexity == far.baseline_perplexity


def test_a_candidate_with_nothing_approximate_has_no_default_baseline(tiny_folder, tmp_path):
    result = run(tiny.write_gguf(tiny_folder, tmp_path / "tiny.gguf"), tokens=20)
    assert result.baseline is result.text.likelihood.divergence is None


def test_options_that_keep_the_bits_show_no_divergence_at_all(tiny_folder):
    result = run(tiny_folder, {"context": 100}, tokens=250, baseline=["prefill-chunk=7, threads=2"])
    apart = result.text.likelihood.divergence
    assert (result.text.windows, result.text.likelihood.tokens) == (3, 249)
    assert (apart.kl_max, apart.top1_agreement.value, apart.perplexity_ratio.value) == (0, 1, 1)


def test_another_model_is_a_baseline_if_its_tokenizer_is_the_same(tiny_folder, kin_folder, tmp_path):
    result = run(tiny_folder, tokens=50, baseline=[f"model={kin_folder}"])
    assert result.text.likelihood.divergence.kl.value > 0.01
    other = tiny.write_folder(tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text(encoding="utf-8").replace("endoftext", "end"), encoding="utf-8")
    with pytest.raises(ForerunError, match="different tokenizers"):
        run(tiny_folder, baseline=[f"model={other.parent}"])


def test_a_baselines_values_take_their_options_types():
    given = ['model=a,b.gguf,context=64,chat-template-kwargs={"a": 1, "b": 2}', "draft=lookup+self"]
    assert baseline_changes(given) == {
        "model": "a,b.gguf",
        "context": 64,
        "chat_template_kwargs": {"a": 1, "b": 2},
        "draft": ["lookup", "self"],
    }


def test_a_control_token_that_the_text_spells_stays_text(tiny_folder, tmp_path):
    (tmp_path / "text").write_text("a<|im_end|>")
    assert run(tiny_folder, text=str(tmp_path / "text")).text.likelihood.tokens > 5


def test_the_builtin_text_does_not_repeat_itself():
    words = read_prose("builtin").split()
    runs = [tuple(words[i : i + 6]) for i in range(len(words) - 5)]
    assert len(set(runs)) == len(runs) > 1400


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"baseline": ["kv"]}, "takes pairs"),
        ({"baseline": ["wieghts=q8"]}, "--baseline: .* did you mean 'weights'"),
        ({"baseline": ["threads=many"]}, "--baseline: threads must be an integer"),
        ({"text": "no-such-file"}, "cannot read no-such-file"),
        ({"tokens": 10, "depth": 10}, "the text has 10 tokens"),
        ({"depth": 1024}, "the context holds 1024"),
        ({"retrieval": [1020]}, "1014 or fewer"),
        ({"retrieval": [20]}, "raise --retrieval"),
        ({"retrieval": [0]}, "retrieval must be"),
        ({"retrieval": [500], "stepwise": True}, "--stepwise has no effect without --text"),
        ({"places": 3}, "--places has no effect"),
    ],
)
def test_a_mistake_names_its_cause(tiny_folder, settings, cause):
    with pytest.raises(ForerunError, match=cause):
        run(tiny_folder, **settings)


def test_rouge_counts_shared_words_in_any_script():
    scorer = Scorer()
    scores = scorer.score("The cats sat down.", ["nothing alike", "the cat lay down"])
    assert scores == pytest.approx({"rouge1": 3 / 4, "rouge2": 1 / 3, "rougeL": 3 / 4, "rougeLsum": 3 / 4})
    assert scorer.score("Καλή μέρα", ["καλή νύχτα"])["rouge1"] == 0.5
    assert scorer.score("你好", ["你们"])["rouge1"] == 0.5


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("caf\u00e9 noir", "cafe\u0301 noir"),
        ("final offices", "\ufb01nal o\ufb03ce"),
        ("Room 12", "\uff32oom \uff11\uff12"),
        ("\u30ac\u30b9", "\uff76\uff9e\uff7d"),
        ("STRASSE 1", "Stra\u00dfe 1"),
        ("Acme glue", "Acme\u2122 glue"),
    ],
)
def test_rouge_ignores_how_a_letter_is_encoded(answer, reference):
    scorer = Scorer()
    assert {*scorer.score(answer, [reference]).values(), *scorer.score(reference, [answer]).values()} == {1}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_may_end_as_on_any_system(tmp_path, end):
    file, line = tmp_path / "file", '{"prompt": "a\\r", "reference": "b"}'
    file.write_bytes(end.join([line, "", line]).encode())
    assert read_prose(str(file)) == f"{line}\n\n{line}"
    assert [(x.prompt.line, x.prompt.text) for x in read_examples(str(file))] == [(1, "a\r"), (3, "a\r")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [('{"prompt" "a"}', "Expecting ':' delimiter at column 11"), ('{"prompt": "a', "starting at column 12")],
)
def test_bad_json_is_placed_by_the_files_line_and_its_column(tmp_path, line, cause):
    (tmp_path / "file").write_text("\n" + line)
    with pytest.raises(ForerunError, match=f"^line 2 of .* is not valid JSON: .*{cause}$"):
        read_examples(str(tmp_path / "file"))


def test_answers_are_scored_and_compared(reciting, tiny_folder, tmp_path):
    reciting("\nhello the<|im_end|>")
    file = write_lines(
        tmp_path / "references.jsonl",
        {"prompt": "a", "reference": "hello the"},
        {"prompt": "b", "references": ["hello you"]},
        {"turns": ["c", "d"], "reference": ["no", "hello the"]},
    )
    same, other = (
        run(tmp_path / "reciting", references=file, max_tokens=8, baseline=[baseline])
        for baseline in ("weights=bf16", f"model={tiny_folder}")
    )
    assert [answer.scores["rouge1"] for answer in same.rouge.candidate.answers] == [1, 0.5, 0]
    assert (same.rouge.candidate.scores["rouge1"].value, same.text) == (0.5, None)
    assert (same.rouge.same_text, other.rouge.same_text) == (3, 0)


@pytest.mark.parametrize("reference", [None, "", [], ["a", 1], 7])
def test_a_line_without_a_reference_is_named(tmp_path, reference):
    entries = {"prompt": "a", "reference": "b"}, {"prompt": "a", "reference": reference}
    with pytest.raises(ForerunError, match=r"line 2 of .* has no reference"):
        read_examples(write_lines(tmp_path / "file", *entries))


def test_a_missing_rouge_package_is_named_before_the_model_loads(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rouge_score", None)
    with pytest.raises(ForerunError, match=r'pip install "\.\[eval\]"'):
        run("none.gguf", references=write_lines(tmp_path / "file", {"prompt": "a", "reference": "b"}))


def test_facts_are_planted_from_start_to_end_in_prompts_of_the_length_asked_for(engine):
    tokenizer = engine.tokenizer
    needles = plant(tokenizer, diary(tokenizer, 3000), 3000, 4)
    assert [needle.position for needle in needles] == pytest.approx([0, 950, 1900, 2850], abs=60)
    assert len({needle.number for needle in needles}) == 4
    for needle in needles:
        assert len(needle.prompt) == 3000
        assert spelled(tokenizer, needle.prompt).count(needle.number) == 1
        assert needle.number in spelled(tokenizer, needle.prompt[needle.position :][:50])
    with pytest.raises(ForerunError, match="the text has 100 tokens"):
        plant(tokenizer, [5] * 100, 3000, 4)


def test_a_reader_that_sees_only_the_end_finds_only_the_last_fact(engine):
    tokenizer = engine.tokenizer

    class Reader:
        def generate(self, prompt, params):
            text = " ".join(re.findall(r"\d{5}", spelled(tokenizer, prompt[-300:])))
            rest = {"seed": 0, "logprobs": None, "guessed_by": [], "stats": Stats()}
            return Output(text=text, token_ids=[], finish_reason="stop", **rest)

    needles = plant(tokenizer, diary(tokenizer, 900), 900, 3)
    results = retrieve({"candidate": Reader(), "baseline": engine}, needles, lambda text: None)
    assert [(x.candidate.found, x.baseline.found) for x in results] == [(False, False)] * 2 + [(True, False)]


def test_a_coarser_cache_lies_farther_from_f16_in_chunks_and_step_by_step_alike(tmp_path):
    folder = tiny.write_folder(tmp_path, head_dim=32)
    q8, q4, stepped = (
        run(folder, {"kv": kv}, tokens=100, depth=40, stepwise=stepwise, baseline=["kv=f16"]).text.likelihood
        for kv, stepwise in (("q8", False), ("q4", False), ("q4", True))
    )
    assert 0 < q8.divergence.kl.value < q4.divergence.kl.value
    assert stepped == q4
