"""A recurrent state beside the pages: what is reused, what it costs, and that no bit changes."""

from dataclasses import replace

import families
import pytest
import tiny
from engine.rig import Listener, Oracle, bits, core_of, pages_in_use, settle, text, watch, with_pages

from forerun import LLM, ForerunError, SamplingParams
from forerun.options import Options
from forerun.runtime.memory import Footprint, divide

PARAMS = SamplingParams(max_tokens=12, temperature=1.0, seed=3, logprobs=2, ignore_eos=True)
SYSTEM, END = text(70, 1), tiny.EOS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.write(families.HYBRID, tmp_path_factory.mktemp("hybrid"))


def load(folder, **options):
    return LLM(folder, **{"threads": 1, "draft": "off"} | options)


def reused(llm, folder, prompt):
    output = llm.generate(prompt, PARAMS)
    assert bits(output) == bits(load(folder).generate(prompt, PARAMS))
    return output.stats.cached_tokens


def test_a_conversation_resumes_at_the_last_boundary_that_it_shares(folder):
    llm, asked = load(folder), [*SYSTEM, END, *text(30, 2), END]
    prompt = [*asked, 5, 1, 6, 7]  # the control token that opens the answer makes no boundary of its own
    rows = watch(llm)
    answer = llm.generate(prompt, PARAMS).token_ids
    assert rows[:4] == [71, 31, 3, 1]
    assert reused(llm, folder, prompt) == len(prompt) - 1
    assert reused(llm, folder, [*prompt, *answer, END, 9]) == len(prompt) + len(answer) - 1
    assert reused(llm, folder, [*asked, 5, 1, *text(20, 3)]) == len(asked)  # the answer was rewritten
    assert reused(llm, folder, [*SYSTEM, END, *text(25, 2), 4, 4]) == len(SYSTEM) + 1
    assert reused(llm, folder, [*SYSTEM[:69], 4, 4]) == 0


def test_requests_that_arrive_together_run_their_system_message_once(folder):
    outputs = load(folder, prefill_chunk=32).generate_many(
        [[*SYSTEM, END, *text(9, n)] for n in range(4)], PARAMS
    )
    assert [x.stats.cached_tokens for x in outputs] == [0, 71, 71, 71]


@pytest.mark.parametrize(("states", "cached"), [(1, 0), (2, 69), (8, 69)])
def test_choices_share_their_prompt_as_far_as_the_states_allow(folder, states, cached):
    roomy, tight = (with_pages(folder, 20, count, threads=1) for count in (20, states))
    expected, outputs = (Listener(llm, SYSTEM, PARAMS, choices=3).start().outputs for llm in (roomy, tight))
    assert [bits(x) for x in outputs] == [bits(x) for x in expected]
    assert outputs[1].stats.cached_tokens == cached
    assert core_of(tight).runner.cache.states.size <= states


@pytest.mark.parametrize("at", [1, 4, 7])
def test_the_state_stops_where_the_text_does_inside_an_accepted_block(folder, at):
    prompt = text(60)
    whole = load(folder).generate(prompt, PARAMS).token_ids
    llm = load(folder)
    Oracle(llm, [prompt + whole], depths=[10])
    output = llm.generate(prompt, replace(PARAMS, stop_token_ids=[whole[at]]))
    assert (output.token_ids, output.stats.steps) == (whole[: at + 1], 1)
    assert reused(llm, folder, prompt + whole) == len(prompt) + at


def test_conversations_that_take_turns_do_not_evict_each_other(folder):
    """Each turn leaves five checkpoints, and the sixteen that are kept must serve five conversations."""
    llm, chats = load(folder), [[*text(70, seed), END] for seed in range(5)]
    for turn in range(3):
        for chat in chats:
            chat += [*text(12, turn), END, *text(12, 9), END]
            output = llm.generate([*chat, 5, 6, 7], replace(PARAMS, max_tokens=2))
            assert output.stats.cached_tokens >= 71 * bool(turn)


def test_checkpoints_go_when_they_are_old_and_with_their_pages(folder):
    llm, params = with_pages(folder, 20, 5, threads=1), replace(PARAMS, max_tokens=1)
    for seed in range(6):  # each leaves two, of which the second saves one token
        llm.generate(text(20, seed), params)
    assert [llm.generate(text(20, seed), params).stats.cached_tokens for seed in (3, 0)] == [19, 0]
    settle()
    core_of(llm).runner.cache.clear()
    assert (core_of(llm).runner.cache.states.taken, pages_in_use(llm)) == (0, 0)


def test_a_hybrid_drafts_for_its_twin_without_a_miss(folder):
    llm = load(folder, draft="self", weights="q8", draft_weights="q8", draft_rows=12, draft_branches=1)
    for output in llm.generate_many(
        [text(1), text(60), text(130)], replace(PARAMS, temperature=0, max_tokens=40)
    ):
        assert output.stats.accepted == output.stats.drafted > 30


def test_a_cached_prompt_is_scored_whole(folder):
    llm, prompt = load(folder), [*SYSTEM, END, *text(20, 2)]
    plain = llm.generate(prompt, PARAMS)
    listener = Listener(llm, prompt, PARAMS, prompt_logprobs=1).start()
    assert bits(listener.outputs[0]) == bits(plain)
    assert [x.logprob for x in listener.events[0][0].logprobs] == llm.score(prompt)


def test_costs_are_measured_on_a_hybrid(folder, tmp_path):
    llm = load(folder, draft="self", draft_costs=tmp_path / "costs.json")
    assert (core_of(llm).runner.costs.pinned, core_of(llm).runner.cache.states.taken) == (True, 0)


def test_a_state_in_f16_is_smaller_and_near(folder):
    """With quantized weights the rounding of activations would drown the difference."""
    full, half = (load(folder, weights="bf16", recurrent_state=form) for form in ("f32", "f16"))
    assert core_of(half).runner.plan.cache.state.nbytes < 0.7 * core_of(full).runner.plan.cache.state.nbytes
    assert half.score(SYSTEM) != full.score(SYSTEM)
    assert half.score(SYSTEM) == pytest.approx(full.score(SYSTEM), abs=0.03)


@pytest.mark.parametrize(
    ("budget", "context", "limits"),
    [(1101, None, (1, 1)), (2600, None, (1200, 4)), (2600, 64 * 1400, (1400, 2))],
)
def test_states_and_pages_share_one_budget(budget, context, limits):
    found = divide(budget, [Footprint(1000, 1, 0, 100)], 0, 1 << 20, "m", Options(context=context))
    assert (found.pages, found.states) == limits


def test_a_budget_with_no_room_for_a_state_is_refused():
    with pytest.raises(ForerunError, match="m needs"):
        divide(1100, [Footprint(1000, 1, 0, 100)], 0, 1 << 20, "m", Options())
