"""Pictures in the engine: what is encoded and when, the tower's memory, and what is refused."""

import gc
import shutil
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import vision
from engine.rig import Listener, answer, bits, core_of, pages_in_use, settle, start_together, text, watch
from engine.seeing import GREEDY, SEEDED, asked, cold, tower_of, turn, write

from forerun import LLM, ForerunError
from forerun.engine.pictures import PicturePrompt
from forerun.engine.request import Extras
from forerun.errors import ContextOverflowError
from forerun.load.hub import HubError
from forerun.load.picture import Picture
from forerun.models import open_checkpoint, record_vision
from forerun.options import Options
from forerun.runtime.budget import Demand
from forerun.runtime.runner import Model
from forerun.runtime.tower import VisionTower, tower_bytes


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return write("idefics3", tmp_path_factory.mktemp("smol"))


def load(model, **options):
    return LLM(model, **{"threads": 1, "draft": "off"} | options)


def in_short_slices(llm, after=lambda: None):
    """Every slice is as short as can be. Gives a list that gains an item at the end of each."""
    core_of(llm).scheduler._chunk_seconds = lambda: 0
    queue, slices = llm._engine._pictures._planned(), []
    encode = queue.tower.encode

    def counted(image):
        steps = encode(image)
        while True:
            try:
                awaited = next(steps)
            except StopIteration as end:
                return end.value
            if awaited is None:
                slices.append(None)
                after()
            yield awaited

    queue.tower.encode = counted
    return slices


def test_a_backend_that_loads_on_the_engine_s_thread_gives_nearly_the_same_odds(smol):
    cpu, reference = (load(smol, weights="bf16", device=device) for device in ("cpu", "reference"))
    prompt, params = asked(cpu, "{} a", 1, size=(60, 20)), replace(GREEDY, max_tokens=1)
    [ours], [theirs] = (cold(llm, prompt, params).logprobs for llm in (cpu, reference))
    assert ours.top == pytest.approx(theirs.top, abs=0.01)


def test_a_span_that_is_longer_than_a_batch_runs_whole_beside_an_answer(tmp_path):
    model = write("gemma4_large", tmp_path, pixels={"max_soft_tokens": 280})
    llm = load(model, prefill_chunk=2, draft="window", draft_rows=3)
    prompt, long = asked(llm, "{} hello", 1), replace(GREEDY, max_tokens=200)
    assert np.diff(prompt.runs[0]) > core_of(llm).runner.capacity.rows
    outputs = llm._engine.generate_many([text(3), prompt], [long, SEEDED])
    roomy = load(model, prefill_chunk=512)
    assert [bits(x) for x in outputs] == [bits(cold(roomy, text(3), long)), bits(cold(roomy, prompt, SEEDED))]


def test_text_alone_reads_nothing_of_the_tower(smol, monkeypatch):
    monkeypatch.setattr("forerun.engine.picture_intake.record_vision", None)
    llm = load(smol)
    assert llm._engine.sees
    assert len(llm.generate(text(9), GREEDY).token_ids) == 8
    assert core_of(llm).scheduler.pictures is None


def test_the_hub_is_not_asked_again_for_each_picture_but_the_disk_is(tmp_path, monkeypatch):
    def refuse(path):
        asked_for.append(path)
        raise HubError("no route")

    asked_for, llm = [], load(shutil.copy(vision.CONVERTED / "idefics3.gguf", tmp_path / "m.gguf"))
    monkeypatch.setattr("forerun.models.sight.fetch_mmproj", refuse)
    for _ in range(3):
        with pytest.raises(ForerunError, match="none could be fetched: no route"):
            llm._engine.vision()
    shutil.copy(vision.CONVERTED / "mmproj-idefics3.gguf", tmp_path / "mmproj-m.gguf")
    assert (llm._engine.vision().placeholder, len(asked_for)) == ("<image>", 1)


def test_a_picture_is_encoded_once_wherever_it_comes_unless_the_cache_is_refused(smol):
    llm = load(smol)
    first, moved = cold(llm, asked(llm, "{} hello", 1)), answer(llm, asked(llm, "the {} hello", 1), GREEDY)
    assert (first.stats.pictures_encoded, moved.stats.pictures_encoded) == (1, 0)
    assert first.stats.prefill_seconds > first.stats.picture_seconds > moved.stats.picture_seconds == 0
    afresh = answer(llm, asked(llm, "{} hello", 1), GREEDY, use_cache=False)
    assert (bits(afresh), afresh.stats.pictures_encoded, afresh.stats.cached_tokens) == (bits(first), 1, 0)
    assert len(core_of(llm).scheduler.pictures._rows) == 1


def test_one_pixel_makes_another_picture_from_its_first_row(smol):
    llm, image = load(smol), vision.drawn(1)
    first = llm._engine.encode_pictures(turn(llm, "{} hello"), [Picture(image)])
    image.putpixel((59, 39), (1, 2, 3))
    second = llm._engine.encode_pictures(turn(llm, "{} hello"), [Picture(image)])
    cold(llm, first)
    assert answer(llm, second, GREEDY).stats.cached_tokens == first.runs[0][0]


def test_a_picture_pushes_no_word_out_of_a_penalty_s_window(smol):
    llm = load(smol)
    prompt = asked(llm, "{} hello", 1)
    words = len(prompt) - prompt.pictures[0].layout.rows
    part, whole = (replace(SEEDED, repeat_penalty=5, repeat_last_n=n) for n in (words + 8, 1000))
    opening = dict.fromkeys(prompt[1:4], 12.0)  # likely, unless they are penalised
    outputs = [
        cold(llm, prompt, replace(x, logit_bias=opening, post_sampling_probs=True)) for x in (part, whole)
    ]
    assert bits(outputs[0]) == bits(outputs[1])


def test_an_answer_gains_a_token_between_any_two_slices_and_other_prompts_have_their_turns(smol):
    llm, seen = load(smol, prefill_chunk=8), []
    running = Listener(llm, text(3), replace(GREEDY, max_tokens=1000), stream=True)
    reading = Listener(llm, text(80, 1), GREEDY)
    in_short_slices(llm, lambda: seen.append((len(running.events[0]), len(reading.events[0]))))
    cold(llm, asked(llm, "{} hello", 2))  # loads the tower
    seen.clear()
    seeing = Listener(llm, asked(llm, "{} hello", 1), GREEDY)
    start_together(llm, [seeing, running, reading])
    assert bits(seeing.outputs[0]) == bits(cold(load(smol), asked(llm, "{} hello", 1)))
    counts = [count for count, _ in seen if 0 < count < 1000]
    assert len(set(counts)) == len(counts) > 20
    assert seen[-1][1] == 1


def test_answers_go_on_while_the_tower_loads(smol, monkeypatch):
    llm, answered, beside = load(smol), threading.Event(), VisionTower._beside
    monkeypatch.setattr(VisionTower, "_beside", lambda *given: answered.wait(60) and beside(*given))
    seeing = Listener(llm, asked(llm, "{} hello", 1), GREEDY).start()
    assert len(llm.generate(text(20), GREEDY).token_ids) == 8
    assert not tower_of(llm).loaded
    answered.set()
    assert seeing.outputs[0].stats.pictures_encoded == 1


@pytest.mark.parametrize("twin", [False, True])
def test_a_hang_up_stops_the_encoding_unless_another_request_waits_for_it(smol, twin):
    llm = load(smol)
    prompt = asked(llm, "{} hello", 1)
    listeners = [Listener(llm, prompt, GREEDY) for _ in range(1 + twin)]
    slices = in_short_slices(llm, lambda: len(slices) == 3 and listeners[0].job.cancel())
    start_together(llm, listeners)
    settle()
    assert (listeners[0].events, pages_in_use(llm)) == ([[]], 0)
    assert twin or len(slices) == 3
    output = listeners[1].outputs[0] if twin else answer(llm, prompt, GREEDY)
    assert (bits(output), output.stats.pictures_encoded) == (bits(cold(load(smol), prompt)), 1)


@pytest.mark.parametrize(
    ("error", "message"), [(MemoryError(), "refused the memory"), (ForerunError("cut short"), "^cut short$")]
)
def test_a_tower_that_cannot_load_fails_its_request_and_is_tried_again(smol, error, message):
    def refuse(*_):
        raise error

    llm = load(smol)
    prompt = asked(llm, "{} hello", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VisionTower, "_beside", refuse)
        with pytest.raises(ForerunError, match=message):
            cold(llm, prompt)
    assert bits(cold(llm, prompt)) == bits(cold(load(smol), prompt))


def test_closing_frees_the_tower_and_its_thread(smol):
    gc.collect()
    llm, before = load(smol), set(threading.enumerate())
    prompt = asked(llm, "{} hello", 1)
    cold(llm, prompt)
    held = [weakref.ref(x) for x in (*tower_of(llm)._backends, llm._engine.vision())]
    llm.close()
    assert [x() for x in held] == [None] * 3
    assert set(threading.enumerate()) <= before
    with pytest.raises(ForerunError, match="has been closed"):
        llm._engine.generate(prompt)


def budget_of(model, tokens):
    """For a text of that length, and the bytes that pictures add."""
    checkpoint, options = open_checkpoint(model), Options(draft="off")
    llm = load(model)
    target = replace(Model.of(checkpoint), plan=core_of(llm).runner.plan)
    return Demand([target], options).least(tokens), tower_bytes(record_vision(checkpoint), target, options)


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_the_tower_takes_its_memory_from_a_full_cache_and_keeps_the_context(name, tmp_path):
    model = write(name, tmp_path)
    for_text, for_tower = budget_of(model, 1024)
    llm = load(model, memory=for_text + for_tower + 100_000)
    cache, short = core_of(llm).runner.cache, replace(GREEDY, max_tokens=1)
    while cache.pool.held < cache.pool.limit:
        llm.generate(text(1000, cache.pool.taken), short)
    before = sum(pool.limit * pool.page_bytes for pool in cache.pools)
    prompt = asked(llm, "{} hello", 1)
    outputs = llm._engine.generate_many([prompt, text(1023)], [GREEDY, short])
    assert [bits(x) for x in outputs] == [
        bits(cold(load(model), x, y)) for x, y in zip([prompt, text(1023)], [GREEDY, short], strict=True)
    ]
    assert cache.nbytes + for_tower <= before
    assert llm.context == 1024


def test_a_budget_that_holds_the_tower_only_in_place_of_context_cuts_that_at_the_first_picture(smol):
    for_text, for_tower = budget_of(smol, 256)
    page = core_of(load(smol)).runner.cache.pool.page_bytes
    llm = load(smol, memory=for_text + -(-for_tower // page) * page)
    with pytest.raises(ContextOverflowError, match="holds 256; shorten it or raise memory"):
        asked(llm, "0123456789" * 26 + "{} hello", 1)
    with pytest.raises(ContextOverflowError, match="holds 256; shorten it or raise memory"):
        llm.chat([{"role": "user", "content": ["0123456789" * 26, vision.drawn(1)]}])
    assert llm.context > 600
    endless, prompt = replace(GREEDY, max_tokens=None), asked(llm, "{} hello", 1)
    long, middling, short, late = (
        Listener(llm, text(n, n), replace(endless, max_tokens=m))
        for n, m in ((400, 60), (150, None), (9, None), (500, 1))
    )
    watch(llm, lambda step: step == 5 and llm._engine.prepare(prompt, GREEDY, Extras()))
    start_together(llm, [long, middling, short])
    assert [len(x.outputs[0].token_ids) for x in (long, middling, short)] == [60, 256 - 150, 256 - 9]
    assert short.job.stats.preemptions > 0
    assert llm.context == 256
    assert "the context holds 256" in str(late.start().outputs[0])
    assert bits(cold(llm, prompt)) == bits(cold(load(smol), prompt))


@pytest.mark.parametrize(("context", "remedy"), [(None, "weights=q4"), (512, "a smaller context")])
def test_too_little_memory_for_the_tower_is_an_error_that_costs_text_nothing(smol, context, remedy):
    for_text, for_tower = budget_of(smol, 256)
    llm = load(smol, memory=for_text + for_tower * bool(context), context=context)
    with pytest.raises(ForerunError, match=f"pictures need .* of memory.*; raise memory, or try {remedy}"):
        asked(llm, "{} hello", 1)
    assert len(llm.generate(text((context or 256) - 8), GREEDY).token_ids) == 8


def test_what_cannot_be_done_with_pictures_is_refused(smol, tiny_folder, tmp_path):
    llm = load(smol)
    engine, prompt = llm._engine, asked(llm, "{} hello", 1)
    stop = prompt.pictures[0].stop
    calls = [
        (lambda: engine.score(prompt), "cannot be scored"),
        (lambda: engine.generate([*prompt, 5]), "token ids cannot hold the picture"),
        (lambda: engine.score(prompt[:]), "token ids cannot hold the picture"),
        (lambda: Listener(llm, prompt, GREEDY, prompt_logprobs=1), "cannot be scored"),
        (lambda: engine.generate(PicturePrompt(prompt[:stop], prompt.pictures, prompt.tower)), "cannot end"),
        (lambda: engine.generate(PicturePrompt([5, *prompt], prompt.pictures, prompt.tower)), "been changed"),
        (lambda: load(write("idefics3", tmp_path))._engine.generate(prompt), "for another model"),
        (lambda: load(tiny_folder)._engine.generate(prompt), "a model of text alone"),
        (lambda: cold(load(smol, attention_speculation=0.1), prompt), "leave out attention_speculation"),
    ]
    for call, message in calls:
        with pytest.raises(ForerunError, match=message):
            call()
