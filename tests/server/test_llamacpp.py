"""The shapes and rules here are those that a real llama-server's replies have."""

import json
import math

import pytest
import tiny
import tokenizers

from forerun import LLM, SamplingParams

CHUNK = {
    "index": int,
    "content": str,
    "tokens": list,
    "stop": bool,
    "id_slot": int,
    "tokens_predicted": int,
    "tokens_evaluated": int,
}
LAST = CHUNK | {
    "model": str,
    "generation_settings": dict,
    "prompt": str,
    "has_new_line": bool,
    "truncated": bool,
    "stop_type": str,
    "stopping_word": str,
    "tokens_cached": int,
    "timings": dict,
}
TIMINGS = dict.fromkeys(["cache_n", "prompt_n", "predicted_n"], int) | {
    f"{phase}_{unit}": float
    for phase in ("prompt", "predicted")
    for unit in ("ms", "per_token_ms", "per_second")
}


def ids(text):
    return tiny.build_tokenizer().encode(text).ids


def types(reply):
    return {name: type(value) for name, value in reply.items()}


def post(server, path, **fields):
    reply = server.http.post(path, json=fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def complete(server, **fields):
    return post(server, "/completion", **{"prompt": "hello there", "n_predict": 8, "temperature": 0} | fields)


def stream(server, **fields):
    request = {"prompt": "hello there", "n_predict": 8, "temperature": 0, "stream": True} | fields
    return [data for _, data in server.events("/completion", request)]


def test_a_reply_has_llama_servers_fields_and_the_librarys_tokens(server):
    settings = {
        "temperature": 0.7,
        "top_k": 20,
        "top_p": 0.9,
        "min_p": 0.01,
        "repeat_penalty": 1.2,
        "seed": 5,
    }
    expected = server.llm.generate("hello there", SamplingParams(max_tokens=8, **settings))
    reply = complete(server, return_tokens=True, **settings)
    assert types(reply) == LAST
    assert types(reply["timings"]).items() >= TIMINGS.items()
    assert (reply["content"], reply["tokens"]) == (expected.text, expected.token_ids)
    size = len(ids("hello there"))
    assert (reply["tokens_evaluated"], reply["tokens_predicted"], reply["tokens_cached"]) == (
        size,
        8,
        size + 7,
    )
    assert (reply["prompt"], reply["stop_type"], reply["truncated"]) == ("hello there", "limit", False)
    assert reply["generation_settings"].items() >= (settings | {"n_predict": 8}).items()
    assert complete(server)["tokens"] == []


def test_a_stream_has_an_event_for_each_token_and_then_a_summary_without_text(server):
    *chunks, last = stream(server)
    whole = complete(server, return_tokens=True)
    assert all(types(chunk) == CHUNK and not chunk["stop"] for chunk in chunks)
    assert [chunk["tokens"] for chunk in chunks] == [[token] for token in whole["tokens"]]
    assert [chunk["tokens_predicted"] for chunk in chunks] == list(range(1, 9))
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert (types(last), last["stop"], last["content"], last["tokens"]) == (LAST, True, "", [])


def test_timings_come_with_each_token_if_asked_for(server):
    *chunks, last = stream(server, timings_per_token=True)
    assert [chunk["timings"]["predicted_n"] for chunk in chunks] == list(range(1, 9))
    assert all(types(chunk["timings"]) == TIMINGS for chunk in chunks)
    assert {chunk["timings"]["prompt_n"] for chunk in chunks} == {last["timings"]["prompt_n"]}


def test_stop_type_says_what_ended_the_text(scripted):
    scripted.say("one\ntwo", "one END two")
    ended, stopped = (complete(scripted, n_predict=-1, stop=["END"], return_tokens=True) for _ in range(2))
    assert (ended["stop_type"], ended["stopping_word"], ended["has_new_line"]) == ("eos", "", True)
    assert ended["tokens"][-1] == tiny.EOS
    assert (stopped["stop_type"], stopped["stopping_word"], stopped["content"]) == ("word", "END", "one ")


def test_ignore_eos_bans_the_end_token(serve, reciting):
    server = serve(reciting([*ids("ab"), tiny.EOS]))
    assert complete(server, prompt="a")["stop_type"] == "eos"
    reply = complete(server, prompt="a", ignore_eos=True, return_tokens=True)
    assert len(reply["tokens"]) == 8
    assert tiny.EOS not in reply["tokens"]


def test_probabilities_are_the_whole_rows_unless_asked_for_after_sampling(server):
    settings = {"top_k": 2, "temperature": 1.5, "seed": 1}
    expected = server.llm.generate("hello there", SamplingParams(max_tokens=8, logprobs=3, **settings))
    before = complete(server, n_probs=3, **settings)["completion_probabilities"]
    assert types(before[0]) == {
        "id": int,
        "token": str,
        "bytes": list,
        "logprob": float,
        "top_logprobs": list,
    }
    assert [{top["id"]: top["logprob"] for top in each["top_logprobs"]} for each in before] == [
        each.top for each in expected.logprobs
    ]
    assert [c["completion_probabilities"][0] for c in stream(server, n_probs=3, **settings)[:-1]] == before

    after = complete(server, n_probs=3, post_sampling_probs=True, **settings)["completion_probabilities"]
    assert types(after[0]) == {"id": int, "token": str, "bytes": list, "prob": float, "top_probs": list}
    for each in after:
        assert len(each["top_probs"]) == 2
        assert math.isclose(sum(top["prob"] for top in each["top_probs"]), 1, rel_tol=1e-5)
    assert "completion_probabilities" not in complete(server, post_sampling_probs=True)


def test_a_split_character_keeps_its_bytes_and_never_shows_as_a_replacement(scripted):
    scripted.say("🦙")
    chunks = stream(scripted, n_probs=1)[:-1]
    entries = [chunk["completion_probabilities"][0] for chunk in chunks]
    assert [chunk["content"] for chunk in chunks] == ["", "", "", "🦙", ""]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "🦙"
    assert {entry["token"] for entry in entries} == {""}


def test_logprobs_is_another_name_for_n_probs(server):
    assert len(complete(server, logprobs=2)["completion_probabilities"][0]["top_logprobs"]) == 2


def test_preserved_tokens_stay_in_the_text(scripted):
    scripted.say(*["a<|im_start|>b"] * 2)
    assert complete(scripted)["content"] == "ab"
    assert complete(scripted, preserved_tokens=["<|im_start|>"])["content"] == "a<|im_start|>b"


def test_timings_count_reuse_and_drafts(server):
    request = {"prompt": "ab" * 50, "n_predict": 20, "logit_bias": [["a", 50]]}
    complete(server, **request)
    warm, cold = (complete(server, cache_prompt=cache, **request)["timings"] for cache in (True, False))
    assert (warm["cache_n"], warm["prompt_n"], cold["cache_n"], cold["prompt_n"]) == (99, 1, 0, 100)
    assert warm["draft_n"] >= warm["draft_n_accepted"] > 0


def test_predicting_nothing_fills_the_cache(server):
    assert complete(server, prompt=[7] * 200, n_predict=0)["tokens_predicted"] == 1
    assert complete(server, prompt=[7] * 200)["timings"]["cache_n"] == 199


@pytest.mark.parametrize("bias", [[[ids("q")[0], 99]], [["q", 99.0]], {"q": 99}, {str(ids("q")[0]): 99}])
def test_each_form_of_logit_bias_applies(server, bias):
    assert complete(server, logit_bias=bias)["content"] == "q" * 8


def test_a_bias_of_false_bans_each_token_of_a_text(server):
    reply = complete(server, logit_bias=[["qzw", 50], ["qz", False]])
    assert reply["content"] == "w" * 8
    assert {"token": ids("q")[0], "bias": None} in reply["generation_settings"]["logit_bias"]


def test_a_grammar_or_a_schema_shapes_the_text(server):
    reply = complete(server, grammar='root ::= "yes" | "no"')
    assert (reply["content"] in ("yes", "no"), reply["stop_type"]) == (True, "eos")
    assert json.loads(complete(server, json_schema={"enum": [[1], [2]]}, grammar="")["content"]) in ([1], [2])


def test_prompts_may_be_mixed_or_many(server):
    alone = complete(server)["content"]
    assert complete(server, prompt=[*ids("hello"), " there"])["content"] == alone
    assert complete(server, prompt=["hello there"])["content"] == alone
    many = ["a", ids("hello there"), ["b", 2], {"prompt_string": "c"}]
    replies = complete(server, prompt=many)
    assert [(each["index"], each["prompt"]) for each in replies] == [
        *enumerate(["a", "hello there", "b<|im_end|>", "c"])
    ]
    events = stream(server, prompt=many)
    assert (
        "".join(event["content"] for event in events if event["index"] == 1) == replies[1]["content"] == alone
    )
    assert sum(event["stop"] for event in events) == 4


def test_four_seeded_completions_differ_and_repeat(server):
    first, second = (
        [r["content"] for r in complete(server, n_cmpl=4, seed=1, temperature=2)] for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == 4


def test_llama_servers_ways_of_saying_off_or_random_are_understood(server):
    greedy = complete(server)["content"]
    assert complete(server, temperature=-1, top_k=-5, n_probs=-1, stop=[], seed=-1)["content"] == greedy
    assert complete(server, repeat_penalty=50, frequency_penalty=2, repeat_last_n=0)["content"] == greedy
    assert complete(server, repeat_penalty=50, samplers=["top_k", "temperature"])["content"] == greedy
    assert complete(server, n_predict=None, max_tokens=3)["tokens_predicted"] == 3
    for seed in (-1, 2**32 - 1):
        assert len({complete(server, seed=seed)["generation_settings"]["seed"] for _ in range(3)}) > 1


def test_the_settings_that_props_and_a_reply_give_can_be_sent_back(server):
    defaults = server.http.get("/props").json()["default_generation_settings"]["params"]
    first = complete(server, **defaults | {"n_predict": 8, "logit_bias": [["q", 3], ["z", False]]})
    assert complete(server, **first["generation_settings"])["content"] == first["content"]


def test_each_prompt_of_a_list_reports_the_seed_that_it_drew(server):
    for reply in complete(server, prompt=["hello there"] * 2, temperature=2, seed=-1):
        again = complete(server, **reply["generation_settings"])
        assert again["content"] == reply["content"]


def test_response_fields_picks_by_path(server):
    reply = complete(server, response_fields=["stop", "generation_settings/n_predict", "no", "stop/no"])
    assert reply == {"stop": True, "generation_settings/n_predict": 8}


def test_a_full_context_is_truncated_and_a_longer_prompt_is_refused(server):
    reply = complete(server, prompt=[5] * 1020, n_predict=100, ignore_eos=True)
    assert (reply["tokens_predicted"], reply["stop_type"], reply["truncated"]) == (4, "limit", True)
    error = server.http.post("/completion", json={"prompt": [5] * 1030}).json()["error"]
    assert "exceeds the available context size" in error.pop("message")
    assert error == {"code": 400, "type": "exceed_context_size_error", "n_prompt_tokens": 1030, "n_ctx": 1024}


def test_tokenize_and_detokenize_undo_each_other(server):
    text = "hello ñ<|im_end|>\u2e0e\ua000"
    tokens = post(server, "/tokenize", content=text)["tokens"]
    assert tokens == ids(text)
    assert post(server, "/detokenize", tokens=tokens) == {"content": text}
    pieces = post(server, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces[:5]] == ["hello", " ", [0xC3], [0xB1], "<|im_end|>"]
    plain = post(server, "/tokenize", content=text, parse_special=False)["tokens"]
    assert tiny.EOS not in plain
    assert post(server, "/detokenize", tokens=plain) == {"content": text}
    assert (post(server, "/tokenize"), post(server, "/detokenize")) == ({"tokens": []}, {"content": ""})


def test_bos_comes_once_and_only_before_text_that_opens_a_prompt(serve, tmp_path):
    folder, tokenizer = tiny.write_folder(tmp_path), tiny.build_tokenizer()
    bos = tiny.CONTROLS[1]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    server = serve(LLM(folder, threads=1, draft="off"))
    assert post(server, "/tokenize", content="a")["tokens"] == ids("a")
    for parse in (True, False):
        assert post(server, "/tokenize", content="a", add_special=True, parse_special=parse)["tokens"] == [
            1,
            *ids("a"),
        ]
    replies = complete(server, prompt=["a", f"{bos}a", ["a", 2, "b"], [2, "a"]], n_predict=1)
    assert [each["prompt"] for each in replies] == [f"{bos}a", f"{bos}a", f"{bos}a<|im_end|>b", "<|im_end|>a"]


def test_apply_template_gives_the_prompt_that_a_chat_runs(server):
    messages = [{"role": "user", "content": "Hi"}]
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    prompt = post(server, "/apply-template", messages=messages)["prompt"]
    assert prompt == f"{turn}<|im_start|>assistant\n"
    assert post(server, "/apply-template", messages=messages, add_generation_prompt=False)["prompt"] == turn
    begun = [*messages, {"role": "assistant", "content": "Yo"}]
    assert post(server, "/apply-template", messages=begun)["prompt"] == f"{prompt}Yo"
    chat = post(server, "/v1/chat/completions", messages=messages, max_tokens=8, temperature=0, timings=True)
    assert chat["choices"][0]["message"]["content"] == complete(server, prompt=prompt)["content"]
    assert types(chat["timings"]).items() >= TIMINGS.items()


def test_an_agent_that_reads_calls_itself_prefills_only_what_is_new(scripted):
    tools = [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}]
    rules = {"role": "system", "content": "Follow the project's conventions. " * 40}
    messages, known = [rules, {"role": "user", "content": "Go"}], 0
    for turn in range(6):
        function = {"name": "write", "arguments": {"line": turn}}
        said = f"<tool_call>\n{json.dumps(function)}\n</tool_call>"
        scripted.say(said)
        prompt = post(scripted, "/apply-template", messages=messages, tools=tools)["prompt"]
        *chunks, last = stream(scripted, prompt=prompt, n_predict=-1)
        assert "".join(chunk["content"] for chunk in chunks) == said
        assert last["timings"]["cache_n"] >= known
        known = last["tokens_cached"]
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [{"id": f"c{turn}", "function": function}]},
            {"role": "tool", "tool_call_id": f"c{turn}", "content": "Written."},
        ]


def test_props_describes_the_model_and_not_the_machine(server, tiny_folder):
    reply = server.http.get("/props")
    props = reply.json()
    assert (props["default_generation_settings"]["n_ctx"], props["chat_template"]) == (1024, tiny.TEMPLATE)
    assert (props["model_path"], props["eos_token"]) == ("tiny", "<|im_end|>")
    assert props["total_slots"] >= 1
    assert str(tiny_folder.parent) not in reply.text
    assert server.http.get("/health").json() == {"status": "ok"}


def test_props_needs_the_key(serve):
    error = serve(api_key="sesame").http.get("/props", headers={"Authorization": "Bearer no"}).json()["error"]
    assert (error["code"], error["type"]) == (401, "authentication_error")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(({name: 2}, name) for name in ("dynatemp_range", "min_keep", "typical_p", "xtc_probability")),
        ({"lora": [{"id": 0, "scale": 1}]}, "lora"),
        ({"prompt": {"prompt_string": "a", "multimodal_data": ["AA=="]}}, "multimodal_data"),
        ({"prompt": "[img-1]", "image_data": [{"data": "AA==", "id": 1}]}, "image_data"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"prompt": [9999]}, "9999"),
        ({"prompt": [1, [2]]}, "prompt"),
        ({"prompt": []}, "empty"),
        ({"prompt": None}, "prompt"),
        ({"logit_bias": [[9999, 1]]}, "9999"),
        ({"logit_bias": [[1, True]]}, "logit_bias"),
        ({"grammar": "root ::= ("}, "grammar"),
    ],
)
def test_what_we_lack_is_refused_by_name(server, fields, cause):
    reply = server.http.post("/completion", json={"prompt": "a"} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["type"]) == (400, 400, "invalid_request_error")
    assert cause in error["message"]
