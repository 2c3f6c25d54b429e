"""Pictures in `run`, in the terminal's chat and its files, and in `batch`."""

import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image
from vision import drawn, seeing_folder

from forerun import LLM, SamplingParams
from forerun.cli.chat_state import ChatState
from forerun.cli.repl import Repl
from forerun.cli.speaker import Speaker

PARAMS = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
FLAGS = ["--temperature", 0, "--max-tokens", 3, "--logprobs", 0, "--threads", 1, "--draft", "off"]
START = ChatState(system=None, messages=(), params=PARAMS, thinking=None, thinking_budget=None)
VERSION_2 = Path(__file__).with_name("saved_chat_v2.json")


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return seeing_folder(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def llm(seeing):
    with LLM(seeing, threads=1, draft="off") as loaded:
        yield loaded


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [Path("one.png"), Path("my two.png")]
    for seed, path in enumerate(paths):
        drawn(seed).save(path)
    return paths


@pytest.fixture
def chat(llm, capsys, monkeypatch):
    def hold(*lines, llm=llm):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        Repl("tiny", Speaker(llm._engine, True, False), llm._chat, START).run()
        out, err = capsys.readouterr()
        return [bits(json.loads(line)["logprobs"]) for line in out.splitlines()], err

    return hold


def bits(logprobs):
    return [x["logprob"] for x in logprobs]


def wanted(llm, *messages):
    roles = ("user", "assistant")
    output = llm.chat([{"role": roles[n % 2], "content": x} for n, x in enumerate(messages)], PARAMS)
    return [x.logprob for x in output.logprobs]


def test_run_shows_each_image_before_the_prompt(forerun, seeing, llm, files):
    done = forerun("run", seeing, "So?", "--image", files[0], "--image", files[1], "--json", *FLAGS)
    assert bits(json.loads(done.stdout)["logprobs"]) == wanted(llm, [*files, "So?"])


def test_run_refuses_a_bad_image_before_it_loads_a_model(forerun, files):
    files[0].write_bytes(b"\0\0\0\x18ftypheic")
    done = forerun("run", "./no-model", "So?", "--image", files[0])
    assert (done.returncode, "one.png is in the HEIC format" in done.stderr) == (1, True)


def test_a_chat_keeps_its_pictures_when_it_is_saved_and_their_files_are_gone(chat, llm, files):
    lines = ["/image one.png", "/image", r"/image my\ two.png", "/image none.png", "So?", "/save a", "Why?"]
    (first, second), notes = chat(*lines)
    assert first == wanted(llm, [files[1], "So?"])
    assert "cannot read none.png" in notes
    files[1].unlink()
    [again], notes = chat("/load a", "Why?")
    assert again == second
    assert "user: [picture] So?" in notes
    chat("Hi", "/save b")
    assert [json.loads(Path(name).read_text())["version"] for name in "ab"] == [2, 1]


def test_a_chat_of_version_2_opens(chat, llm):
    [answer], _ = chat(f"/load {VERSION_2}", "Why?")
    assert answer == wanted(llm, [Image.new("RGB", (3, 2), "red"), "Which colour is this?"], "Red.", "Why?")


def test_a_saved_chat_names_no_file_and_needs_a_model_that_sees(chat, files, folder):
    saved = json.loads(VERSION_2.read_text())
    saved["messages"][0]["content"][0]["image_url"]["url"] = "one.png"
    Path("a").write_text(json.dumps(saved))
    assert "picture 1 is not base64, and no path is read" in chat("/load a")[1]
    with LLM(folder, threads=1, draft="off", context=64) as blind:
        answers, notes = chat(f"/load {VERSION_2}", "/image one.png", "Hi", llm=blind)
    assert (len(answers), notes.count("reads no pictures")) == (1, 2)


def test_batch_takes_base64_in_a_long_line_and_no_path(forerun, seeing, llm, files):
    padded = base64.b64encode(files[0].read_bytes() + bytes(7 << 20)).decode()
    parts = [{"type": "image_url", "image_url": {"url": x}} for x in (f"data:;base64,{padded}", "one.png")]
    lines = [json.dumps({"messages": [{"role": "user", "content": [x, "So?"]}]}) for x in parts]
    Path("in.jsonl").write_text("\n".join(lines))
    forerun("batch", seeing, "in.jsonl", "out.jsonl", "--parallel", 1, *FLAGS)
    good, bad = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert bits(good["response"]["body"]["choices"][0]["logprobs"]["content"]) == wanted(
        llm, [files[0], "So?"]
    )
    assert "line 2: picture 1 is not base64" in bad["error"]["message"]
