"""The chat's commands, in this process. test_run.py drives them through a real terminal."""

import io
import json
import os
import stat
from dataclasses import fields, replace
from pathlib import Path

import pytest
from server.rig import THINKING

from forerun import LLM, SamplingParams
from forerun.cli.chat_settings import SETTINGS
from forerun.cli.chat_state import ChatState
from forerun.cli.repl import Repl
from forerun.cli.speaker import Speaker

PARAMS = SamplingParams(seed=5, max_tokens=6, ignore_eos=True, logprobs=0)
START = ChatState(system=None, messages=(), params=PARAMS, thinking=None, thinking_budget=None)
VERSION_1 = Path(__file__).with_name("saved_chat_v1.json")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, chat_template=THINKING, context=400, threads=1, draft="off") as loaded:
        yield loaded


@pytest.fixture
def chat(llm, capsys, monkeypatch, tmp_path):
    """Types the lines, and gives the last state, the answers and the notes."""
    monkeypatch.chdir(tmp_path)

    def hold(*lines, start=START, raw=False, as_json=True):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        repl = Repl("tiny", Speaker(llm._engine, as_json, False), None if raw else llm._chat, start)
        repl.run()
        out, err = capsys.readouterr()
        return repl._state, list(map(json.loads, out.splitlines())) if as_json else out, err

    return hold


def said(role, content):
    return {"role": role, "content": content}


def users(state):
    return [x["content"] for x in state.messages if x["role"] == "user"]


def same(answer, output):
    return [x["logprob"] for x in answer["logprobs"]] == [x.logprob for x in output.logprobs]


def test_an_unknown_command_is_not_sent_and_a_path_or_a_doubled_slash_is(chat):
    sent = ["/etc/hosts is what?", "// a comment", "/notes.txt", "a /help"]
    state, answers, notes = chat(
        "/hlep", "/no_think now", "/", *sent, "//tmp is full", "/clear all", "/bye", "late"
    )
    assert users(state) == [*sent, "/tmp is full"]
    assert len(answers) == 5
    assert "no command /hlep; did you mean /help?" in notes
    assert "write it as /clear alone" in notes


def test_help_names_every_command_and_setting(chat):
    _, answers, notes = chat("/?", "/help set")
    assert not answers
    names = ["/set", "/unset", "/system", "/save", "/load", "/clear", "/bye", *SETTINGS]
    assert [name for name in names if name not in notes] == []
    assert {x.name for x in fields(SamplingParams)} <= set(SETTINGS)


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("/set temperature 0.25", {"temperature": 0.25}),
        ("/set parameter top_k 3", {"top_k": 3}),
        ("/set --top-p  .5 ", {"top_p": 0.5}),
        ("/set parameter num_predict 2", {"max_tokens": 2}),
        ("/set parameter num_predict -1", {"max_tokens": None}),
        ("/set ignore_eos off", {"ignore_eos": False}),
        ("/set json_mode", {"json_mode": True}),
        (r"""/set parameter stop END "\nUser: " 'a b' it's""", {"stop": ["END", "\nUser: ", "a b", "it's"]}),
        ('/set stop ["a", "b c"]', {"stop": ["a", "b c"]}),
        ("/set stop [INST] 7", {"stop": ["[INST]", "7"]}),
        ("/set stop_token_ids 7 8", {"stop_token_ids": [7, 8]}),
        ('/set logit_bias {"7": -2, "8": false, "9": 0}', {"logit_bias": {7: -2, 8: float("-inf"), 9: 0}}),
        (r'/set regex "\d+ a"', {"regex": r'"\d+ a"'}),
    ],
)
def test_set_changes_the_next_answer_and_is_saved(chat, llm, line, changed):
    params = replace(PARAMS, **changed)
    state, [answer], _ = chat(line, "/save a.json", "hi")
    assert state.params == params
    assert same(answer, llm.chat([said("user", "hi")], params))
    json.loads(Path("a.json").read_text(), parse_constant=pytest.fail)
    for start in (START, replace(START, params=SamplingParams())):
        assert chat("/load a.json", start=start)[0].params == params
    assert chat(line, f"/unset {next(iter(changed))}")[0] == START


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/set temprature 1", "did you mean temperature?"),
        ("/set temperature hot", "temperature must be a number from 0 to 1000, not 'hot'"),
        ("/set temperature nan", "temperature must be a number"),
        ("/set top_k 1.5", "top_k must be an integer"),
        ("/set top_k", "give top_k a value"),
        ("/set ignore_eos maybe", "True or False"),
        ("/set parameter num_ctx 8192", "start again with --context"),
        ("/set logit_bias {", "takes a JSON object"),
        ('/set logit_bias {"9999": 1}', "ids run from"),
        ("/set regex (", "regex"),
        (r'/set stop "\d"', "backslash twice"),
        ("/set think hard", "thinking must be"),
        ("/set nothink please", "write it as /set nothink"),
        ("/unset", "write it as /unset NAME"),
        ("/save", "write it as /save FILE"),
        ("/save .", "is not a file"),
        ("/save none/a.json", "cannot write none/a.json: No such file"),
        ("/save " + "a" * 300, "too long"),
        ("/load none.json", "cannot read none.json: No such file"),
        ("/load /dev/null", "is not a file"),
    ],
    ids=lambda x: x[:30],
)
def test_a_bad_command_says_why_and_changes_nothing(chat, line, cause):
    state, answers, notes = chat(line)
    assert (state, answers) == (START, [])
    assert cause in notes


def test_the_system_message_outlives_clear_and_can_be_changed(chat, llm):
    lines = [
        "/system Be brief.",
        "one",
        "/clear",
        "two",
        '/set system """Say "no"."""',
        "/system",
        "/clear",
        "three",
    ]
    _, [_, second, third, fourth], notes = chat(*lines, "/unset system", "/clear", "four")
    assert same(second, llm.chat([said("system", "Be brief."), said("user", "two")], PARAMS))
    assert same(third, llm.chat([said("system", 'Say "no".'), said("user", "three")], PARAMS))
    assert same(fourth, llm.chat([said("user", "four")], PARAMS))
    assert 'Say "no".\n' in notes


def test_thinking_is_switched_and_then_kept_apart_from_the_answer(chat, llm):
    _, [answer], _ = chat("/set nothink", "hi")
    assert same(answer, llm.chat([said("user", "hi")], PARAMS, thinking=False))
    # The regex leaves the model two ways to begin, and the bias picks the tag.
    biases = {llm.tokenize("<think>")[0]: 100, llm.tokenize("z")[0]: 50}
    start = replace(START, params=SamplingParams(logit_bias=biases, regex="Yes"))
    state, out, notes = chat("/set think", "/set thinking_budget 3", "hi", start=start, as_json=False)
    thought = state.messages[-1]["reasoning_content"]
    assert (out, state.messages[-1]["content"]) == ("Yes\n", "Yes")
    assert f"{thought}\n\n" in notes


def test_plain_text_has_settings_and_no_conversation(chat, llm):
    _, [answer], notes = chat("/system a", "/save a", "/set think", "/set seed 9", "hi", raw=True)
    assert notes.count("needs a chat template") == 3
    assert same(answer, llm.generate("hi", replace(PARAMS, seed=9)))


def test_a_saved_chat_goes_on_as_if_it_had_never_stopped(chat):
    opening = ["/system Sé breve.", "/set nothink", "/set top_k 9", "one \u2028 😀"]
    _, [_, unbroken], _ = chat(*opening, '/save "my chat"', "two")
    assert os.listdir() == ["my chat"]
    assert stat.S_IMODE(os.stat("my chat").st_mode) == 0o600
    _, [_, resumed], notes = chat("other", "/load my chat", "two")
    assert resumed["logprobs"] == unbroken["logprobs"]
    assert "loaded 2 messages" in notes


def test_saving_asks_before_it_replaces_another_file(chat):
    Path("notes").write_text("mine")
    _, _, notes = chat("/save notes", "")
    assert "Replace notes?" in notes
    assert Path("notes").read_text() == "mine"
    Path("link").symlink_to("notes")
    _, _, notes = chat("/save link", "y", "hi", "/save link")
    assert notes.count("Replace") == 1
    assert len(json.loads(Path("notes").read_text())["messages"]) == 2


def test_a_save_that_fails_leaves_the_old_file(chat, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    chat("/save a")
    before = Path("a").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    state, _, notes = chat("hi", "/save a", "y")
    assert "cannot write a: No space left" in notes
    assert (os.listdir(), Path("a").read_bytes(), users(state)) == (["a"], before, ["hi"])


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_chat_of_version_1_opens(chat, encoding, newline):
    Path("old").write_text(VERSION_1.read_text(encoding="utf-8"), encoding=encoding, newline=newline)
    state, _, notes = chat("/load old")
    assert state == ChatState(
        system="Sé breve.",
        messages=[said("user", "2 + 2?"), said("assistant", "4") | {"reasoning_content": "Two and two."}],
        params=replace(PARAMS, temperature=0.25, stop=["\nUser:"], logit_bias={7: float("-inf")}),
        thinking=True,
        thinking_budget=64,
    )
    assert "saved with HuggingFaceTB/SmolLM3-3B" in notes


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"format": "forerun chat",\n "messages": [', "line 2"),
        (b"[]", "JSON object"),
        (b"caf\xe9 noir", "UTF-8"),
        ({"format": None}, "not a saved chat"),
        ({"version": 3}, "upgrade forerun"),
        ({"version": "1"}, '"version" must be'),
        ({"setings": {}}, "no field 'setings'"),
        ({"system": 5}, '"system" must be text'),
        ({"messages": {}}, '"messages" must be a list'),
        ({"messages": ["hi"]}, "message 0 needs a role"),
        ({"messages": [said("me", "hi")]}, "the role 'me'"),
        ({"messages": [said("user", 5)]}, "content of message 0"),
        ({"messages": [{"role": "assistant", "contnet": "hi"}]}, "message 0 has no content"),
        ({"settings": []}, '"settings" must be'),
        ({"settings": {"top_k": "many"}}, "top_k must be"),
        ({"settings": {"topk": 1}}, "did you mean top_k?"),
        ({"settings": {"stop_token_ids": [9999]}}, "ids run from"),
    ],
    ids=str,
)
def test_a_damaged_file_is_refused_and_the_chat_goes_on(chat, change, cause):
    saved = json.loads(VERSION_1.read_bytes())
    Path("bad").write_bytes(change if isinstance(change, bytes) else json.dumps(saved | change).encode())
    state, _, notes = chat("one", "/load bad", "two")
    assert (users(state), state.params, state.system) == (["one", "two"], PARAMS, None)
    assert cause in notes
    assert "nothing was loaded" in notes


def test_a_huge_file_is_refused_unread(chat):
    with open("weights", "wb") as file:
        file.truncate(1 << 36)
    assert "not a saved chat: it is over 256 MB" in chat("/load weights")[2]


def test_a_full_chat_offers_to_drop_its_oldest_turns(chat, llm):
    lines = ["/system Be brief.", "1" * 200, "2" * 40, "3" * 90]
    state, answers, notes = chat(*lines[:3], "3" * 140, "n")
    assert (users(state), len(answers)) == (lines[1:3], 2)
    assert "the context is full" in notes
    assert "the message was not sent" in notes

    state, answers, notes = chat(*lines, "y")
    assert "Drop the oldest 2 messages of 5" in notes
    assert (users(state), state.system) == (lines[2:], "Be brief.")
    assert same(answers[-1], llm.chat(state.conversation[:-1], PARAMS))


def test_nothing_is_dropped_for_a_message_that_cannot_fit(chat):
    state, _, notes = chat("one", "1" * 500, "two")
    assert users(state) == ["one", "two"]
    assert "Drop" not in notes


@pytest.mark.parametrize(("reply", "kept", "last"), [("y", ["two"], 100), ("n", ["1" * 300, "two"], None)])
def test_an_answer_that_fills_the_context_may_be_asked_again(chat, reply, kept, last):
    state, answers, notes = chat("1" * 300, "/set max_tokens 100", "two", reply)
    assert "cut at the context's end" in notes
    assert "has filled the context of 400 tokens" in notes
    assert users(state) == kept
    assert state.messages[-1]["content"] == answers[-1]["text"]
    assert len(answers[-1]["token_ids"]) == (last or 400 - answers[-1]["stats"]["prompt_tokens"])
