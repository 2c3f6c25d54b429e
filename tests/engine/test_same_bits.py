"""Same seed, same text. A feature that must not change a bit joins by adding one `@variant`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import families
import pytest
import tiny
from backends.machines import pretend_two_nodes
from engine.rig import (
    Knowing,
    Listener,
    Oracle,
    bits,
    core_of,
    pages_in_use,
    settle,
    start_together,
    text,
    with_pages,
    write_costs,
)
from splits import cpu_as_card

from forerun import LLM, SamplingParams, _native
from forerun.engine.generation import Generation
from forerun.engine.job import wait
from forerun.engine.request import Extras
from forerun.engine.scoring import Scoring
from forerun.options import Switches
from forerun.plan.shapes import pages_for

GREEDY = SamplingParams(max_tokens=24, temperature=0, logprobs=3, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=1.1, seed=5)
PENALISED = replace(SEEDED, top_k=40, repeat_penalty=1.2, presence_penalty=0.3, frequency_penalty=0.2)
NUCLEUS = replace(SEEDED, top_p=0.9, logit_bias={7: 2.0}, post_sampling_probs=True)
SCHEMA = {"properties": {"hello there": {"type": "boolean"}}, "required": ["hello there"], "type": "object"}
# Prompts and answers end before, at and past the edges of a page (64) and of a span (512).
REQUESTS = [
    (text(1, 1), GREEDY),
    (text(50, 2), PENALISED),
    (text(63), SEEDED),
    (text(64), GREEDY),
    (text(65), NUCLEUS),
    (text(100) + text(20, 3), PENALISED),
    (text(500, 4), GREEDY),
    (text(500, 4)[:300] + text(212, 5), PENALISED),
    (text(570, 6), SEEDED),
    (text(120, 7), replace(PENALISED, json_schema=SCHEMA)),
    (text(125, 8), replace(NUCLEUS, regex="([a-e]{1,2} the (é|😀) )+")),
    (text(182, 9), replace(GREEDY, grammar='root ::= "(user " root ")" root | [a-z] ", " root')),
]
SCORED = [text(2), text(66), text(530, 4)]


@dataclass
class Case:
    """A model, and what it answers to each request alone, on one thread and a cold cache."""

    model: Path
    weights: str
    kin: Path  # a draft model for it
    costs: Path  # prices at which drafting pays

    def __post_init__(self):
        self.outputs, self.scores = cold(self.load())
        self.texts = [prompt + x.token_ids for (prompt, _), x in zip(REQUESTS, self.outputs, strict=True)]

    def load(self, **options):
        return LLM(self.model, **{"weights": self.weights, "threads": 1, "draft": "off"} | options)

    def check(self, outputs, scores):
        assert [bits(x) for x in outputs] == [bits(x) for x in self.outputs]
        assert scores == self.scores


def cold(llm):
    outputs = []
    for request in REQUESTS:
        with llm._engine.paused() as engine:
            engine.runner.cache.clear()
        outputs.append(llm.generate(*request))
        assert outputs[-1].stats.cached_tokens == 0
    return outputs, [llm.score(x) for x in SCORED]


def together(llm):
    with ThreadPoolExecutor(len(SCORED)) as callers:
        scores = callers.map(llm.score, SCORED)
        return llm.generate_many(*zip(*REQUESTS, strict=True)), list(scores)


VARIANTS = []


def variant(*settings):
    """Registers `run(case, setting)`, which gives the outputs of REQUESTS and the scores of SCORED."""

    def register(run):
        VARIANTS.extend(pytest.param(run, x, id=f"{run.__name__}-{x}") for x in settings)
        return run

    return register


@variant(2, 3)
def threads(case, count):
    return together(case.load(threads=count))


@variant(5)
def two_numa_nodes(case, threads):
    with pytest.MonkeyPatch.context() as patch:
        pretend_two_nodes(patch)
        llm = case.load(threads=threads)
    return together(llm)


@variant(1, 7, 64, 65, 1024)
def prefill_chunk(case, size):
    return together(case.load(prefill_chunk=size))


@variant(*_native.usable_isas())
def instruction_set(case, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_ISA", name)
        llm = case.load()
    assert core_of(llm).runner.backend.isa == name
    return cold(llm)


@variant("prefilter", "scan_once", "alignment")
def switched_off(case, name):
    return together(case.load(_switches=Switches(**{name: False})))


@variant("0213-0132 0213")
def layouts(case, setting):
    """test_cache_forms.py has the rest, for each type of cache."""
    cache, compute = setting.split()
    return together(case.load(kv_layout=cache, compute_layout=compute))


@variant(37, 64, 128, 1024)
def warm_cache(case, known):
    llm, outputs = case.load(), []
    for prompt, params in REQUESTS:
        llm.generate([*prompt[:known], 0, 1], replace(GREEDY, max_tokens=2))
        outputs.append(llm.generate(prompt, params))
        assert outputs[-1].stats.cached_tokens >= min(known, len(prompt) - 1)
    return outputs, [llm.score(x) for x in SCORED]


@variant("off", "auto+kin squeezed")
def restart(case, setting):
    """The second engine has another layout, and gets each prompt from what the first left on disk."""
    names, _, squeezed = setting.partition(" ")
    options = {"weights": case.weights, "threads": 1, "disk_cache": "100MB", "draft_rows": 3}
    options["draft"] = [{"kin": case.kin}.get(name, name) for name in names.split("+")]
    with TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_HOME", home)
        for layout in ("0213-0132", "tiled") if squeezed else ("tiled", "3210"):
            with with_pages(case.model, 10 if squeezed else 100, kv_layout=layout, **options) as llm:
                outputs, scores = together(llm)
                settle()
                assert pages_in_use(llm) == 0
    whole = [x.stats.cached_tokens == x.stats.prompt_tokens - 1 for x in outputs]
    # With so few pages, the disk's pace decides which are evicted before they are written, or find no room.
    assert any(whole) if squeezed else all(whole)
    return outputs, scores


@variant("16 off", "1024 off", "1024 self")
def preemption(case, setting):
    """Older requests fill the other pages and then outgrow them: in prefill, if the chunk is small."""
    chunk, draft = setting.split()
    llm = with_pages(
        case.model, 10, weights=case.weights, threads=1, prefill_chunk=int(chunk), draft=draft, draft_rows=2
    )
    outputs = []
    for n, (prompt, params) in enumerate(REQUESTS):
        rivals = [text(58, 100 * n + 10 + i) for i in range(10 - pages_for(len(prompt)))]
        outputs.append(llm.generate_many([*rivals, prompt], [GREEDY] * len(rivals) + [params])[-1])
    assert sum(x.stats.preemptions > 0 for x in outputs) >= len(outputs) // 2
    assert chunk == "16" or all(x.stats.preemptions for x in outputs[-3:])  # those with a grammar
    return outputs, [llm.score(x) for x in SCORED]


@variant("cold", "together", "squeezed")
def hostile_drafts(case, how):
    llm = with_pages(case.model, 10 if how == "squeezed" else 100, weights=case.weights, threads=2)
    Oracle(llm, case.texts)
    outputs, scores = cold(llm) if how == "cold" else together(llm)
    assert 0 < sum(x.stats.accepted for x in outputs) < sum(x.stats.drafted for x in outputs)
    return outputs, scores


@variant(
    "lookup coupled rows cold",
    "lookup naive budget together",
    "recycle coupled budget cold",
    "recycle naive rows together",
    "kin coupled budget together",
    "kin coupled rows squeezed",
    "kin naive rows cold",
    "self coupled rows together",
    "self naive budget squeezed",
    "kin+twin coupled budget together",
    "foreign coupled rows squeezed",
    "foreign+suffix naive budget together",
    "user coupled rows squeezed",
    "user naive budget cold",
    "grammar coupled budget cold",
    "grammar+kin naive rows squeezed",
    "auto coupled budget squeezed",
    "auto+user+kin+self coupled rows together",
    "auto+kin coupled clock together",
)
def drafting(case, setting):
    names, verify, sizing, how = setting.split()
    known = {"kin": case.kin, "twin": case.model, "user": Knowing(case.texts)}
    if "foreign" in names:
        known["foreign"] = tiny.renumbered(case.kin, case.costs.parent / "foreign")
    llm = with_pages(
        case.model,
        10 if how == "squeezed" else 100,
        weights=case.weights,
        threads=1,
        draft=[known.get(name, name) for name in names.split("+")],
        verify=verify,
        **{"rows": {"draft_rows": 7}, "budget": {"draft_costs": case.costs}, "clock": {}}[sizing],
    )
    if how == "cold":
        outputs, scores = cold(llm)
    else:
        outputs, scores = llm.generate_many(*zip(*REQUESTS, strict=True)), [llm.score(x) for x in SCORED]
    assert sizing == "clock" or sum(x.stats.drafted for x in outputs) > 0
    settle()
    assert pages_in_use(llm) == 0
    return outputs, scores


@variant("auto+kin+window")
def split(case, names):
    """Between two CPU backends. The second engine gets each prompt from what the first left on disk."""
    options = {"device": "cuda", "gpu_layers": 1, "disk_cache": "100MB", "draft_rows": 3}
    options["draft"] = [{"kin": case.kin}.get(name, name) for name in names.split("+")]
    with TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_HOME", home)
        cpu_as_card(patch)
        with case.load(prefill_chunk=50, threads=2, **options) as llm:
            case.check(*together(llm))
        with case.load(**options) as llm:
            outputs, scores = together(llm)
    assert all(x.stats.cached_tokens == x.stats.prompt_tokens - 1 for x in outputs)
    return outputs, scores


@variant("pieces")
def streamed(case, _):
    llm, outputs = case.load(), []
    for request in REQUESTS:
        pieces = list(llm.stream(*request))
        outputs.append(
            replace(
                pieces[-1].output,
                text="".join(piece.text for piece in pieces),
                token_ids=[token for piece in pieces for token in piece.token_ids],
                logprobs=[entry for piece in pieces for entry in piece.logprobs],
            )
        )
    return outputs, [llm.score(x) for x in SCORED]


@variant("choices", "use_cache", "draft", "prompt_logprobs", "cold")
def jobs(case, name):
    """As a server sends them, twice over and in tight memory."""
    llm = with_pages(case.model, 12, weights=case.weights, threads=1, draft="auto", draft_rows=3)
    extras = {
        name: {"choices": 3, "use_cache": False, "draft": False, "prompt_logprobs": 1, "cold": True}[name]
    }
    extras |= {"use_cache": False} if name == "cold" else {}
    listeners = start_together(llm, [Listener(llm, *request, **extras) for request in REQUESTS * 2])
    return [x.outputs[0] for x in listeners[len(REQUESTS) :]], [llm.score(x) for x in SCORED]


@pytest.fixture(scope="module", params=["bf16", "q8", "q4"])
def case(request, tiny_folder, kin_folder, tmp_path_factory):
    return Case(tiny_folder, request.param, kin_folder, write_costs(tmp_path_factory.mktemp("costs")))


@pytest.mark.parametrize(("run", "setting"), VARIANTS)
def test_no_bit_changes_with(case, run, setting):
    case.check(*run(case, setting))


@pytest.fixture(scope="module")
def sliding(kin_folder, tmp_path_factory):
    """Two of its three layers free the pages behind a window of 130."""
    folder = families.write(
        "gemma3_text", tmp_path_factory.mktemp("sliding"), sliding_window=130, tie_word_embeddings=False
    )
    return Case(folder, "q8", kin_folder, write_costs(tmp_path_factory.mktemp("costs")))


@pytest.mark.parametrize(("run", "setting"), VARIANTS)
def test_no_bit_changes_behind_a_sliding_window_with(sliding, run, setting):
    sliding.check(*run(sliding, setting))


@pytest.mark.parametrize("chunk", [16, 128])
def test_no_bit_changes_when_all_requests_share_one_windows_pages(sliding, chunk):
    llm = with_pages(sliding.model, 100, window_pages=9, weights="q8", threads=1, prefill_chunk=chunk)
    Oracle(llm, sliding.texts)
    sliding.check(*together(llm))
    settle()
    assert pages_in_use(llm) == 0


def test_a_folder_gives_the_bits_of_its_gguf_file(case, tmp_path):
    kind = {"bf16": "BF16", "q8": "Q8_0", "q4": "Q4_0"}[case.weights]
    case.check(*together(LLM(tiny.write_gguf(case.model, tmp_path / "tiny.gguf", kind), threads=1)))


def test_scoring_an_answer_gives_the_bits_that_generating_it_did(case):
    llm = case.load()
    for (prompt, params), output in zip(REQUESTS, case.outputs, strict=True):
        if not params.post_sampling_probs:
            assert llm.score(prompt + output.token_ids)[len(prompt) - 1 :] == [
                x.logprob for x in output.logprobs
            ]


def test_scoring_that_is_preempted_goes_on_where_it_was(case):
    llm, scorings = with_pages(case.model, 10, weights=case.weights, threads=1, prefill_chunk=16), []

    def scoring(deliver):
        scorings.append(Scoring(SCORED[-1], deliver))
        return scorings[0]

    rival = partial(Generation, llm._engine._request(text(60, 9), replace(GREEDY, max_tokens=400), Extras()))
    assert dict(wait(llm._engine._driver, [rival, scoring]))[1] == case.scores[-1]
    assert scorings[0].stats.preemptions > 0


@pytest.mark.parametrize("ending", ["stop_token_ids", "stop", "max_tokens"])
@pytest.mark.parametrize("at", range(3, 9))
def test_an_ending_inside_an_accepted_block_is_that_of_plain_decoding(tiny_folder, ending, at):
    plain, drafted = (LLM(tiny_folder, threads=1, draft="off") for _ in range(2))
    letters = dict.fromkeys(range(67, 93), 30.0)
    prompt, params = text(58), replace(PENALISED, logit_bias=letters, presence_penalty=20)
    pieces = list(plain.stream(prompt, params))
    whole = pieces[-1].output.token_ids
    endings = {
        "stop_token_ids": [whole[at]],
        "stop": pieces[at - 1].text + pieces[at].text,
        "max_tokens": at + 1,
    }
    params = replace(params, **{ending: endings[ending]})
    Oracle(drafted, [prompt + whole], depths=[12])

    output = drafted.generate(prompt, params)
    assert bits(output) == bits(plain.generate(prompt, params))
    assert (output.token_ids, output.stats.steps) == (whole[: at + 1], 1)

    onward = drafted.generate(prompt + whole, GREEDY)
    assert onward.stats.cached_tokens == len(prompt) + at
    assert bits(onward) == bits(LLM(tiny_folder, threads=1).generate(prompt + whole, GREEDY))


def test_the_real_model_keeps_its_bits():
    prompt = "A lighthouse keeper writes down the weather each night. " * 6 + "Tonight she wrote:"
    params = replace(PENALISED, max_tokens=12)
    alone = LLM(tiny.REAL, threads=1, draft="off").generate(prompt, params)

    llm = LLM(tiny.REAL, threads=2, prefill_chunk=23)
    llm.generate(prompt[:100], replace(GREEDY, max_tokens=1))
    Oracle(llm, [llm._engine.encode(prompt) + alone.token_ids])
    crowded = llm.generate_many(["Hello", prompt], [replace(GREEDY, max_tokens=6), params])[1]
    assert crowded.stats.cached_tokens > 0
    assert crowded.stats.accepted > 0
    assert bits(crowded) == bits(alone)


def test_the_real_model_keeps_its_bits_with_every_drafter():
    prompts = ["Monday: rain. Tuesday: fog. Monday: rain. Tuesday:", "def add(a, b):"]
    params = [replace(GREEDY, max_tokens=12), replace(PENALISED, max_tokens=12)]
    plain = LLM(tiny.REAL, threads=1, draft="off").generate_many(prompts, params)
    drafted = LLM(tiny.REAL, threads=1, draft=["auto", "self"], draft_rows=4).generate_many(prompts, params)
    assert [bits(x) for x in drafted] == [bits(x) for x in plain]
    assert all(x.stats.accepted > 0 for x in drafted)
