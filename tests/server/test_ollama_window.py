"""A chat that outgrows its context, which Ollama's clients leave to the server."""

import re

import pytest
import tiny
from server.ollama_rig import ANSWER, HI, client, post, prompt, refusal, turn

SYSTEM = {"role": "system", "content": "Be."}
ONLY_Q = {"logit_bias": {tiny.TOKENS.index("q"): 100}}
CONTEXT = 1024


def history(turns):
    """About 60 tokens a turn."""
    said = [("user", "#{}" + "x" * 20), ("assistant", "y" * 20)]
    messages = [{"role": role, "content": text.format(n)} for n in range(turns) for role, text in said]
    return [SYSTEM, *messages[:-1]]


def shown(server, messages, **body):
    return [int(n) for n in re.findall(r"#(\d+)", prompt(server, messages=messages, **body))]


def test_a_chat_that_fits_is_left_whole(server):
    assert shown(server, history(10)) == list(range(10))
    assert "dropped_messages" not in post(server, "chat", messages=history(10), num_predict=1).json()


@pytest.mark.parametrize("num_ctx", [0, 300, 100_000])
def test_the_oldest_turns_go_and_leave_room_for_the_answer(server, num_ctx):
    options = ONLY_Q | {"num_ctx": num_ctx, "num_predict": 200}
    kept = shown(server, history(50), options=options)
    assert kept == list(range(kept[0], 50))
    assert prompt(server, messages=history(50), options=options).startswith(turn("system", "Be."))
    reply = post(server, "chat", messages=history(50), options=options).json()
    room = 300 if num_ctx == 300 else CONTEXT - 200
    assert 0.75 * room - 60 < reply["prompt_eval_count"] <= room
    assert (reply["eval_count"], reply["dropped_messages"]) == (200, 2 * kept[0])


def test_most_turns_of_a_full_chat_begin_as_the_one_before_did(server):
    """Or the whole prompt would be computed again for each."""
    firsts = [shown(server, history(turns), options={"num_predict": 50})[0] for turns in range(30, 48)]
    assert firsts == sorted(firsts)
    assert 1 < len(set(firsts)) <= 10


def test_without_truncate_a_long_chat_is_refused_with_both_numbers(server):
    assert re.search(
        r"has \d+ tokens.* holds 1024", refusal(server, "chat", messages=history(50), truncate=False)
    )
    asked = {"messages": history(10), "truncate": False, "options": {"num_ctx": 300}}
    assert "holds 300; shorten it, or raise num_ctx" in refusal(server, "chat", **asked)


def test_a_message_is_never_cut(server):
    def asking(count):
        return {
            "messages": [*history(3), {"role": "user", "content": "z" * count}],
            "options": {"num_ctx": 300},
        }

    assert prompt(server, **asking(500)) == turn("system", "Be.") + turn("user", "z" * 500) + ANSWER
    assert "holds 300" in refusal(server, "chat", **asking(500), shift=False)
    assert "holds 1024" in refusal(server, "chat", **asking(2000))
    assert "holds 1024" in refusal(server, "generate", prompt="z" * 2000, raw=True)


@pytest.mark.parametrize(
    ("route", "body"), [("chat", {"messages": HI}), ("generate", {"prompt": "Hi", "raw": True})]
)
def test_without_shift_the_answer_ends_at_num_ctx(server, route, body):
    options = ONLY_Q | {"num_ctx": 40, "num_predict": 60}
    reply = post(server, route, **body, options=options, shift=False).json()
    assert (reply["prompt_eval_count"] + reply["eval_count"], reply["done_reason"]) == (40, "length")
    assert post(server, route, **body, options=options).json()["eval_count"] == 60


def test_no_turn_is_dropped_that_the_requests_num_ctx_would_have_held(serve_many, tiny_folder):
    server = serve_many({"tiny": tiny_folder}, context=512)
    assert shown(server, history(8), options={"num_ctx": 1000}) == list(range(8))
    assert "larger --context" in refusal(server, "chat", messages=history(12), options={"num_ctx": 1000})
    assert shown(server, history(12), options={"num_ctx": 512})[0] > 0


def test_a_models_system_prompt_and_first_turns_stay_and_are_counted(serve_many, tiny_folder):
    examples = ({"role": "user", "content": "e" * 60}, {"role": "assistant", "content": "f" * 60})
    server = serve_many({"tiny": {"source": tiny_folder, "system": "s" * 100, "messages": examples}})
    asked = {"messages": history(30)[1:], "options": {"num_ctx": 500, "num_predict": 1}}
    text = prompt(server, **asked)
    assert text.startswith(turn("system", "s" * 100) + turn("user", "e" * 60) + turn("assistant", "f" * 60))
    assert (text.count("e" * 60), "#28" in text) == (1, True)
    assert client(server).chat("tiny", **asked).prompt_eval_count <= 500


def test_a_long_context_keeps_its_start_and_its_end(server):
    context = [tiny.TOKENS.index(x) for x in "abc" + "x" * 2000 + "z"]
    asked = {"prompt": "Hi", "context": context, "options": {"num_keep": 2, "num_predict": 1}}
    found = re.fullmatch("abx+z(.*)", prompt(server, "generate", **asked), re.DOTALL)
    assert found[1] == turn("user", "Hi") + ANSWER
    reply = post(server, "generate", **asked).json()
    assert reply["dropped_tokens"] == len(context) - found.start(1)
    assert CONTEXT / 3 < len(reply["context"]) < CONTEXT * 2 / 3
    assert "holds 1024" in refusal(server, "generate", **asked, truncate=False)
