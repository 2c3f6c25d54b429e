import json
import os
import re
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import tiny

from forerun import LLM, ForerunError, SamplingParams
from forerun.cli.prompt_text import PromptText

FLAGS = ["--seed", 5, "--max-tokens", 12, "--ignore-eos", "--logprobs", 0]
PARAMS = SamplingParams(seed=5, max_tokens=12, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, draft="off")


def user(text):
    return {"role": "user", "content": text}


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def same(result, output):
    """Log-probabilities differ for any change of prompt, where a tiny model's tokens may not."""
    return [entry["logprob"] for entry in result["logprobs"]] == [x.logprob for x in output.logprobs]


def only(llm, *texts):
    """Flags under which the model says nothing but these one-byte texts."""
    tokens = [llm._engine.tokenizer.encode(text) for text in texts]
    return ["--logit-bias", json.dumps({token: 1000 for [token] in tokens})]


def test_the_answer_goes_to_standard_output_and_statistics_to_standard_error(forerun, model, llm):
    done = forerun("run", model, "hello", "--draft", "off", *FLAGS)
    assert done.stdout.removesuffix("\n") == llm.chat([user("hello")], PARAMS).text.removesuffix("\n")
    notice, closing = done.stderr.splitlines()
    assert "weights in q8" in notice
    assert re.fullmatch(r"prompt: \d+ tokens, .*/s \| answer: 12 tokens, .*--max-tokens \| seed: 5", closing)


def test_a_drawn_seed_is_reported_and_repeats_the_answer(forerun, model):
    first = forerun("run", model, "hello", "--max-tokens", 20)
    seed = first.stderr.split()[-1]
    assert forerun("run", model, "hello", "--max-tokens", 20, "--seed", seed).stdout == first.stdout


def test_json_holds_the_whole_result_of_a_chat_with_a_system_message(forerun, model, llm):
    result = strict(forerun("run", model, "hello", "--system", "be brief", "--json", *FLAGS).stdout)
    output = llm.chat([{"role": "system", "content": "be brief"}, user("hello")], PARAMS)
    assert same(result, output)
    assert (result["text"], result["token_ids"], result["seed"]) == (output.text, output.token_ids, 5)
    assert result["stats"]["prompt_tokens"] == output.stats.prompt_tokens


def test_raw_input_is_continued_as_it_is(forerun, model, llm):
    done = forerun("run", model, "-", "--raw", "--json", *FLAGS, stdin=b"hello\n")
    assert same(strict(done.stdout), llm.generate("hello\n", PARAMS))


def test_a_model_without_a_template_runs_raw_and_says_so(forerun, folder, llm, tmp_path):
    bare = tiny.write_gguf(folder, tmp_path / "bare.gguf", metadata={"tokenizer.chat_template": None})
    done = forerun("run", bare, "hello", "--json", *FLAGS)
    assert "no chat template" in done.stderr
    assert same(strict(done.stdout), llm.generate("hello", PARAMS))
    assert "--system needs a chat template" in forerun("run", bare, "hello", "--system", "x").stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input_is_read_as_the_clean_file_is(forerun, model, llm, encoding):
    done = forerun("run", model, "--json", *FLAGS, stdin="café\r\nhello\r\n".encode(encoding))
    assert same(strict(done.stdout), llm.chat([user("café\nhello")], PARAMS))


@pytest.mark.parametrize(("data", "cause"), [(b"caf\xe9 noir", "not valid UTF-8"), (b"GGUF\3\0\0", "binary")])
def test_standard_input_that_is_not_text_is_refused(forerun, model, data, cause):
    done = forerun("run", model, stdin=data)
    assert done.returncode == 1
    assert cause in done.stderr


def test_a_prompt_longer_than_the_context_gets_both_numbers(forerun, model):
    done = forerun("run", model, "1" * 50, "--raw", "--context", 20)
    assert done.returncode == 1
    assert re.search("50 tokens.* 20", done.stderr.splitlines()[-1])


def test_an_answer_of_no_tokens_still_has_its_closing_line(forerun, model):
    done = forerun("run", model, "hello", "--max-tokens", 0)
    assert (done.returncode, done.stdout) == (0, "")
    assert "answer: 0 tokens" in done.stderr


def test_an_output_encoding_that_lacks_a_character_replaces_it(forerun, model, llm):
    done = forerun("run", model, "hi", "--max-tokens", 2, *only(llm, "é"), env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (0, "??\n")


def test_escapes_reach_a_pipe_but_not_a_terminal(forerun, terminal, model, llm):
    arguments = ["run", model, "hi", "--max-tokens", 2, *only(llm, "\x1b")]
    assert forerun(*arguments).stdout == "\x1b\x1b\n"
    assert terminal(*arguments, stderr=subprocess.DEVNULL).until("\r\n") == r"\x1b\x1b"


def test_a_chat_remembers_its_turns_until_it_is_cleared(terminal, model, llm):
    chat = terminal("run", model, "--json", *FLAGS, stdout=subprocess.PIPE)
    chat.type("one\n\ntwo\n/clear\nthree\n\x04")
    chat.until("Ctrl-D")
    first, second, third = map(strict, chat.process.stdout)
    assert chat.process.wait() == 0
    assert same(
        second, llm.chat([user("one"), {"role": "assistant", "content": first["text"]}, user("two")], PARAMS)
    )
    assert second["stats"]["cached_tokens"] > 0
    assert same(third, llm.chat([user("three")], PARAMS))


def test_ctrl_c_in_a_chat_ends_only_the_answer(terminal, model, llm):
    chat = terminal("run", model, *only(llm, "z"))
    for _ in range(2):
        chat.until("> ")
        chat.type("hello\n")
        chat.until("zzz")
        chat.process.send_signal(signal.SIGINT)
        chat.until("interrupted")
    chat.until("> ")
    chat.type("\x04")
    assert chat.process.wait() == 0


def test_a_chat_survives_a_message_that_is_too_long(terminal, model):
    chat = terminal("run", model, "--context", 40, "--max-tokens", 2)
    chat.until("> ")
    chat.type("1" * 50 + "\n")
    chat.until("start over with /clear")
    chat.until("> ")
    chat.type("hi\n")
    chat.until("seed:")


def test_colour_marks_guessed_tokens_and_the_closing_line_counts_them(forerun, model, llm):
    drafting = ["--draft", "lookup", "--draft", "recycle", "--draft-rows", 2]
    done = forerun("run", model, "hi", "--color", "--max-tokens", 12, *drafting, *only(llm, "\x1b"))
    guessed = re.findall(r"\x1b\[3[23]m\\x1b\x1b\[0m", done.stdout)
    assert re.sub(r"\x1b\[\d+m", "", done.stdout) == r"\x1b" * 12 + "\n"
    *_, legend, closing = done.stderr.splitlines()
    assert legend.startswith(f"not guessed (plain): {12 - len(guessed)} | ")
    assert re.search(
        rf"drafted \d+, accepted {len(guessed)} \(\d+%\), [\d.]+ tokens a step \| draft .* s, target", closing
    )


def test_files_and_standard_input_follow_the_prompt(forerun, model, llm, tmp_path):
    first, second = tmp_path / "a.txt", tmp_path / "b.txt"
    first.write_text("é\n" * 3000, encoding="utf-16", newline="\r\n")
    second.write_text("two\n")
    files = ["--file", first, "--file", second]
    done = forerun("run", model, "Sum up.", "-", *files, "--json", *FLAGS, stdin=b"three\n")
    text = f"Sum up.\n\n{first}:\n" + "é\n" * 3000 + f"\n{second}:\ntwo\n\nthree"
    assert same(strict(done.stdout), llm.chat([user(text)], PARAMS))
    assert "not read" not in done.stderr


def test_piped_text_without_a_dash_is_left_unread_with_a_warning(start, model, llm):
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as left, open(writing, "wb", 0) as feed:
        feed.write(b"for the next command")  # and the pipe stays open
        out, err = start("run", model, "hello", "--json", *FLAGS, stdin=left).communicate()
        assert left.read(100) == b"for the next command"
    assert same(strict(out), llm.chat([user("hello")], PARAMS))
    assert err.decode().count("end the command with -") == 1


def test_only_text_that_waits_is_warned_of(monkeypatch, capsys, tmp_path):
    def warns(descriptor):
        with open(descriptor) as stream:
            monkeypatch.setattr("sys.stdin", stream)
            assert PromptText("hi", [], False).read(raw=False) == "hi"
        return "not read" in capsys.readouterr().err

    (tmp_path / "full").write_text("text")
    (tmp_path / "empty").touch()
    (idle, feed), (screen, side) = os.pipe(), os.openpty()
    os.write(screen, b"typed ahead\n")
    inputs = [tmp_path / "full", tmp_path / "empty", os.devnull, idle, side]
    assert list(map(warns, inputs)) == [True, False, False, False, False]
    os.close(feed)
    os.close(screen)


def test_a_file_alone_is_the_prompt_and_a_bad_one_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("words\n")
    Path("latin").write_bytes(b"caf\xe9 noir")
    Path("empty").touch()
    with open("weights", "wb") as file:
        file.write(b"GGUF")
        file.truncate(1 << 36)
    assert [PromptText(None, [Path("text")], False).read(raw) for raw in (False, True)] == [
        "words",
        "words\n",
    ]
    causes = {
        "latin": "latin is not valid UTF-8",
        "weights": "weights holds binary",
        "empty": "prompt is empty",
    }
    for name, cause in (causes | {"none": "cannot read none: No such", ".": "Is a directory"}).items():
        with pytest.raises(ForerunError, match=cause):
            PromptText(None, [Path(name)], False).read(raw=False)


def test_a_prompt_of_several_words_needs_its_quotes(forerun, model):
    done = forerun("run", model, "two", "words")
    assert done.returncode == 2
    assert "put the whole prompt in quotes" in done.stderr


def test_a_name_from_the_list_brings_its_options_system_prompt_and_defaults(forerun, model, tmp_path):
    config = tmp_path / "models.toml"
    config.write_text(f'[models.terse]\nmodel = "{model}"\nsystem = "be brief"\nweights = "q4"\ntop_k = 2\n')
    done = forerun("run", "terse", "hello", "--config", config, "--no-think", "--json", *FLAGS)
    messages, params = [{"role": "system", "content": "be brief"}, user("hello")], replace(PARAMS, top_k=2)
    assert same(strict(done.stdout), LLM(model, weights="q4").chat(messages, params, thinking=False))


def test_pasted_lines_are_one_message_and_tab_completes_a_command(terminal, model, llm, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    chat = terminal("run", model, "--json", *FLAGS)
    chat.until("> ")
    chat.type("never sent\x03/sy\t")
    chat.until("stem")
    chat.type(" be brief\r")
    chat.until("system message is set")
    chat.until("> ")
    chat.type("\x1b[200~one\rtwo\x1b[201~\x1b\r\tthree\r")
    chat.until('{"text"')
    result = strict('{"text"' + chat.until("\r\n"))
    assert same(
        result, llm.chat([{"role": "system", "content": "be brief"}, user("one\ntwo\n\tthree")], PARAMS)
    )
