"""Heads that read the target's hidden states: MTP and EAGLE-3."""

from dataclasses import replace

import eagle_head
import families
import numpy as np
import pytest
import tiny
import torch
from engine.rig import Listener, bits, core_of, pages_in_use, settle, text, watch, with_pages, write_costs
from speculate.drafting import GREEDY, SEEDED, check_failing_head, record_answers, toy, toy_texts

from forerun import LLM, ForerunError
from forerun.backends.cpu import CpuBackend
from forerun.load import choose_forms
from forerun.models import open_checkpoint, record_head, record_plan, record_side_head
from forerun.plan.batch import Capacity, Segment
from forerun.plan.passes import expose
from forerun.speculate.drafters.head import HeadProposer

TEXTS = torch.tensor(toy_texts(10))


def train(parameters, logits, steps=50):
    """`logits()` gives the target's for each token, then its head's from the second on, and so on deeper."""
    optimizer = torch.optim.Adam(parameters, 6e-3)
    for _ in range(steps):
        loss = sum(
            torch.nn.functional.cross_entropy(x[:, 1:].mT, TEXTS[:, depth + 2 :])
            for depth, x in enumerate(logits())
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def mtp_logits(model, mtp):
    states = [mtp.read(TEXTS[:, :-1])]
    for depth in (1, 2):
        states.append(mtp(TEXTS[:, depth:-1], states[-1][:, :-1]))
    return [model.lm_head(states[0]), *map(mtp.logits, states[1:])]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A hybrid and its head, trained together. The head also learns to go on from its own hidden state."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = families.build(families.HYBRID, linear_num_value_heads=2, **layers)
    mtp = families.build_mtp(model)
    with torch.no_grad():  # so that it leans on the convolution, which works at any depth
        for attention in (model.model.layers[1].self_attn, mtp.layers[0].self_attn):
            attention.o_proj.weight.zero_().requires_grad_(False)
        model.model.layers[0].linear_attn.A_log.fill_(1)
    train([*model.parameters(), *mtp.parameters()], lambda: mtp_logits(model, mtp))
    return families.save(model, tmp_path_factory.mktemp("trained"), mtp)


@pytest.fixture(scope="module")
def random_hybrid(tmp_path_factory):
    return families.write(families.HYBRID, tmp_path_factory.mktemp("hybrid"), mtp=True)


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
def test_a_trained_head_is_nearly_always_right_and_changes_no_bit(trained, verify):
    prompts = [toy(1, 3, 6), toy(0, 1, 70), toy(2, 2, 130)]
    plain = LLM(trained, threads=1, draft="off").generate_many(prompts, GREEDY)
    assert plain[0].token_ids == toy(1, 3, 66)[6:]
    llm = LLM(trained, threads=1, draft="mtp", draft_rows=2, draft_branches=1, verify=verify)
    for warm in (False, True):
        outputs = llm.generate_many(prompts, GREEDY)
        assert [bits(x) for x in outputs] == [bits(x) for x in plain]
        assert outputs[-1].stats.cached_tokens == 129 * warm
        for output in outputs:
            assert output.stats.accepted_by["mtp"] >= 0.9 * output.stats.drafted > 30


def test_a_trained_head_in_nemotrons_form_gives_three_tokens_a_step(tmp_path):
    model = families.build("nemotron_h", num_hidden_layers=3, hybrid_override_pattern="M*E", chunk_size=9)
    mtp = families.build_mtp(model)
    with torch.no_grad():  # as in `trained`
        for attention in (model.model.layers[1].mixer, mtp.layer.mtp_block[0].mixer):
            attention.o_proj.weight.zero_().requires_grad_(False)
        model.model.layers[0].mixer.A_log.fill_(3)
    train([*model.parameters(), *mtp.parameters()], lambda: mtp_logits(model, mtp))
    assert tokens_a_step(families.save(model, tmp_path, mtp), "mtp") > 2.7


def test_an_eagle_head_trained_with_the_speculators_defaults_gives_three_tokens_a_step(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    model, settings = families.build("lfm2", **layers), eagle_head.SPECULATORS
    folder = families.write_eagle(tmp_path / "head", guessed=tiny.VOCAB_SIZE, **settings)
    w = {name: torch.tensor(x, requires_grad=True) for name, x in tiny.read_tensors(folder) if name != "d2t"}
    with torch.no_grad():  # as in `trained`
        for output in (
            model.model.layers[1].self_attn.out_proj.weight,
            w["midlayer.self_attn.o_proj.weight"],
        ):
            output.zero_().requires_grad_(False)

    def logits():
        target = model(TEXTS[:, :-1], use_cache=False, output_hidden_states=True)
        x, rows = eagle_head.fused(w, [target.hidden_states[n] for n in (0, 1, 1)]), [target.logits]
        for depth in (1, 2):
            x, own = eagle_head.block(w, settings, model.model.embed_tokens(TEXTS[:, depth:-1]), x[:, :-1])
            rows.append(own)
        return rows

    train([*model.parameters(), *w.values()], logits)
    tiny.write_safetensors(folder / "model.safetensors", {name: x.detach().numpy() for name, x in w.items()})
    assert tokens_a_step(families.save(model, tmp_path / "model"), folder) > 2.7


def tokens_a_step(model, head):
    """With two guesses in a row, so at most three."""
    llm, prompt = LLM(model, threads=1, draft=head, draft_rows=2, draft_branches=1), toy(1, 3, 6)
    output = llm.generate(prompt, GREEDY)
    assert output.token_ids == toy(1, 3, 66)[6:]
    assert bits(output) == bits(LLM(model, threads=1, draft="off").generate(prompt, GREEDY))
    return len(output.token_ids) / output.stats.steps


def test_auto_takes_the_head_and_the_budget_uses_it(trained, tmp_path):
    output = LLM(trained, threads=1, draft_costs=write_costs(tmp_path)).generate(toy(1, 1, 4), GREEDY)
    assert output.stats.accepted_by["mtp"] >= 10
    assert output.stats.steps < 20


def fresh_reader(folder, eagle):
    """Gives the head's best logits after a text and a path of guesses, with nothing kept between calls."""
    checkpoint = choose_forms(open_checkpoint(folder), "q8")[0]
    if eagle:
        head = record_side_head(choose_forms(open_checkpoint(eagle, checkpoint), "q8")[0], checkpoint)
    else:
        head = record_head(checkpoint)
    capacity, pages = Capacity(256, 24), [0, 1, 2, 3]
    target = CpuBackend(expose(record_plan(checkpoint), head.reads), capacity, 1)
    first = target.companion(head.plan, capacity, own_cache=True)
    deeper = first.companion(head.deeper, capacity, own_cache=False)
    target.add_pages(4), first.add_pages(4)
    if not eagle:
        target.add_states(1)

    def read(tokens, path):
        hidden = target.run([Segment(tokens[:-1], 0, pages, [], 0, 0)]).named["hidden"][: len(tokens) - 1]
        logits = first.run(
            [Segment(tokens, 0, pages, [], 1, inputs={"hidden": np.vstack([0 * hidden[0], hidden])})]
        )
        state = logits.named["hidden"][len(tokens) - 1 :][:1].copy()
        for slot, token in enumerate(path, len(tokens)):
            logits = deeper.run([Segment([token], slot, pages, [], 1, inputs={"hidden": state})])
            state = logits.named["hidden"][:1].copy()
        ids = logits.top_ids[0] if head.ids is None else head.ids[logits.top_ids[0]]
        return ids.tolist(), logits.top_values[0].tolist()

    return read


@pytest.mark.parametrize("kind", ["mtp", "eagle", "sliding eagle"])
def test_a_heads_logits_are_those_of_a_fresh_reading(kind, random_hybrid, tiny_folder, tmp_path, monkeypatch):
    """Across chunks, batches, page edges, accepted branches, and steps in which it was not asked."""
    settings = eagle_head.SPECULATORS if kind == "sliding eagle" else {}
    eagle = families.write_eagle(tmp_path, **settings) if kind != "mtp" else None
    folder, answers = tiny_folder if eagle else random_hybrid, record_answers(monkeypatch, HeadProposer)
    monkeypatch.setattr(HeadProposer, "suits", lambda self, context: not 70 < len(context.tokens) < 110)
    options = {"draft_rows": 9, "draft_weights": "q8", "prefill_chunk": 40}
    llm = LLM(folder, threads=1, draft=[eagle or "mtp", "recycle"], **options)
    narrow = replace(SEEDED, logit_bias=dict.fromkeys(range(70, 74), 20.0))
    outputs = llm.generate_many([text(1), text(60, 1), text(120, 2)], narrow)
    assert sum(x.stats.accepted for x in outputs) > 5
    assert sum(len(path) > 1 for _, path, _, _ in answers) > 10

    read = fresh_reader(folder, eagle)
    for tokens, path, ids, values in answers[:: len(answers) // 60]:
        assert read(tokens, path) == (ids, values)


def test_a_head_finds_its_own_keys_in_a_cached_prefix(random_hybrid, monkeypatch):
    """The reference backend fills new pages with NaN, so a slot that was never written silences the head."""
    options = {"threads": 1, "device": "reference", "draft": "mtp", "draft_rows": 1}
    llm, params = LLM(random_hybrid, **options), replace(GREEDY, max_tokens=3)
    first = llm.generate(text(10), params)
    second = llm.generate([*text(10), *first.token_ids, 9, 9], params)
    assert (second.stats.cached_tokens, second.stats.drafted) == (12, 1)


@pytest.fixture(params=["mtp", "eagle"])
def headed(request, random_hybrid, tiny_folder, tmp_path):
    """A model, and its head as a value of `draft`."""
    return (random_hybrid, "mtp") if request.param == "mtp" else (tiny_folder, families.write_eagle(tmp_path))


def test_under_specinfer_a_heads_logits_do_not_depend_on_the_cache(headed, monkeypatch):
    (folder, head), answers = headed, record_answers(monkeypatch, HeadProposer)

    def run(prompt):
        answers.clear()
        output = llm.generate(prompt, replace(SEEDED, max_tokens=12))
        return output, (bits(output), list(answers))

    llm, prompt = LLM(folder, threads=1, draft=head, verify="specinfer"), text(60)
    prompt += [*run(prompt)[0].token_ids, 9, 9]  # its first page was filled by the answer
    (next_turn, first), (repeat, second) = run(prompt), run(prompt)
    settle()
    core_of(llm).runner.cache.clear()
    assert first == second == run(prompt)[1]
    assert [x.stats.cached_tokens for x in (next_turn, repeat)] == ([71, 73] if head == "mtp" else [64, 64])


@pytest.mark.parametrize("length", [10, 60])
def test_a_head_finds_its_keys_in_an_answer_that_is_under_way(tiny_folder, tmp_path, length):
    """Nobody asks the head about the first request, so its rows wait. An unwritten slot is NaN here."""
    llm = LLM(tiny_folder, device="reference", draft=families.write_eagle(tmp_path), draft_rows=1)
    params = replace(GREEDY, max_tokens=12)
    written = LLM(tiny_folder, device="reference", draft="off").generate(text(length), params).token_ids
    second = Listener(llm, [*text(length), *written[:5], 9], replace(GREEDY, max_tokens=3))
    arrivals = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm._engine._driver, "submit", arrivals.extend)
        second.start()
    watch(llm, lambda step: step == 6 and core_of(llm).scheduler.add(*arrivals))
    Listener(llm, text(length), params, draft=False).start()
    stats = second.outputs[0].stats
    assert (stats.cached_tokens, stats.drafted) == (length + 5, 1)


@pytest.mark.parametrize("passes", [0, 3])  # in the prompt, and in drafting
def test_a_head_that_fails_is_dropped_and_costs_no_request(headed, passes, caplog):
    check_failing_head(*headed, text(60), passes, caplog)


def test_a_head_goes_on_after_preemption(trained):
    llm = with_pages(trained, 3, threads=1, draft="mtp", draft_rows=2, draft_branches=1)
    outputs = llm.generate_many([toy(0, 1, 60), toy(1, 3, 60)], GREEDY)
    assert outputs[1].stats.preemptions
    assert outputs[1].token_ids == toy(1, 3, 120)[60:]
    assert outputs[1].stats.accepted >= 0.9 * outputs[1].stats.drafted > 30
    settle()
    assert pages_in_use(llm) == 0


def test_two_heads_are_refused(random_hybrid, tmp_path):
    with pytest.raises(ForerunError, match=r"2 heads \(mtp, eagle\)"):
        LLM(random_hybrid, draft=["mtp", families.write_eagle(tmp_path)])
