"""The requests are those that llama.vim and llama.vscode send."""

import pytest
import tiny
from server.rig import Server

from forerun import LLM

MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
ENDS = [0, *range(tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + len(MARKS))]
EXTRA = [{"text": "import os\n", "time": [1, 2], "filename": "a.py"}]
SUGGEST = {
    "id_slot": 0,
    "input_prefix": "def f():\n",
    "input_suffix": "\n",
    "input_extra": EXTRA,
    "prompt": "  re",
    "n_predict": 40,
    "stop": [],
    "n_indent": 2,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """As in Qwen's own files, its tokens for a gap are not marked as special."""
    folder = tiny.write_folder(tmp_path_factory.mktemp("coder"), vocab_size=tiny.VOCAB_SIZE + len(MARKS))
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    running = Server(LLM(folder, threads=1, draft="lookup", draft_rows=4))
    yield running
    running.close()


def infill(server, **fields):
    reply = server.http.post("/infill", json=SUGGEST | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_a_suggestion_is_the_greedy_text_after_the_laid_out_prompt(coder):
    prompt = (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nimport os\n<|file_sep|>filename\n"
        "<|fim_prefix|>def f():\n  re<|fim_suffix|>\n<|fim_middle|>"
    )
    plain = {"prompt": prompt, "n_predict": 40, "temperature": 0, "stop_token_ids": ENDS}
    reply = infill(coder, n_indent=0)
    assert (reply["prompt"], reply["truncated"]) == (prompt, False)
    assert reply["content"] == coder.http.post("/completion", json=plain).json()["content"] != ""


def test_the_editors_warming_request_fills_the_cache(coder):
    extra = [{"text": "x = 1\n" * 30}]
    empty = dict.fromkeys(("input_prefix", "input_suffix", "prompt"), "")
    warming = empty | {"n_predict": 0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
    assert infill(coder, input_extra=extra, **warming) == {}
    reply = infill(coder, input_extra=extra, response_fields=["content", "timings/cache_n", "truncated"])
    assert reply.keys() == {"content", "timings/cache_n", "truncated"}
    assert reply["timings/cache_n"] > 150


def test_a_file_over_the_context_is_cut_and_the_reply_says_so(coder):
    reply = infill(coder, input_prefix="x = 1\n" * 5000)
    assert reply["truncated"]
    assert reply["tokens_evaluated"] == 512 - 40


@pytest.mark.parametrize(
    ("fields", "content"), [({}, "turn 1\n  y\n "), ({"n_indent": 0, "t_max_predict_ms": 1e-9}, "turn 1\n")]
)
def test_the_limits_on_lines_end_a_suggestion(coder, fields, content):
    coder.say(*["turn 1\n  y\n z\n  more"] * 2)
    reply = infill(coder, **fields)
    assert (reply["content"], reply["stop_type"]) == (content, "limit")
    events = coder.events("/infill", SUGGEST | fields | {"stream": True})
    assert "".join(chunk["content"] for _, chunk in events) == content


def test_the_start_of_another_file_ends_the_answer_on_both_routes(coder):
    forced = {"logit_bias": {str(tiny.VOCAB_SIZE + MARKS.index("<|file_sep|>")): 100}}
    reply = infill(coder, **forced)
    assert (reply["content"], reply["stop_type"]) == ("", "eos")
    [choice] = coder.openai.completions.create(model="m", prompt="a", suffix="b", **forced).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_a_completion_with_a_suffix_fills_the_gap(coder):
    def complete(**fields):
        return coder.openai.completions.create(model="m", temperature=0, max_tokens=4, **fields)

    filled = complete(prompt=["def f(", "x = "], suffix="):")
    plain = complete(
        prompt=[f"<|fim_prefix|>{x}<|fim_suffix|>):<|fim_middle|>" for x in ("def f(", "x = ")],
        extra_body={"stop_token_ids": ENDS},
    )
    assert [x.text for x in filled.choices] == [x.text for x in plain.choices]
    assert filled.usage.prompt_tokens == plain.usage.prompt_tokens


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix is required"),
        ("/infill", SUGGEST | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text is required"),
        ("/v1/completions", {"prompt": [1, 2], "suffix": "a"}, "a prompt of text"),
        ("/v1/completions", {"prompt": "a", "suffix": "a", "echo": True}, "no echo"),
        ("/v1/completions", {"prompt": "a", "suffix": "1" * 600}, "maximum context length is 512"),
    ],
)
def test_a_bad_request_names_its_cause(coder, path, body, cause):
    reply = coder.http.post(path, json=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_a_model_without_the_tokens_says_so(server):
    reply = server.http.post("/infill", json=SUGGEST)
    assert reply.status_code == 400
    assert "tiny has no fill-in-the-middle tokens" in reply.json()["error"]["message"]
