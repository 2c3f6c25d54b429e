import json
import sys

import numpy as np
import pytest
from engine.rig import core_of

from forerun import LLM
from forerun.cli import _dispatch
from forerun.measure.mesh.costs import Phases
from forerun.measure.mesh.stage import plant_facts
from forerun.measure.passage import PASSAGE
from forerun.measure.quality.scoring import plain_tokens

GUESSING = "--attention-speculation 0.8 --attention-window 16"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(PASSAGE)
    return tmp_path / "text"


@pytest.fixture
def command(tiny_folder, capsys):
    def call(name, flags, status=0):
        assert _dispatch([name, str(tiny_folder), "--threads", "1", *flags.split()]) == status
        printed = capsys.readouterr()
        return printed.err.splitlines()[-1] if status else printed.out

    return call


def test_the_sweep_gives_what_eval_gives_at_each_depth_from_one_prefill(command, text):
    flags = f"--mesh all --text {text} --depth 150,320 --windows 16,32 --tolerances 0,0.8,1e9 --facts 0"
    report = json.loads(command("bench", f"{flags} --scored-tokens 6 --decode-tokens 6 --rounds 1 --json"))
    found = {(x["depth"], x["window"], x["tolerance"]): x for x in report["quality"]}
    assert len(found) == 12
    for depth, speeds in zip((150, 320), report["speeds"], strict=True):
        none, some, every = (found[depth, 16, tolerance] for tolerance in (0, 0.8, 1e9))
        assert (none["hit_rate"], none["kl"]["value"], every["hit_rate"]) == (0, 0, 1)
        assert [x["hit_rate"] for x in speeds["meshes"]] == pytest.approx([0, some["hit_rate"], 1])
        # eval also scores the prompt's last row, which is exact.
        scored = f"--text {text} --depth {depth} --tokens {depth + 7} --baseline attention_speculation=null"
        other = json.loads(command("eval", f"{scored} {GUESSING} --devices cpu,cpu --json"))["text"]
        assert other["attention_hit_rates"] == some["hit_rates"]
        assert 7 * other["likelihood"]["divergence"]["kl"]["value"] == pytest.approx(6 * some["kl"]["value"])
    assert {x["depth"] for x in report["projections"]} == {320, 32768, 131072}


def test_the_tables_the_plot_and_the_trace(command, text, tmp_path):
    flags = f"--mesh all --text {text} --depth 400 --windows 16 --tolerances 1e9 --facts 1 --scored-tokens 2"
    files = f"--plot {tmp_path}/a.svg --trace {tmp_path}/a.json"
    shown = command("bench", f"{flags} --decode-tokens 2 --rounds 1 {files}")
    for words in ["facts found", "0 of 1", "mesh, tolerance 0 ", "share of gain", "Projection, not measured"]:
        assert words in shown
    assert "top-1 agreement" in (tmp_path / "a.svg").read_text()
    events = json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    sums = [(x["args"]["step"], x["tid"], x["args"]["layer"]) for x in events if "(exact)" in x["name"]]
    assert sums == [(0, 0, 0), (0, 1, 1), (1, 0, 0), (1, 1, 1)]


def test_bench_goes_deep_enough_to_guess_and_traces_the_engine(command, tmp_path):
    shown = command("bench", f"{GUESSING} --rounds 1 --decode-tokens 3 --only decode --trace {tmp_path}/t")
    assert "at a depth of 256" in shown
    assert "attention hits" in shown
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    spans = {(x["args"]["step"], x["tid"]) for x in events if x["ph"] == "X"}
    assert spans == {(step, device) for step in range(3) for device in (0, 1)}


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("bench", "--mesh all", "--text"),
        ("bench", "--facts 2", "without --mesh"),
        ("bench", "--trace t", "add --attention-speculation"),
        ("bench", f"{GUESSING} --trace t --devices cpu", "leave out --devices"),
        ("bench", f"{GUESSING} --trace t --prompts builtin", "--trace has no effect with --prompts"),
        ("bench", f"{GUESSING} --trace t --only first-token", "--trace has no effect with --only"),
        ("bench", f"{GUESSING} --only rows", "with --attention-speculation, --only takes"),
        ("bench", f"{GUESSING} --depth 20", "exact below 32"),
        ("bench", f"{GUESSING} --ab scan-once", "leave out --attention-speculation"),
        ("bench", "--mesh speed --text TEXT --plot a.png", "--plot has no effect"),
        ("bench", "--mesh all --text TEXT --windows x", "takes numbers"),
        ("bench", "--mesh all --text TEXT", "give a longer text"),
        ("bench", "--mesh all --text TEXT --depth 100 --windows 16", "no room for 4 facts"),
        ("bench", "--mesh speed --text TEXT --trace TEXT/t", "give --trace another file"),
        ("bench", "--gpu report.md", "--threads has no effect with --gpu"),
        ("tune", GUESSING, "no effect on tune"),
        ("run", "hello --devices cpu,cpu", "set attention_speculation"),
        ("run", f"hello {GUESSING} --device reference", "set devices=cpu"),
        ("run", f"hello {GUESSING} --devices torchrun", "RANK is not set"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(command, text, name, flags, cause):
    assert cause in command(name, flags.replace("TEXT", str(text)), status=1)


@pytest.mark.parametrize(
    ("name", "flags", "draft"),
    [
        ("bench", "--prompts builtin --drafters lookup+head --drafters lookup", ["head", "lookup"]),
        ("eval", "--references any --draft head", ["head"]),
        ("eval", "--draft head", "off"),
    ],
)
def test_rank_1_loads_the_drafts_that_rank_0_will(command, monkeypatch, name, flags, draft):
    """A head changes the plan that both replay."""
    monkeypatch.setattr("forerun.mesh.transport.own_rank", lambda: 1)
    monkeypatch.setattr(
        "forerun.engine.Engine.__init__", lambda self, model, options: sys.exit([options.draft])
    )
    with pytest.raises(SystemExit) as end:
        command(name, f"{GUESSING} --devices torchrun {flags}")
    assert end.value.code == [draft]


def test_facts_lie_where_no_guess_sees_them(llm):
    tokenizer = llm._engine.tokenizer
    tokens, facts = plant_facts(tokenizer, plain_tokens(tokenizer, PASSAGE * 2), [900, 1800], 3, 128, 50)
    assert len({tuple(x.question) for x in facts}) == len({tuple(x.answer) for x in facts}) == 6
    for fact in facts:
        [at] = [i for i in range(len(tokens)) if tokens[i : i + len(fact.answer)] == fact.answer]
        assert (128 if fact.depth == 900 else 950) < at < fact.depth - 128 - 64 - len(fact.answer)


def test_a_hit_hides_the_shorter_of_exact_attention_and_the_rest():
    ops = Phases(*np.array([[1.0, 1], [10, 4], [6, 8], [2, 2]]))
    assert ops.alone() == 32
    assert [ops.meshed(np.array(rates)) for rates in ([0, 0], [1, 0], [1, 0.5])] == [34, 28, 26]
    assert ops.scaled(depth=2, speed=2).meshed(1, link=1) == (3 + 20 + 3 + 8) / 2 + 2


def test_two_caches_halve_the_pages_of_a_budget(tiny_folder):
    one, two = (
        core_of(LLM(tiny_folder, threads=1, memory="1GB", attention_speculation=0.1, devices=devices)).runner
        for devices in ("cpu", "cpu,cpu")
    )
    assert 0.49 < two.cache.pool.limit / one.cache.pool.limit <= 0.5
