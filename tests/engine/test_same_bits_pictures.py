"""Same seed, same text, for prompts with pictures."""

from dataclasses import dataclass, replace
from pathlib import Path

import families
import pytest
import tiny
from engine.rig import Knowing, Listener, bits, core_of, pages_in_use, settle, start_together, with_pages
from engine.seeing import GREEDY, SEEDED, asked, cold, tower_of, write

from forerun import LLM, _native
from forerun.runtime import tower
from forerun.speculate.tree import without_runs

# Tiles; a span behind a window; runs between markers; three axes and a deep stack; a state.
MODELS = ["idefics3", "gemma3", "mistral3", "qwen3_vl", "qwen3_5"]
# The first two differ only in their pictures. The last has pictures that lie across the edges of pages.
QUESTIONS = [
    ("{} what is it", [1], GREEDY),
    ("{} what is it", [2], SEEDED),
    ("{} and then what is there", [1], replace(SEEDED, regex="([a-e]{1,2} the )+")),
    ("0123456789" * 3 + "01234" + "{}{} the {} hello", [3, 1, 3], SEEDED),
]


@dataclass
class Case:
    """A model, and what it answers to each question alone, on one thread and a cold cache."""

    model: Path

    def __post_init__(self):
        llm = self.load()
        self.vocabulary = llm._engine.vocabulary
        self.prompts = [asked(llm, words, *seeds) for words, seeds, _ in QUESTIONS]
        self.params = [params for *_, params in QUESTIONS]
        self.outputs = [cold(llm, *request) for request in zip(self.prompts, self.params, strict=True)]
        assert bits(self.outputs[0])[3] != bits(cold(llm, self.prompts[1]))[3]

    def load(self, **options):
        return LLM(self.model, **{"threads": 1, "draft": "off"} | options)

    def check(self, llm):
        outputs = llm._engine.generate_many(self.prompts, self.params)
        assert [bits(x) for x in outputs] == [bits(x) for x in self.outputs]
        settle()
        assert pages_in_use(llm) == 0
        return outputs


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    return Case(write(request.param, tmp_path_factory.mktemp(request.param)))


@pytest.mark.parametrize(("chunk", "threads"), [(3, 1), (50, 2), (1024, 1)])
def test_no_bit_changes_with_the_chunk_the_batch_or_a_warm_cache(case, chunk, threads):
    llm = case.load(prefill_chunk=chunk, threads=threads)
    assert sum(x.stats.pictures_encoded for x in case.check(llm)) == 3
    assert all(x.stats.cached_tokens == x.stats.prompt_tokens - 1 for x in case.check(llm))


@pytest.mark.parametrize("isa", _native.usable_isas()[1:])
def test_no_bit_changes_with_the_instruction_set(case, isa, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", isa)
    assert bits(cold(case.load(), case.prompts[0])) == bits(case.outputs[0])


def test_no_bit_changes_with_any_drafter(case, kin_folder, tmp_path):
    texts = [without_runs(p, p.runs) + x.token_ids for p, x in zip(case.prompts, case.outputs, strict=True)]
    vocabulary = case.vocabulary
    head = families.write_eagle(tmp_path / "eagle", vocab_size=vocabulary)
    for drafts in (["window", "lookup", "suffix"], ["self", head], [tiny.renumbered(kin_folder, tmp_path)]):
        llm = case.load(draft=drafts, draft_rows=3, attention_window=8)
        assert sum(x.stats.drafted for x in case.check(llm)) > 0
        speculator = core_of(llm).speculator
        assert not any(x.failed for x in speculator._builder.schedulers)
    outputs = case.check(case.load(draft=[Knowing(texts)], draft_rows=3))
    assert all(x.stats.accepted > 0 for x in outputs)


def test_the_target_as_its_own_drafter_reads_the_picture_at_its_positions(case):
    output = cold(case.load(draft="window", draft_rows=3, draft_branches=1), case.prompts[0])
    assert bits(output) == bits(case.outputs[0])
    assert output.stats.steps == 3  # the first token, then three guesses and a token in each


@pytest.mark.parametrize("kept", [0, 2048])
def test_no_bit_changes_when_a_sequence_is_preempted_and_computed_again(case, kept, monkeypatch):
    monkeypatch.setattr(tower, "tower_bytes", lambda *_: 0)
    monkeypatch.setattr("forerun.engine.picture_queue.kept_rows", lambda vision: kept)
    prompt, long = case.prompts[-1], replace(GREEDY, max_tokens=64 * (len(case.prompts[-1]) // 64 + 2))
    llm = with_pages(case.model, long.max_tokens // 64 + 1, threads=1, prefill_chunk=16)
    params = replace(SEEDED, max_tokens=100)
    output = llm._engine.generate_many([[5] * 60, prompt], [long, params])[1]
    assert output.stats.preemptions > 0
    assert bits(output) == bits(cold(case.load(), prompt, params))


def test_a_prefix_may_end_anywhere_in_a_picture(case):
    """Its rows were computed with the whole span in sight, so the rest of the span can follow them."""
    llm, prompt = case.load(), case.prompts[-1]
    assert any(start < edge < stop for start, stop in prompt.runs for edge in range(64, len(prompt), 64))
    for pages in range(1, len(prompt) // 64 + 1):
        cold(llm, prompt)
        with llm._engine.paused() as core:
            cache = core.runner.cache
            cache._remove(cache.path(prompt.keys())[pages])
        assert bits(llm._engine.generate(prompt, SEEDED)) == bits(case.outputs[-1])


def test_choices_share_one_encoding(case):
    llm = case.load()
    [listener] = start_together(llm, [Listener(llm, case.prompts[1], SEEDED, choices=3, use_cache=False)])
    assert bits(listener.outputs[0]) == bits(case.outputs[1])
    assert len({tuple(x.token_ids) for x in listener.outputs}) == 3
    assert sum(x.stats.pictures_encoded for x in listener.outputs) == 1


def test_after_a_restart_the_disk_gives_the_bits_with_no_tower(case, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path))
    with case.load(disk_cache="100MB") as llm:
        for i in (0, 3):
            cold(llm, case.prompts[i], case.params[i])
            settle()
    with case.load(disk_cache="100MB") as llm:
        for i in (0, 2, 3):
            assert bits(llm._engine.generate(case.prompts[i], case.params[i])) == bits(case.outputs[i])
        assert not tower_of(llm).loaded
        other = cold(llm, case.prompts[1], SEEDED)
        assert bits(other) == bits(case.outputs[1])
        assert other.stats.cached_tokens <= case.prompts[1].runs[0][0]
    with case.load(disk_cache="100MB") as llm:  # the same text half, and a tower of other weights
        retrained = replace(llm._engine.vision(), identity="another")
        llm._engine._pictures._vision = retrained
        assert cold(llm, asked(llm, QUESTIONS[0][0], 1)).stats.pictures_encoded == 1
