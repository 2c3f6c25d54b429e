"""After a restart, drafters guess as they would have without one."""

from dataclasses import replace

import block_heads
import families
import pytest
import tiny
from cache.disk.rig import PARAMS, PROMPT, entries, load, run
from engine.rig import bits, core_of, pages_in_use, settle, text, write_costs

from forerun.cache.disk import restore
from forerun.speculate import memory
from forerun.speculate.drafters.block import BlockProposer
from forerun.speculate.drafters.head import HeadProposer

LONGER = replace(PARAMS, max_tokens=30)


@pytest.mark.parametrize("kind", ["kin", "foreign", "specinfer", "priced"])
def test_a_draft_model_does_not_read_the_prompt_again(tiny_folder, kin_folder, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(restore, "_STEP_BYTES", 1)
    options = {
        "draft": tiny.renumbered(kin_folder, tmp_path / "foreign") if kind == "foreign" else kin_folder
    }
    options |= {"draft_costs": write_costs(tmp_path, 1e-12)} if kind == "priced" else {"draft_rows": 3}
    options |= {"verify": "specinfer"} if kind == "specinfer" else {}
    outputs, read = [], []
    for _ in range(2):
        with load(tiny_folder, **options) as llm:
            outputs.append(llm.generate(PROMPT, LONGER))
            settle()
            assert pages_in_use(llm) == 0
            read.append(core_of(llm).speculator.proposers[0].tokens_read)
    assert bits(outputs[0]) == bits(outputs[1])
    assert read[0] >= 190
    assert read[1] <= 30  # the answer's first tokens, which came while it was restoring
    assert outputs[1].stats.accepted > 0


def test_a_request_that_ends_during_the_drafts_restore_frees_its_pages(tiny_folder, kin_folder, monkeypatch):
    run(tiny_folder, text(900), draft=kin_folder, draft_rows=3)
    monkeypatch.setattr(restore, "_STEP_BYTES", 1)
    with load(tiny_folder, draft=kin_folder, draft_rows=3) as llm:
        assert llm.generate(text(900), PARAMS).stats.drafted == 0
        settle()
        assert (pages_in_use(llm), core_of(llm).disk.readers.ahead) == (0, 0)


@pytest.fixture
def heard(monkeypatch):
    """Gains the logits of each answer that a head gives."""
    answers = []
    for kind in (HeadProposer, BlockProposer):

        def recorded(self, nodes, ask=kind.ask):
            for node, ids, values in ask(self, nodes):
                answers.append(values.tolist())
                yield node, ids, values

        monkeypatch.setattr(kind, "ask", recorded)
    return answers


@pytest.mark.parametrize(("kind", "restored"), [("mtp", 199), ("eagle", 192), ("block", 199)])
def test_a_head_gives_the_same_logits_from_restored_pages(
    hybrid, tiny_folder, tmp_path, heard, kind, restored
):
    if kind == "block":
        model = families.write("qwen3", tmp_path / "model", num_hidden_layers=4)
        head = block_heads.write(tmp_path, block_heads.CASES["z-lab"])
    else:
        model, head = (
            (hybrid, "mtp") if kind == "mtp" else (tiny_folder, families.write_eagle(tmp_path / "e"))
        )
    assert run(model).stats.cached_tokens == 0  # its pages, which lack the head's part, are of no use
    first, expected = run(model, draft=head, verify="specinfer"), heard.copy()
    heard.clear()
    second = run(model, draft=head, verify="specinfer")
    assert (first.stats.cached_tokens, second.stats.cached_tokens) == (0, restored)
    assert (bits(second), heard) == (bits(first), expected)
    assert expected


def test_pages_are_not_stored_once_their_head_has_failed(hybrid, disk):
    with load(hybrid, draft="mtp") as llm:
        core_of(llm).speculator.stop()
        llm.generate(PROMPT, PARAMS)
    assert not entries(disk)


@pytest.mark.parametrize("drafter", ["suffix", "recycle"])
def test_what_a_drafter_has_learnt_outlives_a_restart(tiny_folder, disk, monkeypatch, drafter):
    options, prompts = {"draft": drafter, "draft_rows": 4}, [text(20, seed) for seed in (1, 2)]
    monkeypatch.setattr(memory, "_EVERY", 1e9)  # so the second request is saved only by closing

    def first_guesses(llm):
        """Calibration starts afresh, and could choose other rows from the same proposals."""
        proposer, seen = core_of(llm).speculator.proposers[0], []
        propose = proposer.propose
        proposer.propose = lambda node: seen.append(propose(node)) or seen[-1]
        return llm.generate(prompts[1], LONGER).stats.accepted, seen[0]

    with load(tiny_folder, disk_cache=None, **options) as llm:
        cold = [llm.generate(prompt, LONGER) for prompt in prompts][1].stats.accepted
        _, expected = first_guesses(llm)
    with load(tiny_folder, **options) as llm:
        for prompt in prompts:
            llm.generate(prompt, LONGER)
    with load(tiny_folder, **options) as llm:
        accepted, guesses = first_guesses(llm)
    assert guesses == expected is not None
    assert accepted > cold + 5


def test_a_conversation_is_remembered_once_and_not_for_each_turn(tiny_folder):
    prompt = text(20)
    for _ in range(3):
        prompt += run(tiny_folder, prompt, draft="suffix").token_ids
    with load(tiny_folder, draft="suffix") as llm:
        assert [x.view("<i4").tolist() for x in core_of(llm).speculator.proposers[0].memory()] == [prompt]
