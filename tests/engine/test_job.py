"""What a server asks of the engine: choices, echo, cancelling, and requests that opt out."""

import tracemalloc
from dataclasses import replace

import pytest
import tiny
from engine.rig import Listener, answer, bits, pages_in_use, settle, start_together, text, watch, with_pages

from forerun import LLM, ForerunError, Output, SamplingParams
from forerun.engine.results import Echo
from forerun.sampling.thinking import Thinking

SEEDED = SamplingParams(max_tokens=12, temperature=1.0, seed=3, logprobs=2, ignore_eos=True)


def choices(llm, prompt, params=SEEDED, count=4, **extras):
    return [bits(x) for x in Listener(llm, prompt, params, choices=count, **extras).start().outputs]


@pytest.mark.parametrize("length", [1, 2, 64, 65, 300])
@pytest.mark.parametrize("use_cache", [True, False])
def test_four_choices_differ_repeat_and_share_one_reading_of_the_prompt(llm, length, use_cache):
    rows = watch(llm)
    first = choices(llm, text(length), use_cache=use_cache)
    assert sum(rows) == length - 1 + 4 * SEEDED.max_tokens
    assert len({tuple(tokens) for tokens, *_ in first}) == 4
    assert choices(llm, text(length)) == first
    assert choices(llm, text(length), count=2) == first[:2]
    assert bits(llm.generate(text(length), SEEDED)) == first[0]


@pytest.mark.parametrize("settings", [{"max_tokens": 0}, {"max_tokens": 1}, {"regex": ""}], ids=str)
@pytest.mark.parametrize("echo", [None, 1])
def test_every_choice_ends_once_however_little_there_is_to_write(llm, settings, echo):
    params = replace(SEEDED, **settings)
    listener = Listener(llm, text(70), params, choices=3, prompt_logprobs=echo).start()
    assert [len(x.token_ids) for x in listener.outputs] == [settings.get("max_tokens", 0)] * 3
    kinds = [[type(event) for event in events] for events in listener.events]
    assert kinds == [[Echo, Output] if echo else [Output], [Output], [Output]]
    assert pages_in_use(llm) == 0


@pytest.mark.parametrize("at", [0, 1, 4])
def test_the_other_choices_go_on_when_the_first_is_cancelled(llm, tiny_folder, at):
    listener = Listener(llm, text(300), SEEDED, choices=3)
    watch(llm, lambda step: step == at and listener.job.cancel(0))
    listener.start()
    settle()
    first, *others = listener.events
    alone = choices(LLM(tiny_folder, threads=1, draft="off"), text(300), count=3)
    assert (first, [bits(output) for [output] in others]) == ([], alone[1:])


def test_choices_that_outnumber_the_places_take_turns(llm, tiny_folder):
    llm._engine.limit_running(1)
    assert choices(llm, text(70)) == choices(LLM(tiny_folder, threads=1, draft="off"), text(70))


@pytest.mark.parametrize("length", [1, 2, 128, 129, 300])
def test_echo_scores_every_token_of_a_prompt_that_is_cached(llm, length):
    plain = llm.generate(text(length), SEEDED)
    listener = Listener(llm, text(length), SEEDED, prompt_logprobs=70).start()
    assert bits(listener.outputs[0]) == bits(plain)
    [[echo, _]] = listener.events
    assert [x.token_id for x in echo.logprobs] == text(length)[1:]
    assert [x.logprob for x in echo.logprobs] == llm.score(text(length))
    assert all(len(x.top) == 70 and x.top.get(x.token_id, x.logprob) == x.logprob for x in echo.logprobs)


def test_echo_keeps_no_row_of_logits(tmp_path):
    vocabulary, length = 8192, 500
    llm = LLM(tiny.write_folder(tmp_path, vocab_size=vocabulary), threads=1, draft="off", prefill_chunk=16)
    tracemalloc.start()
    try:
        answer(llm, text(length), SEEDED, prompt_logprobs=5)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * vocabulary * length / 10


def test_cancelling_in_prefill_stops_within_a_step_and_a_retry_goes_on_from_there(llm, tiny_folder):
    listener = Listener(llm, text(600), SEEDED, choices=2)
    rows = watch(llm, lambda step: step == 1 and listener.job.cancel())
    listener.start()
    settle()
    assert (rows, listener.events, pages_in_use(llm)) == ([128, 128], [[], []], 0)
    retry = llm.generate(text(600), SEEDED)
    assert retry.stats.cached_tokens == 256
    assert bits(retry) == bits(LLM(tiny_folder, threads=1, draft="off").generate(text(600), SEEDED))


def test_a_request_for_no_tokens_warms_the_cache(llm):
    assert answer(llm, text(200), replace(SEEDED, max_tokens=0)).finish_reason == "length"
    assert llm.generate(text(210), SEEDED).stats.cached_tokens == 200


def test_a_request_may_do_without_the_cache(llm):
    warm = answer(llm, text(100), SEEDED)
    rows = watch(llm)
    cold = answer(llm, text(100), SEEDED, use_cache=False)
    assert (cold.stats.cached_tokens, rows[0], bits(cold)) == (0, 100, bits(warm))


def test_a_request_may_do_without_drafts_beside_one_that_has_them(tiny_folder):
    llm = LLM(tiny_folder, threads=1, draft=["auto", "self"], draft_rows=4)
    params = replace(SEEDED, regex="hello there [a-z]+")
    pair = start_together(llm, [Listener(llm, text(20), params, draft=x) for x in (False, True)])
    [plain], [drafted] = (x.outputs for x in pair)
    assert plain.stats.drafted == 0 < drafted.stats.accepted
    assert bits(plain) == bits(drafted)


@pytest.mark.parametrize("draft", ["off", ["auto", "self"]], ids=str)
@pytest.mark.parametrize("chunk", [8, 128])
@pytest.mark.parametrize(
    ("settings", "extras"),
    [
        ({}, {"choices": 4}),
        ({}, {"prompt_logprobs": 2, "choices": 2}),
        ({}, {"use_cache": False}),
        ({"regex": "([a-c]+ the user )+"}, {"thinking": Thinking(inside=True, budget=9), "choices": 2}),
    ],
    ids=["choices", "echo", "no-cache", "thinking"],
)
def test_preemption_changes_no_event(llm, tiny_folder, settings, extras, chunk, draft):
    def heard(listener):
        settle()
        return [[bits(x) if isinstance(x, Output) else x for x in events] for events in listener.events]

    params = replace(SEEDED, max_tokens=60, **settings)
    tight = with_pages(tiny_folder, 5, threads=1, prefill_chunk=chunk, draft=draft, draft_rows=2)
    rivals = [Listener(tight, text(58, n), replace(SEEDED, max_tokens=100), draft=False) for n in (1, 2)]
    squeezed = start_together(tight, [*rivals, Listener(tight, text(180), params, **extras)])[-1]
    assert heard(squeezed) == heard(Listener(llm, text(180), params, **extras).start())
    assert squeezed.job.stats.preemptions > 0
    assert pages_in_use(tight) == 0


def test_a_receiver_that_fails_cancels_only_its_own_request(llm, caplog):
    def closed(choice, event):
        raise RuntimeError("the loop is closed")

    job, rows = Listener(llm, text(9), replace(SEEDED, max_tokens=500), stream=True).job, watch(llm)
    job.start(closed)
    settle()
    assert (len(rows), pages_in_use(llm)) == (1, 0)
    assert "the loop is closed" in caplog.text
    assert len(llm.generate(text(9), SEEDED).token_ids) == SEEDED.max_tokens


def test_a_job_starts_once(llm):
    listener = Listener(llm, text(9), SEEDED).start()
    with pytest.raises(ForerunError, match="started already"):
        listener.start()
    assert len(listener.outputs[0].token_ids) == SEEDED.max_tokens


def test_the_status_counts_requests_and_pages(llm):
    seen = []
    llm._engine.limit_running(1)
    watch(llm, lambda step: seen.append(llm._engine.status()))
    Listener(llm, text(100), replace(SEEDED, max_tokens=1), choices=3).start()
    settle()
    during, after = seen[0], llm._engine.status()
    assert (during.running, during.waiting, during.pages_used, during.pages_idle) == (1, 2, 2, 0)
    assert (after.running, after.waiting, after.pages_used, after.pages_idle) == (0, 0, 0, 2)
    assert after.failure is None


def test_an_output_names_what_stopped_it(reciting):
    llm = reciting([*tiny.build_tokenizer().encode("?abc").ids, tiny.EOS])
    endings = [({}, tiny.EOS), ({"stop": ["x", "bc"]}, "bc"), ({"max_tokens": 2}, None)]
    for settings, cause in [*endings, ({"stop": "<|im_end|>"}, "<|im_end|>")]:
        assert llm.generate("?", SamplingParams(temperature=0, **settings)).stopped_by == cause
