import errno
import json
import os
import shutil
import signal
import sys
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import encoders
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.cli.batch import batch
from forerun.host.entry import ModelEntry
from forerun.options import Options
from forerun.server.batch.run import open_batch

FLAGS = ["--threads", 1, "--draft", "off", "--max-tokens", 6, "--seed", 1]
PARAMS = SamplingParams(max_tokens=6, seed=1)
HI = [{"role": "user", "content": "Hi"}]
FIXTURES = Path(__file__).with_name("fixtures")


class Files:
    def __init__(self, model, folder):
        self.model, self.source, self.target = model, folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        texts = [line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines]
        self.source.write_bytes(b"".join(text + b"\n" for text in texts))

    def run(self, params=PARAMS, **flags):
        flags.setdefault("options", Options(threads=1, draft="off"))
        flags.setdefault("entry", ModelEntry(Path(self.model).name, self.model))
        batch(self.model, str(self.source), str(self.target), params=params, **flags)
        return self.records()

    def records(self):
        return sorted(map(json.loads, self.target.read_bytes().splitlines()), key=lambda item: item["index"])

    def refused(self, cause, **how):
        before = self.source.read_bytes(), self.target.read_bytes()
        with pytest.raises(ForerunError, match=cause):
            self.run(**how)
        assert (self.source.read_bytes(), self.target.read_bytes()) == before


@pytest.fixture
def files(model, tmp_path):
    return Files(model, tmp_path)


def prompts(count):
    return [{"id": f"p{n}", "prompt": f"hello {n}"} for n in range(count)]


def texts(records):
    return [(record["custom_id"], record.get("text")) for record in records]


def envelope(url, **body):
    return {"custom_id": url, "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_embeddings_are_the_librarys(tmp_path):
    files = Files(str(encoders.write("bert", tmp_path / "bert")), tmp_path)
    files.write(envelope("/v1/embeddings", input=encoders.TEXTS))
    [record] = files.run()
    vectors = [x["embedding"] for x in record["response"]["body"]["data"]]
    expected = LLM(files.model, threads=1).embed(encoders.TEXTS)
    assert vectors == pytest.approx(expected / (expected**2).sum(1, keepdims=True) ** 0.5, abs=1e-6)


def test_a_named_models_system_prompt_is_used_and_one_file_never_mixes_two(files, model):
    files.write("Hi")
    [record] = files.run(entry=ModelEntry("poet", model, system="Rhyme."))
    messages = [{"role": "system", "content": "Rhyme."}, *HI]
    assert record["text"] == LLM(model, threads=1, draft="off").chat(messages, PARAMS).text
    files.refused("another model", entry=ModelEntry("poet", model))


def test_every_form_of_line_gets_the_librarys_answer(files, model):
    llm = LLM(model, threads=1, draft="off")
    chat, raw = llm.chat(HI, PARAMS).text, llm.generate([5, 6], PARAMS).text
    files.write(
        "Hi",
        {"id": 7, "prompt": "Hi"},
        {"custom_id": "7", "messages": HI},
        envelope("/v1/chat/completions", messages=HI, stream=True),
        envelope("/v1/responses", input="Hi"),
        envelope("/v1/messages", messages=HI),
        envelope("/v1/completions", prompt=[5, 6]),
        {"prompt": [5, 6]},
    )
    records = files.run()
    assert [record["text"] for record in records] == [chat] * 6 + [raw] * 2
    assert [record["custom_id"] for record in records[:4]] == [None, 7, "7", "/v1/chat/completions"]
    assert {(record["response"]["status_code"], record["error"]) for record in records} == {(200, None)}
    assert records[3]["response"]["body"]["object"] == "chat.completion"


def test_flags_are_defaults_that_a_line_overrides(files, model):
    params = SamplingParams(
        max_tokens=20, seed=1, logprobs=2, logit_bias={9: -float("inf")}, regex="[a-z]{40}"
    )
    files.write({"prompt": "Hi", "text": "a column of the data"}, {"prompt": "Hi", "max_tokens": 2})
    first, second = (record["response"]["body"] for record in files.run(params, raw=True))
    assert first["choices"][0]["text"] == LLM(model, threads=1).generate("Hi", params).text
    assert [body["usage"]["completion_tokens"] for body in (first, second)] == [20, 2]
    assert len(first["choices"][0]["logprobs"]["tokens"]) == 20


def test_a_lines_own_name_for_a_setting_overrides_the_flag(files):
    files.write({"prompt": "Hi", "guided_regex": "1{9}", "n_predict": 2})
    assert [record["text"] for record in files.run(SamplingParams(max_tokens=9, regex="a+"))] == ["11"]


def test_a_raw_prompt_has_no_limit_of_16_tokens_unless_it_is_in_openais_format(files):
    files.write("Hi", envelope("/v1/completions", prompt="Hi"))
    records = files.run(SamplingParams(regex="7{30}"), raw=True)
    assert [record["text"] for record in records] == ["7" * 30, "7" * 16]


def test_the_logprobs_flag_reaches_a_response(files):
    files.write(envelope("/v1/responses", input="Hi"))
    [record] = files.run(SamplingParams(regex="7{3}", logprobs=0))
    assert len(record["response"]["body"]["output"][0]["content"][0]["logprobs"]) == 3


def test_a_bad_line_is_an_error_record_and_the_rest_are_answered(files):
    bad = {
        b'{"prompt": ': "JSON",
        b"[1]": "one object",
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b'{"prompt": "a", "temperature": NaN}': "nan",
        b"[" * 100_000: "nest",
        b'{"prompt": "a", "temperature": -1}': "temperature",
        b'{"question": "a"}': '"prompt"',
        b'{"prompt": ""}': "empty",
        b'{"id": [], "prompt": "a"}': "string or an integer",
        b'{"id": "p0", "prompt": "again"}': '"p0" is already that of line 1',
        b'{"url": "/v1/moderations", "body": {}}': "/v1/moderations",
        b'{"url": "/v1/completions", "method": "GET", "body": {}}': "POST",
        b'{"url": "/v1/completions"}': "body",
    }
    files.write(*prompts(1), *bad, "last")
    with pytest.raises(ForerunError, match="13 of 15 requests failed"):
        files.run()
    first, *failures, last = files.records()
    assert (first["error"], last["error"]) == (None, None)
    for line, (record, cause) in enumerate(zip(failures, bad.values(), strict=True), 2):
        assert record["error"]["message"].startswith(f"line {line}: ")
        assert cause in record["error"]["message"]
        assert record["custom_id"] is None
    files.refused("13 of 15 requests failed")


def test_after_sigkill_the_same_command_loses_and_doubles_nothing(files, start, forerun):
    endless = {"id": "long", "prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
    files.write(endless, *prompts(40))
    command = ["batch", files.model, files.source, files.target, *FLAGS, "--parallel", 3]
    process = start(*command)
    while not files.target.exists() or files.target.read_bytes().count(b"\n") < 3:
        assert process.poll() is None
        time.sleep(0.01)
    with pytest.raises(ForerunError, match="another run is writing"):
        files.run()
    process.kill()
    assert process.wait() == (1 if sys.platform == "win32" else -signal.SIGKILL)

    kept = files.target.read_bytes().rpartition(b"\n")[0]
    files.write(endless | {"max_tokens": 2}, *prompts(40))
    done = forerun(*command)
    assert (done.returncode, done.stdout) == (0, "")
    assert files.target.read_bytes().startswith(kept)
    resumed = files.records()
    files.target.unlink()
    assert texts(resumed) == texts(files.run(parallel=32))
    assert len(resumed) == 41


@pytest.mark.skipif(sys.platform == "win32", reason="SIGINT cannot be sent to one process")
def test_ctrl_c_ends_the_run_quietly_and_keeps_what_is_done(files, start):
    files.write("a", *[{"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}] * 30)
    process = start("batch", files.model, files.source, files.target, *FLAGS)
    while not files.target.exists() or not files.target.read_bytes().endswith(b"\n"):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    _, *complaints = process.communicate()[1].splitlines()
    assert (process.returncode, complaints, len(files.records())) == (130, [], 1)


@pytest.mark.parametrize("torn", [slice(0), slice(1), slice(40), slice(-2), slice(-1)], ids=str)
@pytest.mark.parametrize("zeros", [0, 9])
def test_a_torn_last_line_is_run_again(files, torn, zeros):
    files.write(*prompts(3))
    whole = files.run()
    first, second, _ = files.target.read_bytes().splitlines(keepends=True)
    files.target.write_bytes(first + second[torn] + b"\0" * zeros)
    assert texts(files.run()) == texts(whole)
    assert files.target.read_bytes().startswith(first)


def test_new_and_moved_lines_resume_and_a_changed_or_lost_one_is_refused(files):
    a, b, c = prompts(3)
    files.write(a, b)
    files.run()
    files.write(a, b | {"prompt": "other"})
    files.refused("line 2 of .*in.jsonl has changed")
    files.write(a)
    files.refused('has lost the id "p1"')
    files.write(b, a, c)
    files.refused("another model or other sampling flags", params=SamplingParams(max_tokens=7, seed=1))
    assert [record["custom_id"] for record in files.run()] == ["p0", "p1", "p2"]


def test_a_mended_line_replaces_its_error_record(files):
    files.write("good", b"{bad", {"id": "x", "prompt": "a", "top_p": 7})
    with pytest.raises(ForerunError, match=r"2 of 3 requests failed \(line [23]: "):
        files.run()
    good = files.records()[0]
    files.write("good", "mended", {"id": "x", "prompt": "a"})
    records = files.run()
    assert ([record["error"] for record in records], records[0]) == ([None] * 3, good)
    assert sorted(os.listdir(files.target.parent)) == ["in.jsonl", "out.jsonl"]


def test_failures_are_tried_again_only_when_asked(files):
    files.write("hello " * 40)
    with pytest.raises(ForerunError, match="context"):
        files.run(options=Options(context=32))
    files.refused("1 of 1 requests failed")
    assert [record["error"] for record in files.run(retry_failed=True)] == [None]


def test_a_dead_engine_fails_no_request(files, monkeypatch):
    from forerun.engine.step import EngineCore

    files.write(*prompts(3))
    with monkeypatch.context() as patch:
        patch.setattr(EngineCore, "step", lambda _: 1 / 0)
        with pytest.raises(ForerunError, match="the same command goes on"):
            files.run()
    assert [record["error"] for record in files.run()] == [None] * 3


@pytest.mark.parametrize("text", [b"notes", b'{"custom_id": "p0"}\n', b"\0\0", b'{"forerun": 1\n'])
def test_a_file_that_is_not_results_is_left_alone(files, text):
    files.write(*prompts(1))
    files.target.write_bytes(text)
    files.refused("line 1 of .*out.jsonl is not a result")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_requests_cannot_be_the_results(files, link):
    files.write(*prompts(1))
    link(files.source, files.target)
    files.refused("is the file of requests")


def test_a_run_that_cannot_start_leaves_no_file(files, tmp_path):
    with pytest.raises(ForerunError, match=r"cannot read .*in\.jsonl"):
        files.run()
    files.write(b" ")
    with pytest.raises(ForerunError, match="holds no requests"):
        files.run()
    files.write(json.dumps(["a", "b"], indent=2).encode())
    with pytest.raises(ForerunError, match="JSON spread over lines"):
        files.run()
    assert not files.target.exists()
    files.target = tmp_path
    with pytest.raises(ForerunError, match="not a regular file"):
        files.run()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_saved_another_way_holds_the_same_requests(files, encoding):
    lines = ["é\u2028\x85👩", {"prompt": "b"}]
    files.write(*lines)
    clean = files.run()
    saved = "\r\n \r\n".join(json.dumps(line, ensure_ascii=False, separators=",:") for line in lines)
    files.source.write_bytes(saved.encode(encoding))
    assert files.run() == clean


def test_the_first_format_still_resumes(files):
    shutil.copy(FIXTURES / "batch-v1-in.jsonl", files.source)
    shutil.copy(FIXTURES / "batch-v1-out.jsonl", files.target)
    [stored] = files.records()
    assert [record == stored for record in files.run()] == [True, False]
    files.target.write_text(json.dumps(stored | {"forerun": {"version": 2}}) + "\n")
    files.refused("a later forerun")


def test_memory_does_not_grow_with_the_size_of_the_requests(files):
    files.write(*({"id": n, "prompt": "a" * 50_000} for n in range(200)))
    tracemalloc.start()
    with open_batch(str(files.source), str(files.target), "", False) as work:
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (work.tally.total, peak < 1_000_000) == (200, True)


def test_requests_may_come_down_a_pipe(files, forerun):
    done = forerun("batch", files.model, "-", files.target, *FLAGS, stdin=b'"a"\n"b"')
    assert (done.returncode, len(files.records())) == (0, 2)


def test_a_terminal_shows_a_bar(files, terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    files.write(*prompts(2))
    screen = terminal("batch", files.model, files.source, files.target, *FLAGS)
    assert "2/2" in screen.until("all 2 results")


def test_a_line_that_meets_a_passing_fault_is_named_and_left_for_the_next_run(files, monkeypatch):
    def refuse(*arguments, **keywords):
        raise BlockingIOError(errno.EAGAIN, "no more processes")

    files.write("plain", {"prompt": "a", "regex": "b"})
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.Popen", refuse)
        with pytest.raises(ForerunError, match=r"line 2 of .*in\.jsonl: .*no more processes.*out\.jsonl"):
            files.run()
    [kept] = files.records()
    first, second = files.run()
    assert (first, second["text"]) == (kept, "b")


@pytest.mark.parametrize("call", ["write", "fsync", "replace"])
def test_a_full_disk_names_the_file_and_the_next_run_goes_on(files, monkeypatch, call):
    real = getattr(os, call)

    def full(*arguments):
        if call == "write":
            real(arguments[0], arguments[1][:50])
        raise OSError(errno.ENOSPC, "No space left on device")

    files.write("good", *[b"{bad"] * (call == "replace"))
    with suppress(ForerunError):
        files.run()
    before = files.target.read_bytes()
    files.write("good", "new")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, full)
        with pytest.raises(ForerunError, match=r"cannot write .*out\.jsonl: No space left"):
            files.run()
    assert call == "fsync" or files.target.read_bytes() == before
    assert [record["error"] for record in files.run()] == [None, None]


def test_half_an_emoji_is_replaced_and_its_line_resumes(files):
    files.write("a\ud83c", "a\ufffd")
    first, second = records = files.run()
    assert first["text"] == second["text"]
    assert files.run() == records


def test_the_flags_schema_is_strict_and_a_lines_own_is_eased(files):
    unique = {"type": "array", "uniqueItems": True}
    files.write("Hi", {"prompt": "Hi", "json_schema": unique})
    with pytest.raises(ForerunError, match="1 of 2 requests failed"):
        files.run(SamplingParams(max_tokens=1, json_schema=unique))
    assert [record["response"]["status_code"] for record in files.records()] == [400, 200]
