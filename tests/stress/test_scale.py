"""Ten times the prompt, the output or the requests takes about ten times the calls, and keeps no memory."""

import gc
import random
import sys
import threading
import tracemalloc

import pytest
import tiny

from forerun import LLM, SamplingParams

each_draft = pytest.mark.parametrize("drafted", [False, True], ids=["plain", "drafted"])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """With a window, attention's own arithmetic is linear too, and so quick."""
    shape = {"model_type": "mistral", "sliding_window": 64, "num_hidden_layers": 1}
    folder = tiny.write_folder(tmp_path_factory.mktemp("long"), max_position_embeddings=65536, **shape)

    def llm(drafted, **options):
        drafting = {"draft": ["lookup", folder], "draft_rows": 2} if drafted else {"draft": "off"}
        return LLM(folder, threads=1, **drafting, **options)

    return llm


def params(tokens):
    extras = {"stop": ["never said"], "logprobs": 2, "frequency_penalty": 0.1, "repeat_last_n": -1}
    return SamplingParams(max_tokens=tokens, temperature=1.0, seed=1, ignore_eos=True, **extras)


def noise(count, seed=0):
    return random.Random(seed).choices(range(3, tiny.VOCAB_SIZE), k=count)


def long_prompt(llm, scale):
    assert llm.generate(noise(2000 * scale), params(4)).stats.prompt_tokens == 2000 * scale


def long_output(llm, scale):
    assert len(list(llm.stream(noise(8), params(150 * scale)))) == 150 * scale


def many_requests(llm, scale):
    prompts = [noise(20, seed) for seed in range(32 * scale)]
    assert len(llm.generate_many(prompts, params(2))) == 32 * scale


def calls_in(work, *arguments):
    """Of Python's functions and of builtins, on this thread and the engine's."""
    count = 0

    def observe(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    threading.setprofile(observe)
    sys.setprofile(observe)
    try:
        work(*arguments)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return count


@each_draft
@pytest.mark.parametrize("work", [long_prompt, long_output, many_requests])
def test_calls_grow_as_the_work_does(load, drafted, work):
    usual, tenfold = (calls_in(work, load(drafted), scale) for scale in (1, 10))
    assert 4 * usual < tenfold < 20 * usual  # a square would make it a hundred


@each_draft
def test_finished_requests_leave_no_memory_behind(load, drafted):
    llm, held = load(drafted, context=256), []  # which also bounds the old prefixes that are kept
    tracemalloc.start()
    try:
        for first in range(0, 600, 200):
            llm.generate_many([noise(20, seed) for seed in range(first, first + 200)], params(3))
            with llm._engine.paused():
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[2] - held[1] < 200 * 200  # bytes; one request's list of tokens is larger than its share
