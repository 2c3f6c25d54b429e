"""Heads that guess a block in one pass: DFlash and DSpark."""

import json
from dataclasses import replace

import block_heads
import families
import numpy as np
import pytest
import torch
from block_heads import CASES, Case
from engine.rig import Listener, bits, core_of, pages_in_use, settle, text, watch, with_pages, write_costs
from speculate.drafting import GREEDY, SEEDED, check_failing_head, record_answers, toy, toy_texts
from torch.nn.functional import cross_entropy

from forerun import LLM
from forerun.speculate.drafters.block import BlockProposer

TOYS = {
    "dflash": Case(reads=(1,), depth=2, sliding=(True,), window=6, causal=False),
    "dspark": Case(
        "DeepSpec", size=4, reads=(1,), depth=2, sliding=(True,), window=5, causal=False, markov="vanilla"
    ),
}


def fit(parameters, steps, loss):
    optimizer = torch.optim.Adam(parameters, 6e-3)
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A hybrid that writes the toy language, and then a head of each kind that has learnt from its states."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = families.build(families.HYBRID, linear_num_value_heads=2, **layers)
    tokens = torch.tensor(toy_texts(15))
    with torch.no_grad():  # so that it leans on the convolution, which works at any depth
        model.model.layers[1].self_attn.o_proj.weight.zero_().requires_grad_(False)
        model.model.layers[0].linear_attn.A_log.fill_(1)
    fit(
        model.parameters(),
        30,
        lambda _: cross_entropy(model(tokens[:, :9]).logits[:, 1:].mT, tokens[:, 2:10]),
    )
    states = model.requires_grad_(False)(tokens, output_hidden_states=True).hidden_states

    def head(case):
        w = {name: x.requires_grad_() for name, x in block_heads.weights(case).items()}

        def loss(step):
            at = 7 + step % 3
            guessed = block_heads.logits(case, w, model, [x[:, :at] for x in states], tokens[:, at:])
            return cross_entropy(guessed.mT, tokens[:, at + 1 : at + 5])

        fit(w.values(), 80, loss)
        return block_heads.write(tmp_path_factory.mktemp("head"), case, w, is_causal=False)

    return families.save(model, tmp_path_factory.mktemp("toy")), {kind: head(x) for kind, x in TOYS.items()}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A random target in torch, and its folder."""
    model = families.build("qwen3", num_hidden_layers=4)
    return model, families.save(model, tmp_path_factory.mktemp("target"))


@pytest.fixture
def heard(monkeypatch):
    return record_answers(monkeypatch, BlockProposer)


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
@pytest.mark.parametrize("kind", TOYS)
def test_a_trained_head_gets_whole_blocks_right_and_changes_no_bit(trained, kind, verify):
    (folder, heads), prompts = trained, [toy(1, 3, 9), toy(0, 1, 70), toy(2, 2, 130)]
    plain = LLM(folder, threads=1, draft="off").generate_many(prompts, GREEDY)
    assert plain[0].token_ids == toy(1, 3, 69)[9:]
    llm = LLM(folder, threads=1, draft=heads[kind], draft_rows=4, draft_branches=1, verify=verify)
    for warm in (False, True):
        outputs = llm.generate_many(prompts, GREEDY)
        assert [bits(x) for x in outputs] == [bits(x) for x in plain]
        assert outputs[-1].stats.cached_tokens == 129 * warm
        for output in outputs:
            assert output.stats.accepted_by[kind] >= 0.9 * output.stats.drafted > 40


@pytest.mark.parametrize("kind", TOYS)
def test_the_budget_takes_a_block_in_one_pass(trained, kind, tmp_path):
    costs = json.loads((path := write_costs(tmp_path)).read_text())
    costs["models"][kind] = costs["models"]["mtp"]
    path.write_text(json.dumps(costs))
    llm, passes = LLM(trained[0], threads=1, draft=trained[1][kind], draft_costs=path), []
    backend = core_of(llm).speculator.proposers[0].runner.backend
    run, backend.run = backend.run, lambda batch: passes.append(batch) or run(batch)
    stats = llm.generate(toy(1, 1, 9), GREEDY).stats
    assert len(passes) <= stats.steps <= 16


@pytest.mark.parametrize("name", ["z-lab, sliding", "DeepSpec, rnn", "speculators, few tokens"])
@torch.no_grad()
def test_a_heads_answers_are_those_of_torch_on_the_whole_text(pair, tmp_path, heard, monkeypatch, name):
    """Across chunks, batches, page edges, branches, cached prefixes, and steps in which it was not asked."""
    (model, folder), case, w = pair, CASES[name], block_heads.weights(CASES[name])
    monkeypatch.setattr(BlockProposer, "suits", lambda self, context: not 70 < len(context.tokens) < 90)
    monkeypatch.setattr("forerun.speculate.finder.shrunk", lambda checkpoint, weights: checkpoint)
    draft, options = [block_heads.write(tmp_path, case), "recycle"], {"threads": 1, "weights": "bf16"}
    llm = LLM(folder, draft=draft, draft_rows=20, prefill_chunk=40, **options)
    params = replace(SEEDED, max_tokens=40, logit_bias=dict.fromkeys(range(70, 74), 20.0))
    prompts = [text(1), text(60, 1), text(120, 2)]
    outputs = llm.generate_many(prompts, params)
    plain = LLM(folder, draft="off", **options).generate_many(prompts, params)
    assert [bits(x) for x in outputs] == [bits(x) for x in plain]
    assert sum(x.stats.accepted for x in outputs) > 5
    again = llm.generate([*prompts[1], *outputs[1].token_ids[:35], 9], replace(params, max_tokens=10))
    assert again.stats.cached_tokens == 95

    checked, tokens_of = heard[:: len(heard) // 40], w.get("d2t", 0) + torch.arange(case.guessed)
    assert sum(len(path) > 1 for _, path, _, _ in checked) > 3
    for tokens, path, ids, values in checked:
        states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        ahead = torch.tensor([[tokens[-1], *path, *[0] * case.size]])
        expected = block_heads.logits(case, w, model, states, ahead)[0, len(path)]
        by_token = dict(zip(tokens_of.tolist(), expected.tolist(), strict=True))
        assert np.allclose([by_token[token] for token in ids], values, atol=0.03)
        assert abs(values[0] - expected.max()) < 0.03


@pytest.mark.parametrize("name", ["z-lab", "DeepSpec, gated"])
def test_under_specinfer_a_heads_logits_do_not_depend_on_the_cache(pair, tmp_path, heard, name):
    llm = LLM(pair[1], threads=1, draft=block_heads.write(tmp_path, CASES[name]), verify="specinfer")

    def run(prompt):
        heard.clear()
        output = llm.generate(prompt, replace(SEEDED, max_tokens=12))
        return output, (bits(output), list(heard))

    prompt = [*text(60), *run(text(60))[0].token_ids, 9, 9]
    warm, first = run(prompt)
    settle()
    core_of(llm).runner.cache.clear()
    cold, second = run(prompt)
    assert first == second
    assert (warm.stats.cached_tokens, cold.stats.cached_tokens, cold.stats.drafted > 10) == (71, 0, True)


def test_a_head_finds_its_keys_in_an_answer_that_is_under_way(pair, tmp_path):
    """Nobody asks the head about the first request, so its rows wait. An unwritten slot is NaN here."""
    llm = LLM(pair[1], device="reference", draft=block_heads.write(tmp_path, CASES["DeepSpec"]), draft_rows=1)
    params = replace(GREEDY, max_tokens=10)
    written = LLM(pair[1], device="reference", draft="off").generate(text(6), params).token_ids
    second, arrivals = Listener(llm, [*text(6), *written[:5], 9], replace(GREEDY, max_tokens=3)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm._engine._driver, "submit", arrivals.extend)
        second.start()
    watch(llm, lambda step: step == 6 and core_of(llm).scheduler.add(*arrivals))
    Listener(llm, text(6), params, draft=False).start()
    stats = second.outputs[0].stats
    assert (stats.cached_tokens, stats.drafted) == (11, 1)


@pytest.mark.parametrize("kind", TOYS)
def test_a_block_is_cut_short_at_the_end_of_the_context(trained, kind, heard, caplog):
    llm = with_pages(trained[0], 1, threads=1, context=64, draft=trained[1][kind], draft_rows=4)
    for length in range(57, 62):
        heard.clear()
        assert llm.generate(toy(1, 3, length), GREEDY).token_ids == toy(1, 3, 64)[length:]
        assert heard
    assert not caplog.text


def test_a_head_goes_on_after_preemption(trained):
    llm = with_pages(trained[0], 3, threads=1, draft=trained[1]["dspark"], draft_rows=4, draft_branches=1)
    outputs = llm.generate_many([toy(0, 1, 58), toy(1, 3, 58)], GREEDY)
    assert outputs[1].stats.preemptions
    assert outputs[1].token_ids == toy(1, 3, 118)[58:]
    assert outputs[1].stats.accepted >= 0.85 * outputs[1].stats.drafted > 35
    settle()
    assert pages_in_use(llm) == 0


def test_a_gemma_head_drafts_beside_sliding_windows(tmp_path, heard):
    folder = families.write("gemma4_unified_text", tmp_path / "target")
    draft, prompts = block_heads.write(tmp_path, CASES["DeepSpec, Gemma"]), [text(150), text(3, 1)]
    outputs = LLM(folder, threads=1, draft=draft, draft_rows=3).generate_many(prompts, SEEDED)
    plain = LLM(folder, threads=1, draft="off").generate_many(prompts, SEEDED)
    assert [bits(x) for x in outputs] == [bits(x) for x in plain]
    assert sum(not path for _, path, _, _ in heard) > 60


@pytest.mark.parametrize("passes", [0, 2])  # in the prompt, and in drafting
def test_a_head_that_fails_is_dropped_and_costs_no_request(pair, tmp_path, passes, caplog):
    check_failing_head(pair[1], block_heads.write(tmp_path, CASES["z-lab"]), text(20), passes, caplog)
