import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from forerun import LLM, SamplingParams

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Runs one, and gives the picture that it saved."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "out.svg"), *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        return (tmp_path / "out.svg").read_text(encoding="utf-8")

    return run


def fetches(svg):
    return [url for url in re.findall(r"\w+://[^\"]+", svg) if not url.startswith("http://www.w3.org/")]


def test_the_picture_holds_the_answer_with_each_guess_in_the_colour_of_its_key(script, tiny_folder):
    flags = ["--raw", "--regex", "[a-z]{20}", "--seed", "1", "--draft", "self", "--draft-rows", "2"]
    svg = script("picture.py", tiny_folder, "hello", *flags, "--threads", "1")
    runs = [(x.get("class"), x.text) for x in ElementTree.fromstring(svg).findall(".//{*}text")]
    answer = LLM(tiny_folder, draft="off").generate("hello", SamplingParams(regex="[a-z]{20}", seed=1)).text
    assert answer in "".join(text for _, text in runs)
    [style] = [style for style, text in runs if text.startswith("self\xa0(")]
    assert 0 < len("".join(text for own, text in runs if own == style and text in answer)) < len(answer)
    assert not fetches(svg)
    assert str(tiny_folder.parent) not in svg


def test_a_failed_run_leaves_no_picture(script, tmp_path):
    with pytest.raises(SystemExit, match="nothing was saved"):
        script("picture.py", "model", "hello", "--no-such-flag")
    assert not (tmp_path / "out.svg").exists()


def test_the_chart_sets_forerun_against_the_best_setting_of_each_peer(script, tiny_folder, tmp_path):
    (tmp_path / "lines").write_text('{"prompt": "one"}')
    flags = ["--prompts", str(tmp_path / "lines"), "--max-tokens", "4", "--draft-rows", "1", "--threads", "1"]
    command = [sys.executable, "-m", "forerun", "bench", tiny_folder, *flags, "--json"]
    report = json.loads(subprocess.check_output(command))
    assert [row["arm"] for row in report["summaries"]] == ["off", "auto"]
    row, speeds = report["summaries"][0], {"off": 10, "auto": 30, "peer 1": 12, "peer 2": 8, "peer 3": 9}
    report["summaries"] = [row | {"arm": arm, "tokens_per_second": {"value": x}} for arm, x in speeds.items()]
    report["setting"]["arms"] |= {"peer 1": "a", "peer 2": "b", "peer 3": "c"}
    (tmp_path / "run").write_text(json.dumps(report))
    arguments = ["--panel", "tiny", tmp_path / "run", "--name", "peer 1", "one", "--name", "b", "one"]
    with pytest.raises(SystemExit, match="peer 3 has no label"):
        script("chart.py", *arguments)

    svg = script("chart.py", *arguments, "--name", "c", "two")
    *labels, heading, _ = re.findall(r"<!-- (.*) -->", svg)  # matplotlib names each text that it outlines
    assert labels == ["forerun", "forerun, draft=off", "one", "two", "30.0", "10.0", "12.0", "9.0"]
    assert heading == "tiny: 2.50x the best peer"
    assert not fetches(svg)
