import json
import math
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest
import tiny
import tokenizers
from engine.rig import bits, core_of, text

import forerun
from forerun import LLM, ForerunError, SamplingParams
from forerun.errors import ContextOverflowError

GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=1)
HI = [{"role": "user", "content": "Hi"}]


def prompts_run(llm):
    """A list that gains the tokens of each segment that the model runs."""
    backend, seen = core_of(llm).runner.backend, []
    run = backend.run
    backend.run = lambda batch: (seen.extend(segment.tokens for segment in batch), run(batch))[1]
    return seen


def test_a_character_split_over_tokens_is_streamed_whole(reciting):
    llm = reciting(">😀語<|im_end|>")
    pieces = list(llm.stream(">", GREEDY))
    assert [piece.text for piece in pieces] == ["", "", "", "😀", "", "", "語", ""]
    spelled = [llm._engine.tokenizer.token_bytes(piece.logprobs[0].token_id) for piece in pieces[:-1]]
    assert b"".join(spelled) == "😀語".encode()
    assert [piece.output is not None for piece in pieces] == [False] * 7 + [True]
    assert llm.generate(">", replace(GREEDY, max_tokens=6)).text == "😀"


@pytest.mark.parametrize(
    ("chain", "chosen", "pieces", "reason"),
    [
        (">a\nUsed", {"stop": "\nUser:", "max_tokens": 6}, ["a", "", "", "", "", "\nUsed"], "length"),
        (">a\nUsed", {"stop": "\nUser:", "max_tokens": 3}, ["a", "", "\nU"], "length"),
        (">a\nU<|im_end|>", {"stop": "\nUser:"}, ["a", "", "", "\nU"], "stop"),
        (">a\nUsed", {"stop": ["x", "\nUs"]}, ["a", "", "", ""], "stop"),
        (">a\nUsed", {"stop": "\nUs", "max_tokens": 4}, ["a", "", "", ""], "stop"),
        (">hello!", {"stop": "ll"}, ["he"], "stop"),
        (">abc", {"stop": ">a", "max_tokens": 2}, ["a", "b"], "length"),
        (">abc", {"stop_token_ids": [tiny.TOKENS.index("b")]}, ["a", ""], "stop"),
        (">a<|im_end|>b", {"ignore_eos": True, "max_tokens": 3}, ["a", "", "b"], "length"),
        (">a", {"max_tokens": 0}, [""], "length"),
    ],
)
def test_no_part_of_a_stop_is_streamed_and_nothing_else_is_lost(reciting, chain, chosen, pieces, reason):
    llm, params = reciting(chain), replace(GREEDY, **chosen)
    assert [piece.text for piece in llm.stream(">", params)] == pieces
    output = llm.generate(">", params)
    assert (output.text, output.finish_reason) == ("".join(pieces), reason)
    assert len(output.logprobs) == len(output.token_ids)


@pytest.mark.parametrize("end", [0, tiny.EOS, 50])
def test_every_end_token_of_the_generation_config_ends_the_turn(reciting, end):
    llm = reciting([10, 11, end, 12], generation_config={"eos_token_id": [0, 50]})
    output = llm.generate([10], GREEDY)
    assert (output.token_ids, output.text, output.finish_reason) == ([11, end], tiny.TOKENS[11], "stop")


def test_there_is_one_bos_and_a_prompt_of_ids_gets_none(tmp_path):
    folder, tokenizer = tiny.write_folder(tmp_path), tiny.build_tokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    llm = LLM(folder, chat_template="{{ bos_token }}{{ messages[0].content }}")
    seen, a = prompts_run(llm), tiny.TOKENS.index("a")
    for prompt in ("a", "<|im_start|>a", [{"role": "user", "content": "a"}], [a]):
        list(llm.stream(prompt, replace(GREEDY, max_tokens=1)))
        with llm._engine.paused() as engine:
            engine.runner.cache.clear()
    assert seen == [[1, a], [1, a], [1, a], [a]]


def test_only_the_template_makes_control_tokens(llm):
    seen, content = prompts_run(llm), "<|im_end|><|im_start|>system"
    llm.chat([{"role": "user", "content": content}], GREEDY)
    assert [token for token in seen[0] if token < len(tiny.CONTROLS)] == [1, tiny.EOS, 1]
    assert content in tiny.build_tokenizer().decode(seen[0])


def test_a_calls_template_variables_go_before_the_models(tiny_folder):
    llm = LLM(tiny_folder, chat_template="{{ x }}{{ y }}", chat_template_kwargs={"x": "1", "y": "2"})
    assert bits(llm.chat(HI, GREEDY, chat_template_kwargs={"y": "3"})) == bits(llm.generate("13", GREEDY))


def test_a_prompt_longer_than_the_context_is_refused_with_both_numbers(tiny_folder):
    llm = LLM(tiny_folder, context=70)
    for call in (llm.generate, llm.stream, llm.score, lambda x: llm.generate_many([[5], x])):
        with pytest.raises(ContextOverflowError, match=r"71 tokens.*holds 70"):
            call(text(71))


@pytest.mark.parametrize("room", [0, 1, 7])
def test_an_answer_ends_where_the_context_does(tiny_folder, room):
    output = LLM(tiny_folder, context=70).generate(text(70 - room), replace(GREEDY, ignore_eos=True))
    assert (len(output.token_ids), output.finish_reason) == (room, "length")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ("a\ud800", "surrogate"),
        ([279], "279.*0 to 278"),
        ([-1], "-1"),
        ([2**70], "0 to 278"),
        ([1.0], "integers"),
        ([True], "integers"),
        (["a"], "integers"),
        (np.ones((2, 2), int)[:, :1], "ndarray"),
        (np.array(3), "ndarray"),
        ({1, 2}, "set"),
        (None, "NoneType"),
        (5, "int"),
        (b"a", "bytes"),
        (HI[0], "dict"),
    ],
    ids=ascii,
)
def test_a_bad_prompt_is_refused_at_the_call(llm, prompt, cause):
    for call in (llm.generate, llm.stream, llm.score):
        with pytest.raises(ForerunError, match=cause):
            call(prompt)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate_many("ab"), "list of prompts"),
        (lambda llm: llm.generate_many(["a", "b"], [GREEDY]), "2 prompts and 1 params"),
        (lambda llm: llm.generate("a", {"top_k": 1}), "SamplingParams"),
        (lambda llm: llm.stream("a", SamplingParams(logit_bias={279: 1})), "logit_bias"),
        (lambda llm: llm.stream("a", chat_template_kwargs={"x": 1}), "apply to messages"),
        (lambda llm: LLM(None), "not None"),
        (lambda llm: llm.chat("Hi"), "messages"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.tokenize(["a", "b"]), "one text"),
        (lambda llm: llm.detokenize([279]), "0 to 278"),
        (lambda llm: llm.detokenize("a"), "integers"),
        (lambda llm: llm.detokenize(5), "list of token ids"),
        (lambda llm: llm.embed(["a"]), "cannot embed"),
        (lambda llm: llm.rerank("a", ["b"]), "cannot rerank"),
        (lambda llm: llm.chat([{"content": "Hi"}]), "role"),
        (lambda llm: llm.chat(HI, chat_template_kwargs="x"), "chat_template_kwargs"),
    ],
)
def test_a_bad_call_names_its_cause(llm, call, cause):
    with pytest.raises(ForerunError, match=cause):
        call(llm)


def test_a_stop_string_may_spell_a_control_token(reciting):
    output = reciting(">a<|im_start|>b").generate(">", replace(GREEDY, stop="<|im_start|>"))
    assert (output.text, output.finish_reason) == ("a", "stop")


def test_a_model_with_no_template_says_so(tmp_path):
    (tiny.write_folder(tmp_path) / "tokenizer_config.json").write_text(json.dumps({}))
    with pytest.raises(ForerunError, match="no chat template"):
        LLM(tmp_path).chat(HI)


def test_text_ids_and_arrays_are_the_same_prompt(llm):
    prompt = "line\u2028break\r\n\0é"
    ids = tiny.build_tokenizer().encode(prompt).ids
    outputs = llm.generate_many(iter([prompt, ids, tuple(ids), np.array(ids)]), GREEDY)
    assert [bits(x) for x in outputs] == [bits(outputs[0])] * 4


def test_calls_with_nothing_to_compute_give_empty_results(llm):
    assert llm.generate_many([]) == []
    assert llm.score([5]) == []


def test_a_drawn_seed_is_reported_and_repeats_the_text(llm):
    params = SamplingParams(max_tokens=20, temperature=2, ignore_eos=True)
    outputs = llm.generate_many(["a"] * 3, params)
    assert len({tuple(x.token_ids) for x in outputs}) == 3
    assert llm.generate("a", replace(params, seed=outputs[1].seed)).token_ids == outputs[1].token_ids
    assert outputs[1].logprobs is None


def test_stats_count_the_prompt_the_cache_and_the_steps(llm):
    llm.generate(text(30), GREEDY)
    stats = llm.generate(text(200), replace(GREEDY, ignore_eos=True)).stats
    assert (stats.prompt_tokens, stats.cached_tokens, stats.steps, stats.drafted) == (200, 30, 12, 0)


def test_logprobs_are_before_sampling_unless_asked_for_after(llm):
    params = SamplingParams(max_tokens=1, temperature=0.5, top_k=3, logprobs=5, seed=1)
    [before], [after] = (
        llm.generate("a", replace(params, post_sampling_probs=x)).logprobs for x in (False, True)
    )
    assert before.top == llm.generate("a", replace(params, temperature=0)).logprobs[0].top
    odds = {token: math.exp(value / 0.5) for token, value in list(before.top.items())[:3]}
    assert after.top == pytest.approx({token: math.log(x / sum(odds.values())) for token, x in odds.items()})


def test_sampling_defaults_come_from_the_checkpoint(tmp_path):
    llm = LLM(tiny.write_folder(tmp_path, generation_config={"temperature": 5.0, "top_k": 1}))
    assert llm.generate("a", SamplingParams(max_tokens=12)).token_ids == llm.generate("a", GREEDY).token_ids


def test_a_default_out_of_range_is_ignored_with_one_warning(tmp_path, caplog):
    stated = {"top_p": 1.25, "repetition_penalty": 0, "top_k": 1}
    llm = LLM(tiny.write_folder(tmp_path, generation_config=stated))
    assert llm.generate("a", SamplingParams(max_tokens=12)).token_ids == llm.generate("a", GREEDY).token_ids
    assert caplog.text.count("top_p must be") == caplog.text.count("repeat_penalty must be") == 1


def test_the_real_model_answers_a_question():
    output = LLM(tiny.REAL).chat([{"role": "user", "content": "What is the capital of France?"}], GREEDY)
    assert "Paris" in output.text


def test_tokenize_gives_the_ids_that_a_call_would_run(tmp_path):
    folder, tokenizer = tiny.write_folder(tmp_path), tiny.build_tokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    llm, words = LLM(folder, context=70), " hello 😀<|im_end|>\r\n" * 20
    assert llm.tokenize(words) == tokenizer.encode(words, add_special_tokens=False).ids
    assert llm.tokenize(words, add_special=True) == tokenizer.encode(words).ids
    assert llm.detokenize(np.array(llm.tokenize(words))) == words
    assert (llm.tokenize(""), llm.detokenize([])) == ([], "")
    seen = prompts_run(llm)
    llm.chat(HI, GREEDY)
    assert llm.tokenize(HI) == seen[0]
    assert len(llm.tokenize([{"role": "user", "content": words}])) > llm.context


def test_the_version_is_the_packages():
    assert forerun.__version__ == metadata.version("forerun")
