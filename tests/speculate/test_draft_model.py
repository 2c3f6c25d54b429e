"""A draft model reads the right text, in its own cache, and gives its pages back."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import random_gguf
import tiny
from engine.rig import bits, draft_runners, pages_in_use, settle, text, watch, with_pages
from speculate.drafting import record_draft_model

from forerun import LLM, SamplingParams
from forerun.plan.batch import Segment

GREEDY = SamplingParams(max_tokens=90, temperature=0, logprobs=2, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=1.0, seed=2)
TWIN = {"threads": 1, "draft": "self", "weights": "q8", "draft_weights": "q8"}


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
def test_an_identical_draft_is_always_right(tiny_folder, verify):
    llm = LLM(tiny_folder, **TWIN, verify=verify, draft_rows=5, draft_branches=1)
    prompts = [text(1), text(60), text(64), text(129), text(490, 1)]
    for output in llm.generate_many(prompts, GREEDY) + llm.generate_many(prompts, GREEDY):
        assert output.stats.accepted == output.stats.drafted > 70


def test_a_draft_that_shares_the_noise_is_accepted_more_often(tiny_folder):
    def acceptance(verify):
        llm = LLM(tiny_folder, **TWIN, verify=verify, draft_rows=1)
        outputs = llm.generate_many([text(9, seed) for seed in range(3)], replace(SEEDED, top_k=20))
        return sum(x.stats.accepted for x in outputs) / sum(x.stats.drafted for x in outputs)

    assert acceptance("coupled") > 0.95 > 0.7 > acceptance("naive")


@pytest.mark.parametrize(("context", "pages"), [(1024, 60), (1024, 4), (100, 60), (20, 60)])
def test_the_drafts_logits_are_those_of_a_fresh_reading(tiny_folder, tmp_path, monkeypatch, context, pages):
    """Across kept branches, shared pages, preemption, and the windows of a short context."""
    folder = tiny.write_folder(tmp_path, max_position_embeddings=context)
    answers = record_draft_model(monkeypatch)
    llm = with_pages(tiny_folder, pages, threads=1, draft=[folder, "recycle"], draft_rows=9)
    outputs = llm.generate_many([text(40), text(60), text(120, 1)], SEEDED)
    settle()
    assert pages_in_use(llm) == 0
    assert any(x.stats.preemptions for x in outputs) == (pages == 4)

    [fresh] = draft_runners(LLM(tiny_folder, threads=1, draft=tiny_folder))
    own = [fresh.cache.pool.take() for _ in range(4)]
    assert len(answers) > 200
    for read, path, _, values in answers[::3]:
        tokens = [*read, *path]
        passes = [Segment(tokens[i : i + 128], i, own, [], 1) for i in range(0, len(tokens), 128)]
        assert [fresh.run([x]).top_values[0].tolist() for x in passes][-1] == values


@pytest.mark.parametrize("context", [6, 20, 64, 100])
def test_a_draft_with_a_shorter_context_leaves_the_text_unchanged(llm, tiny_folder, tmp_path, context):
    folder = tiny.write_folder(tmp_path, max_position_embeddings=context)
    drafted = LLM(tiny_folder, threads=1, draft=folder, draft_rows=16)
    assert drafted.context == llm.context
    assert bits(drafted.generate(text(50), SEEDED)) == bits(llm.generate(text(50), SEEDED))


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.self_attn.k_proj.weight"])
def test_a_draft_with_nan_weights_costs_only_speed(llm, tiny_folder, tmp_path, name, verify):
    folder = tiny.write_folder(tmp_path, edit=lambda tensors: tensors[name].fill(np.nan))
    drafted = LLM(tiny_folder, threads=1, draft=[folder, "lookup"], draft_rows=4, verify=verify)
    assert bits(drafted.generate(text(50), GREEDY)) == bits(llm.generate(text(50), GREEDY))


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_vocabularies_may_differ_by_padding(tiny_folder, tmp_path, padded):
    def edit(tensors):
        name, own = "model.embed_tokens.weight", tiny.random_tensors(tiny.CONFIG, 0)
        tensors.update(own | {name: np.concatenate([own[name], tensors[name][tiny.VOCAB_SIZE :]])})

    wide = tiny.write_folder(tmp_path, edit=edit, vocab_size=320)
    target, draft = (wide, tiny_folder) if padded == "target" else (tiny_folder, wide)
    prompt = [*text(20), 300 if padded == "target" else 30, *text(20)]
    output = LLM(target, threads=1, draft=[draft, "auto"], draft_rows=6).generate(prompt, SEEDED)
    assert bits(output) == bits(LLM(target, threads=1, draft="off").generate(prompt, SEEDED))
    assert output.guessed_by.count("model") > 20
    assert (max(output.token_ids) >= tiny.VOCAB_SIZE) == (padded == "target")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "BF16"])
def test_a_gguf_file_may_be_the_draft(llm, tiny_folder, tmp_path, kind):
    file = tiny.write_gguf(tiny_folder, tmp_path / "draft.gguf", kind)
    output = LLM(tiny_folder, threads=1, draft=file, draft_rows=4).generate(text(30), SEEDED)
    assert output.stats.accepted > 30
    assert bits(output) == bits(llm.generate(text(30), SEEDED))


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
@pytest.mark.parametrize("length", [1, 129, 300])
def test_the_first_token_never_waits_for_the_draft(tiny_folder, verify, length):
    llm = LLM(tiny_folder, **TWIN, verify=verify, draft_rows=4)
    llm.generate(text(length), replace(GREEDY, max_tokens=1))
    assert draft_runners(llm)[0].cache.pool.size == 0
    llm.generate(text(length), replace(GREEDY, max_tokens=3))
    assert draft_runners(llm)[0].cache.pool.size > 0


@pytest.mark.parametrize("leaving", ["close", "interrupt"])
def test_a_cancelled_request_gives_the_drafts_pages_back(tiny_folder, leaving):
    llm, left = LLM(tiny_folder, **TWIN, draft_rows=4), threading.Event()
    steps = watch(llm, before=lambda step: step < 3 or left.wait())
    pieces = llm.stream(text(100), GREEDY)
    try:
        next(pieces), next(pieces)
        assert draft_runners(llm)[0].cache.pool.taken > 0
        if leaving == "close":
            pieces.close()
        else:
            with pytest.raises(KeyboardInterrupt):
                pieces.throw(KeyboardInterrupt)
    finally:
        left.set()
    settle()
    assert len(steps) <= 4
    assert pages_in_use(llm) == 0


@pytest.mark.parametrize(("kind", "form"), [("PQ2_0", "pq2_0"), ("Q8_0", "q4")])
def test_a_draft_is_never_larger_than_as_stored_and_keeps_its_rotation(tmp_path, kind, form):
    file = str(tmp_path / "m.gguf")
    random_gguf.write(random_gguf.SHAPES["small"], kind, kind, file, 0)
    llm = LLM(file, threads=1, draft="self", draft_rows=2, draft_branches=1)
    assert draft_runners(llm)[0].plan.matrices[-1].form.value == form
    stats = llm.generate(text(5), replace(GREEDY, max_tokens=16)).stats
    assert stats.accepted >= 4  # of 1,024 tokens, a wrong rotation would guess none
