"""The shape and the budget of drafting, and answers that end inside a block of guesses."""

from collections import Counter
from dataclasses import replace

import pytest
import tiny
from engine.rig import Knowing, bits, core_of, draft_runners, text, with_pages, write_costs
from speculate.drafting import GREEDY, SEEDED

from forerun import LLM
from forerun.speculate.tree import ROOT

PROMPTS = [text(30, seed) for seed in range(8)]


def batches(runner):
    """A list that gains the (tokens, parents) of each segment of each pass."""
    seen, run = [], runner.backend.run

    def recorded(batch):
        seen.append([(list(x.tokens), list(x.parents)) for x in batch])
        return run(batch)

    runner.backend.run = recorded
    return seen


def shapes(llm):
    """The most rows, the greatest depth and the most siblings in any tree of a few answers."""
    seen = batches(core_of(llm).runner)
    llm.generate_many(PROMPTS[:2], replace(SEEDED, max_tokens=30))
    trees = [parents for batch in seen for _, parents in batch if parents]

    def depth(parents, node):
        return 0 if node == ROOT else 1 + depth(parents, parents[node])

    return (
        max(map(len, trees)),
        max(depth(tree, node) for tree in trees for node in range(len(tree))),
        max(max(Counter(tree).values()) for tree in trees),
    )


@pytest.mark.parametrize("verify", ["coupled", "naive", "specinfer"])
@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"draft_rows": 1}, (1, 1, 1)),
        ({"draft_rows": 5, "draft_branches": 1}, (5, 5, 1)),
        ({"draft_rows": 5, "draft_split": 1.0}, (5, 5, 1)),
        ({"draft_rows": 3, "draft_depth": 1}, (3, 1, 3)),
        ({"draft_rows": 20, "draft_depth": 2, "draft_branches": 2}, (6, 2, 2)),
    ],
)
def test_trees_reach_the_shape_asked_for_and_no_more(tiny_folder, verify, options, most):
    assert shapes(LLM(tiny_folder, threads=1, draft="self", verify=verify, **options)) == most


def test_depth_and_branches_also_bound_a_budgeted_tree(tiny_folder, tmp_path):
    options = {"draft_depth": 2, "draft_branches": 1, "draft_costs": write_costs(tmp_path)}
    assert shapes(LLM(tiny_folder, threads=1, draft="self", **options)) == (2, 2, 1)


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
def test_the_largest_trees_of_many_callers_fit_in_the_smallest_batch(llm, tiny_folder, verify):
    drafted = LLM(tiny_folder, threads=1, draft="self", verify=verify, draft_rows=64, prefill_chunk=1)
    prompts, params = [text(1, seed) for seed in range(32)], replace(GREEDY, max_tokens=6)
    outputs = drafted.generate_many(prompts, params)
    assert [bits(x) for x in outputs] == [bits(x) for x in llm.generate_many(prompts, params)]


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
def test_the_counts_add_up(tiny_folder, kin_folder, verify):
    llm = LLM(tiny_folder, threads=1, draft=["auto", kin_folder], draft_rows=6, verify=verify)
    seen = batches(core_of(llm).runner)
    *_, last = pieces = list(llm.stream(PROMPTS[0], SEEDED))
    output, stats = last.output, last.output.stats
    assert [name for piece in pieces for name in piece.guessed_by] == output.guessed_by
    assert {None, "model"} <= set(output.guessed_by) <= {None, "model", "lookup", "recycle"}
    assert output.guessed_by[0] is None
    assert output.guessed_by.count(None) == stats.steps == len(seen)
    assert stats.steps + stats.accepted == len(output.token_ids) == len(output.guessed_by)
    assert stats.drafted == sum(len(parents) for [(_, parents)] in seen)


@pytest.mark.parametrize("verify", ["coupled", "naive", "specinfer"])
def test_a_right_prediction_is_accepted_and_a_wrong_one_changes_nothing(reciting, verify):
    llm = reciting("Qwxyz1234567", {"draft": "lookup", "draft_rows": 16, "verify": verify})
    plain, right, wrong = (
        llm.generate("Q", replace(GREEDY, max_tokens=11, prediction=prediction))
        for prediction in (None, "wxyz1234567", "wx7z<|im_end|>21")
    )
    assert bits(right) == bits(wrong) == bits(plain)
    assert plain.stats.steps == 11
    assert right.stats.steps <= 3
    assert set(right.guessed_by) == {None, "lookup"}


def test_recycling_guesses_an_answer_that_it_has_seen(tiny_folder):
    llm = LLM(tiny_folder, threads=1, draft="recycle", draft_rows=4)
    first, again = (llm.generate(PROMPTS[0], SEEDED) for _ in range(2))
    assert bits(again) == bits(first)
    assert again.guessed_by.count("recycle") > first.stats.accepted + 20


def test_an_end_of_text_inside_a_block_ends_everything_there(reciting):
    chain = [70, 71, 72, 73, tiny.EOS, 74, 75, 76]
    llm = reciting(chain, {"draft": Knowing([chain]), "draft_rows": 8})
    output = llm.generate(chain[:1], replace(GREEDY, ignore_eos=False))
    assert (output.token_ids, output.finish_reason, output.stats.steps) == (chain[1:5], "stop", 2)
    assert [x.token_id for x in output.logprobs] == chain[1:5]
    assert output.stats.accepted == 3
    assert llm.generate(chain, replace(GREEDY, max_tokens=1)).stats.cached_tokens == 4


@pytest.mark.parametrize(
    ("max_tokens", "answer", "reason"),
    [(4, "wxyz", "length"), (5, "wxy", "stop"), (9, "wxy", "stop"), (3, "wxy", "length")],
)
def test_of_a_stop_string_and_the_limit_in_one_block_the_earlier_wins(reciting, max_tokens, answer, reason):
    llm = reciting("Qwxyz1234567", {"draft": "self", "draft_rows": 10, "draft_branches": 1})
    output = llm.generate("Q", replace(GREEDY, max_tokens=max_tokens, stop="z1"))
    assert (output.text, output.finish_reason, output.stats.steps) == (answer, reason, 2)


def test_penalties_and_bias_follow_each_guess_along_its_path(llm, tiny_folder):
    letters = dict.fromkeys(range(70, 82), 40.0)
    params = replace(SEEDED, max_tokens=12, logit_bias=letters, presence_penalty=80, post_sampling_probs=True)
    plain = llm.generate(PROMPTS[0], params)
    drafted = LLM(tiny_folder, threads=1, draft=Knowing([PROMPTS[0] + plain.token_ids]), draft_rows=16)
    output = drafted.generate(PROMPTS[0], params)
    assert (sorted(output.token_ids), output.stats.steps) == (list(letters), 2)
    assert bits(output) == bits(plain)


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
def test_accepted_tokens_have_the_targets_log_probabilities(llm, tiny_folder, kin_folder, verify):
    drafted = LLM(tiny_folder, threads=1, draft=kin_folder, draft_rows=6, verify=verify)
    output = drafted.generate(PROMPTS[0], SEEDED)
    assert output.stats.accepted > 10
    assert [x.logprob for x in output.logprobs] == llm.score(PROMPTS[0] + output.token_ids)[-60:]


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
@pytest.mark.parametrize("bound", ["context", "memory"])
@pytest.mark.parametrize("left", [1, 2, 3, 4, 20])
def test_a_tree_shrinks_at_the_end_of_the_context(llm, tiny_folder, bound, left, verify):
    options = {"threads": 1, "draft": "self", "draft_rows": 16, "verify": verify}
    drafted = (
        with_pages(tiny_folder, 1, **options)
        if bound == "memory"
        else LLM(tiny_folder, context=64, **options)
    )
    prompt = text(64 - left)
    assert bits(drafted.generate(prompt, GREEDY)) == bits(
        llm.generate(prompt, replace(GREEDY, max_tokens=left))
    )


def priced(llm, prompts, params):
    """What the passes of the target and of its drafts cost, in seconds by their pinned curves."""
    seconds = []
    for runner in (core_of(llm).runner, *draft_runners(llm)):

        def run(batch, run=runner.backend.run, costs=runner.costs):
            seconds.append(costs.seconds(*costs.load([(x.start, len(x.tokens), x.logits) for x in batch])))
            return run(batch)

        runner.backend.run = run
    llm.generate_many(prompts, params)
    return sum(seconds)


@pytest.mark.parametrize("sequences", [1, 8])
@pytest.mark.parametrize("row_price", [1e-7, 1e-6], ids=["cheap rows", "dear rows"])
@pytest.mark.parametrize("useless", ["model", "user"])
def test_a_useless_draft_is_soon_given_up(tiny_folder, tmp_path, useless, row_price, sequences):
    draft = Knowing([]) if useless == "user" else tiny.write_folder(tmp_path / "stranger", seed=7)
    costs, params = write_costs(tmp_path, row_price, draft_share=0.1), replace(GREEDY, max_tokens=128)
    plain, drafted = (
        priced(LLM(tiny_folder, threads=1, draft=x, draft_costs=costs), PROMPTS[:sequences], params)
        for x in ("off", draft)
    )
    assert drafted < 1.03 * plain


def test_a_good_draft_is_used_and_pays(tiny_folder, tmp_path):
    costs = write_costs(tmp_path, 1e-7, draft_share=0.1)
    plain, drafted = (
        priced(LLM(tiny_folder, threads=1, draft=x, draft_costs=costs), PROMPTS[:1], SEEDED)
        for x in ("off", "self")
    )
    assert drafted < 0.75 * plain


def test_acceptance_holds_for_each_of_eight_requests_at_once(tiny_folder):
    llm = LLM(tiny_folder, threads=1, draft="self", draft_rows=4)
    alone = [llm.generate(prompt, SEEDED).stats for prompt in PROMPTS]
    for own, output in zip(alone, llm.generate_many(PROMPTS, SEEDED), strict=True):
        assert output.stats.accepted > 0.8 * own.accepted > 20


@pytest.mark.parametrize("useless", ["user", "model"])
def test_a_useless_draft_gets_no_fresh_start_from_each_short_request(tiny_folder, tmp_path, useless):
    draft = Knowing([]) if useless == "user" else tiny.write_folder(tmp_path / "stranger", seed=7)
    costs, params = write_costs(tmp_path, 1e-7, draft_share=0.1), replace(GREEDY, max_tokens=8)
    plain, drafted = (
        sum(priced(llm, [prompt], params) for prompt in PROMPTS * 4)
        for llm in (LLM(tiny_folder, threads=1, draft=x, draft_costs=costs) for x in ("off", draft))
    )
    assert drafted < 1.03 * plain


@pytest.mark.parametrize("stage", ["propose", "learn"])
def test_a_fault_in_a_built_in_drafter_costs_only_speed(tiny_folder, monkeypatch, caplog, stage):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr(f"forerun.speculate.drafters.recycle.Recycle.{stage}", fail)
    plain, drafted = (LLM(tiny_folder, threads=1, draft=x, draft_rows=3) for x in ("off", "auto"))
    for prompt in PROMPTS[:2]:
        assert drafted.generate(prompt, SEEDED).token_ids == plain.generate(prompt, SEEDED).token_ids
    assert caplog.text.count("drafting failed") == 1
