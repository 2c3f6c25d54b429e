import tracemalloc

import openai
import pytest
import tiny

from forerun import LLM, SamplingParams

PROMPTS = [[5, 60, 70, 80], [9], [100, 101, 102]]


def complete(server, **fields):
    return server.openai.completions.create(**{"model": "any", "seed": 1} | fields)


@pytest.mark.parametrize("prompt", ["hello the", [5, 60, 70]])
def test_a_completion_has_the_librarys_text_and_16_tokens_by_default(server, prompt):
    expected = server.llm.generate(prompt, SamplingParams(max_tokens=16, seed=1))
    reply = complete(server, prompt=prompt)
    assert (reply.object, reply.choices[0].text) == ("text_completion", expected.text)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.stats.prompt_tokens, 16)


def test_answers_are_numbered_by_prompt_and_then_by_choice(server):
    reply = complete(server, prompt=["a", "bc"], n=2)
    apart = [x.text for prompt in ("a", "bc") for x in complete(server, prompt=prompt, n=2).choices]
    assert [(x.index, x.text) for x in reply.choices] == list(enumerate(apart))
    assert reply.usage.prompt_tokens == 3


@pytest.mark.parametrize("most", [0, 1])
def test_a_batch_of_ids_is_echoed_in_the_legacy_shape(server, most):
    reply = complete(server, prompt=PROMPTS, echo=True, logprobs=1, max_tokens=most, temperature=0)
    for choice, prompt in zip(reply.choices, PROMPTS, strict=True):
        table = choice.logprobs
        assert {len(column) for column in table.to_dict().values()} == {len(prompt) + most}
        assert (table.token_logprobs[0], table.top_logprobs[0]) == (None, None)
        assert table.token_logprobs[1 : len(prompt)] == server.llm.score(prompt)
        assert choice.finish_reason == "length"
        if most:
            assert table.top_logprobs[-1] == {table.tokens[-1]: table.token_logprobs[-1]}
    assert reply.usage.completion_tokens == 3 * most


def test_logprobs_of_false_asks_for_none_and_0_for_the_tokens_own(server):
    none, own = (complete(server, prompt="a", max_tokens=1, logprobs=x).choices[0] for x in (False, 0))
    assert (none.logprobs, len(own.logprobs.token_logprobs)) == (None, 1)


def test_offsets_count_characters_of_the_echoed_text(scripted):
    scripted.say("é the")
    [choice] = complete(scripted, prompt="hello語!", echo=True, logprobs=0).choices
    assert choice.text == "hello語!é the"
    assert choice.logprobs.text_offset == [0, 5, 5, 5, 6, 7, 8, 12]
    assert choice.logprobs.tokens[:2] == ["hello", "bytes:\\xe8"]


@pytest.mark.parametrize("most", [0, 12])
def test_a_stream_adds_up_to_the_whole_reply(server, most):
    request = {"prompt": PROMPTS, "n": 2, "echo": True, "logprobs": 2, "max_tokens": most}
    whole = complete(server, **request)
    *chunks, last = complete(server, **request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [x.choices[0] for x in chunks if x.choices[0].index == choice.index]
        assert "".join(x.text for x in own) == choice.text
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name, column in choice.logprobs:
            assert [item for x in own for item in getattr(x.logprobs, name)] == column


def test_a_cached_prompt_is_echoed_with_every_log_probability(server):
    prompt = [3 + n * 7 % 250 for n in range(300)]
    cold = complete(server, prompt=prompt, echo=True, logprobs=1, max_tokens=1).choices
    assert complete(server, prompt=prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 299
    assert complete(server, prompt=prompt, echo=True, logprobs=1, max_tokens=1).choices == cold
    assert None not in cold[0].logprobs.token_logprobs[1:]


def test_an_echos_memory_is_not_the_prompt_times_the_vocabulary(serve, tmp_path):
    vocabulary, length = 32_000, 1000
    folder = tiny.write_folder(tmp_path, vocab_size=vocabulary, max_position_embeddings=1024)
    server = serve(LLM(folder, threads=1, draft="off", prefill_chunk=16))
    request = {"prompt": [5] * length, "echo": True, "logprobs": 1, "max_tokens": 0}
    tracemalloc.start()
    try:
        reply = server.http.post("/v1/completions", json=request).json()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == length
    assert peak < length * vocabulary * 4 / 8


def test_the_cache_and_drafting_can_be_switched_off_and_the_text_stays(server):
    def ask(**extra):
        extra |= {"timings_per_token": True, "return_guesses": True}
        return complete(server, prompt="ab " * 40, max_tokens=40, temperature=0, extra_body=extra)

    _, usual, bare = ask(), ask(), ask(cache_prompt=False, speculate=False)
    assert usual.choices[0].token_ids == bare.choices[0].token_ids
    assert min(usual.timings["cache_n"], usual.timings["draft_n"]) > 0
    assert (bare.timings["cache_n"], bare.timings["draft_n"], set(bare.choices[0].guessed_by)) == (
        0,
        0,
        {None},
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[1], []]}, "empty"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [-1]}, "-1"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "has no fill-in-the-middle tokens"),
        ({"prompt": "a", "best_of": 3}, "best_of is not supported"),
    ],
)
def test_a_bad_request_names_its_cause(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(server, **fields)
