"""For each type of cache, the same bits whatever its layout and whatever happens to its pages."""

from dataclasses import replace

import pytest
import tiny
from engine.rig import Oracle, bits, core_of, draft_runners, pages_in_use, settle, text, with_pages

from forerun import LLM, ForerunError, SamplingParams, _native
from forerun.cache import pools
from forerun.cache.layouts import TwoLayoutPool
from forerun.options import CACHE_LAYOUTS, Switches
from forerun.plan.shapes import PAGE

GREEDY = SamplingParams(max_tokens=24, temperature=0, logprobs=3, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=1.1, seed=5, max_tokens=90)
# Answers run on into decode pages, and across the edge of a span (512).
REQUESTS = [(text(1, 1), GREEDY), (text(50), SEEDED), (text(64), GREEDY), (text(500, 4), GREEDY)]
KINDS = ["f16", "q8", "q4", "q8-q4"]
PAIRS = ["tiled", "tiled-0132", "3210-tiled", "0213-1302"]


class Case:
    """What the model answers to each request alone, with one type of cache and every other default."""

    def __init__(self, model, kv):
        self.model, self.options = model, {"kv": kv, "threads": 1, "draft": "off"}
        self.outputs = [self.cold(*request) for request in REQUESTS]
        self.texts = [prompt + x.token_ids for (prompt, _), x in zip(REQUESTS, self.outputs, strict=True)]

    def load(self, **options):
        return LLM(self.model, **self.options | options)

    def cold(self, prompt, params):
        return self.load().generate(prompt, params)

    def check(self, llm):
        outputs = llm.generate_many(*zip(*REQUESTS, strict=True))
        assert [bits(x) for x in outputs] == [bits(x) for x in self.outputs]
        return outputs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("wide"), head_dim=32, max_position_embeddings=1024)


@pytest.fixture(scope="module", params=KINDS)
def case(request, folder):
    return Case(folder, request.param)


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    """Otherwise the first slab, and its layout, would be all of a small budget."""
    monkeypatch.setattr(pools, "slab_pages", lambda page_bytes: 3)


def copies(llm):
    """A set that gains the (source, target) layouts of each slot that is copied."""
    pool, seen = core_of(llm).runner.cache.pool, set()
    copy = pool.copy

    def recorded(*sides):
        layouts = pool._layout_of if isinstance(pool, TwoLayoutPool) else [pool._layout] * pool.size
        seen.update(zip(*([layouts[slot // PAGE] for slot in side] for side in sides), strict=True))
        copy(*sides)

    pool.copy = recorded
    return seen


def test_each_pair_of_types_has_bits_of_its_own_which_no_layout_changes(folder):
    def scores(**options):
        return tuple(LLM(folder, threads=1, **options).score(text(140)))

    kinds = [f"{keys}-{values}" for keys in KINDS[:3] for values in KINDS[:3]]
    plain = [scores(kv=kv) for kv in kinds]
    assert len(set(plain)) == len(kinds)
    assert [scores(kv=kv, kv_layout="1320", prefill_chunk=5) for kv in kinds] == plain


def test_a_head_that_fills_no_group_is_refused_a_quantized_cache(tiny_folder):
    with pytest.raises(ForerunError, match="32"):
        LLM(tiny_folder, kv="q8")


@pytest.mark.parametrize("compute", ["0123", "0213"])
def test_every_layout_gives_the_same_bits_under_hostile_drafts(case, compute):
    for n, prompt in enumerate(CACHE_LAYOUTS):
        if n % 2 == (compute == "0213"):
            llm = case.load(kv_layout=f"{prompt}-{CACHE_LAYOUTS[n - 7]}", compute_layout=compute)
            Oracle(llm, case.texts)
            assert all(x.stats.accepted for x in case.check(llm))
            assert len(set(core_of(llm).runner.cache.pool._layout_of)) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"_switches": Switches(scan_once=False), "kv_layout": "0213-tiled", "threads": 2},
        {"_switches": Switches(alignment=False), "kv_layout": "0132", "threads": 3, "compute_layout": "0213"},
        {"_switches": Switches(False, False, False), "threads": 2},
        {"prefill_chunk": 1},
        {"prefill_chunk": 7, "kv_layout": "2301-0123", "threads": 3},
        {"prefill_chunk": 1024, "threads": 2},
        {"draft": ["auto", "self"], "draft_rows": 7, "kv_layout": "tiled-0132"},
    ],
    ids=lambda options: "-".join(options),
)
def test_no_bit_changes_with(case, options):
    case.check(case.load(**options))


@pytest.mark.parametrize("name", _native.usable_isas())
def test_every_instruction_set_gives_the_same_bits(case, name, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", name)
    case.check(case.load(kv_layout="tiled-0213"))


@pytest.mark.parametrize("layout", PAIRS)
def test_a_second_turn_reuses_decode_pages_and_copies_between_layouts(case, layout):
    llm, first = case.load(kv_layout=layout), case.texts[1]
    seen = copies(llm)
    llm.generate(*REQUESTS[1])
    for shared in (37, 100, 128, len(first) - 1):  # in a prompt page, and in decode pages
        prompt = [*first[:shared], 0, *text(9, 2)]
        output = llm.generate(prompt, GREEDY)
        assert output.stats.cached_tokens == shared
        assert bits(output) == bits(case.cold(prompt, GREEDY))
    assert (core_of(llm).runner.layouts.decode, core_of(llm).runner.layouts.prompt) in seen


@pytest.mark.parametrize("layout", PAIRS[1:])
def test_an_accepted_path_moves_from_a_decode_page_into_a_prompt_page(case, layout):
    llm = case.load(kv_layout=layout)
    seen = copies(llm)
    Oracle(llm, case.texts, depths=[12])
    case.check(llm)
    assert (core_of(llm).runner.layouts.decode, core_of(llm).runner.layouts.prompt) in seen


@pytest.mark.parametrize("draft", ["off", "self"])
@pytest.mark.parametrize("layout", PAIRS[2:])
def test_tight_memory_with_two_layouts_loses_no_page_and_no_bit(case, layout, draft):
    options = case.options | {"kv_layout": layout, "draft": draft, "draft_rows": 3, "prefill_chunk": 48}
    llm = with_pages(case.model, 9, **options)
    rivals = [(text(60, 10 + n), GREEDY) for n in range(4)]
    outputs = llm.generate_many(*zip(*REQUESTS[1:2], *rivals, *REQUESTS, strict=True))
    assert [bits(x) for x in outputs[-len(REQUESTS) :]] == [bits(x) for x in case.outputs]
    assert any(x.stats.preemptions for x in outputs)
    settle()
    assert pages_in_use(llm) == 0
    for runner in (core_of(llm).runner, *draft_runners(llm)):
        runner.cache.clear()
        assert sorted(runner.cache.pool._free) == list(range(9))
    assert len(set(core_of(llm).runner.cache.pool._layout_of)) == 2


def test_a_draft_models_pages_follow_the_prompt_too(folder):
    llm = LLM(folder, threads=1, draft="self", draft_rows=2, kv_layout="0213-0132")
    llm.generate(text(100), replace(GREEDY, max_tokens=50))
    settle()
    for runner in (core_of(llm).runner, *draft_runners(llm)):
        cache = runner.cache
        assert [cache.pool._layout_of[node.page] for node in cache._idle][::-1] == ["0213", "0213", "0132"]
