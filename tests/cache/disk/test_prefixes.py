"""What the disk gives back, what it never gets, and how much it keeps."""

import os
import stat
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import tiny
from cache.disk.rig import PARAMS, PROMPT, SAME_BUILD, blocks_taken, cached, entries, load, run, warnings
from engine.rig import Listener, answer, bits, core_of, pages_in_use, settle, text, watch, with_pages

from forerun import ForerunError
from forerun.cache.disk import restore, writer
from forerun.cache.disk.folder import DiskFolder

ONE = replace(PARAMS, max_tokens=1)


def written(llm):
    """Waits for the disk, and leaves the engine open."""
    settle()
    core_of(llm).disk.writer._thread.start(list).result()


@pytest.mark.parametrize("size", [None, 0, "0GB"])
def test_nothing_is_written_unless_it_is_asked_for(tiny_folder, disk, size):
    run(tiny_folder, disk_cache=size, draft="auto")
    assert not disk.parent.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disk_cache": "lots"}, "disk_cache must be a size such as 4GB"),
        ({"disk_cache": True}, "disk_cache must be a size"),
        ({"disk_cache": -1}, "disk_cache must be a size"),
        ({"disk_cache": "10"}, "a disk_cache of 10 bytes holds nothing; give a unit"),
        ({"device": "reference"}, "does not work with device=reference"),
        ({"devices": "torchrun", "attention_speculation": 0.1}, "does not work with devices=torchrun"),
    ],
)
def test_what_cannot_work_is_refused(tiny_folder, options, message):
    with pytest.raises(ForerunError, match=message):
        load(tiny_folder, **options)


def test_after_a_restart_only_the_last_token_of_a_prompt_runs(model):
    first = run(model)
    with load(model) as llm:
        rows = watch(llm)
        second = llm.generate(PROMPT, PARAMS)
    assert (first.stats.cached_tokens, second.stats.cached_tokens, rows) == (0, 199, [1] * 6)
    assert bits(first) == bits(second)


def test_the_next_turn_goes_on_from_the_answer_and_replaces_its_last_page(model, disk):
    assert cached(model, [*PROMPT, *run(model).token_ids, 9, 9]) == 205
    assert len(entries(disk, "*.page0")) == 4


@pytest.mark.parametrize("shared", [1, 63, 64, 65, 150])
def test_a_text_that_parts_from_a_stored_one_takes_just_what_they_share(tiny_folder, shared):
    run(tiny_folder)
    alike = PROMPT[shared] + (32 if PROMPT[shared] < 200 else -32)  # it has the same letter in a file's name
    assert cached(tiny_folder, [*PROMPT[:shared], alike, *PROMPT[shared + 1 :]]) == shared


def test_a_hybrid_goes_on_from_the_last_message_that_is_unchanged(hybrid):
    turn = [*text(100), tiny.EOS]
    run(hybrid, turn + text(50, 1))
    assert cached(hybrid, turn + text(50, 2)) == 101


def test_a_window_that_was_not_kept_is_computed_again(sliding):
    run(sliding, text(900))
    assert [cached(sliding, text(900)[:n] + text(9, 1)) for n in (850, 400)] == [850, 0]


def test_the_disk_adds_to_what_memory_holds_and_gives_back_what_it_evicted(model):
    with with_pages(model, 5, 2, threads=1, disk_cache="100MB") as llm:
        first = llm.generate(PROMPT, PARAMS)
        llm.generate(PROMPT[:70] + text(240, 1), PARAMS)
        written(llm)
        assert core_of(llm).runner.cache.adoptable(PROMPT) < 128
        second = llm.generate(PROMPT, PARAMS)
        settle()
        assert (bits(second), second.stats.cached_tokens, pages_in_use(llm)) == (bits(first), 199, 0)


def test_a_request_is_on_disk_soon_after_it_ends(model):
    with load(model) as llm:
        llm.generate(PROMPT, PARAMS)
        written(llm)
        assert cached(model) == 199


def test_closing_keeps_what_an_unfinished_prompt_had_run(model):
    llm, reached = load(model, prefill_chunk=50), threading.Event()
    driver = llm._engine._driver

    def stall(step):
        if step == 1:
            reached.set()
            while not driver._failure:
                os.sched_yield()

    watch(llm, stall)
    Listener(llm, PROMPT, PARAMS).start()
    reached.wait()
    llm.close()
    assert cached(model) == 100


def test_a_process_that_exits_without_closing_writes_its_backlog(tiny_folder):
    script = f"""
import time
from forerun import LLM, SamplingParams
from forerun.cache.disk import folder, writer
{SAME_BUILD}
write, writer._QUEUE_BYTES = folder.DiskFolder.write, 1
folder.DiskFolder.write = lambda *entry: time.sleep(0.05) or write(*entry)
llm = LLM({str(tiny_folder)!r}, threads=1, draft="off", disk_cache="1GB")
llm.generate({PROMPT}, SamplingParams(max_tokens=1))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert cached(tiny_folder) == 199


def test_a_request_that_refuses_the_cache_leaves_no_trace_and_takes_nothing(tiny_folder, kin_folder, disk):
    options = {"draft": ["auto", kin_folder], "draft_rows": 3}
    with load(tiny_folder, **options) as llm:
        assert answer(llm, PROMPT, PARAMS, use_cache=False, choices=3).stats.drafted
        llm.score(PROMPT)
    assert not entries(disk)
    run(tiny_folder, **options)
    with load(tiny_folder, **options) as llm:
        assert answer(llm, PROMPT, PARAMS, use_cache=False).stats.cached_tokens == 0


@pytest.mark.parametrize("options", [{}, {"kv": "q8-q4"}, {"kv_layout": "3210"}], ids=str)
def test_a_page_holds_nothing_of_another_request_that_shared_it(wide, disk, options):
    def stored():
        (page,) = entries(disk)
        content = page.read_bytes()
        page.unlink()
        return content

    run(wide, text(20), ONE, **options)
    alone = stored()
    with load(wide, **options) as llm:
        answer(llm, text(60), ONE, use_cache=False)
        llm.generate(text(20), ONE)
    assert stored() == alone


def test_a_request_that_fails_leaves_nothing(tmp_path, disk):
    def edit(tensors):
        tensors["model.norm.weight"][:] = float("nan")

    with pytest.raises(ForerunError, match="finite"):
        run(tiny.write_folder(tmp_path / "broken", edit=edit))
    assert not entries(disk)


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_rows_that_guessed_attention_are_not_stored(tiny_folder, disk, devices):
    options = {"attention_speculation": 1e9, "attention_window": 2, "devices": devices, "threads": 2}
    lossy = run(tiny_folder, **options)
    assert lossy.stats.attention_rows == 5
    assert cached(tiny_folder, **options) == 199
    assert cached(tiny_folder, PROMPT + lossy.token_ids, **options) == 200


def test_only_its_owner_can_read_it(tiny_folder, disk):
    disk.mkdir(parents=True)
    disk.chmod(0o777)
    umask = os.umask(0)
    try:
        run(tiny_folder, draft="auto")
    finally:
        os.umask(umask)
    modes = {(x.is_dir(), stat.S_IMODE(x.stat().st_mode)) for x in (disk, *disk.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def page_size(tiny_folder, disk):
    run(tiny_folder, text(64, 99), ONE)
    size = blocks_taken(disk)
    entries(disk)[0].unlink()
    return size


def test_the_least_recently_used_text_goes_first_and_its_tail_before_its_head(tiny_folder, disk):
    limit = 10 * page_size(tiny_folder, disk)
    for seed in (1, 2, 1, 3):
        run(tiny_folder, text(256, seed), ONE, disk_cache=limit)
        assert blocks_taken(disk) <= limit
    assert [cached(tiny_folder, text(256, seed)) for seed in (1, 2, 3)] == [255, 128, 255]


def test_a_text_that_is_larger_than_the_cache_keeps_its_head(tiny_folder, disk):
    limit = 3 * page_size(tiny_folder, disk)
    found = [cached(tiny_folder, text(500), disk_cache=limit) for _ in range(3)]
    assert found[0] == 0 < min(found[1:])
    assert blocks_taken(disk) <= limit


def test_a_cache_that_is_too_small_for_one_page_says_so(tiny_folder, disk, caplog):
    size = page_size(tiny_folder, disk)
    assert [cached(tiny_folder, disk_cache=size // 2) for _ in range(2)] == [0, 0]
    assert "this model's first 64 tokens take" in warnings(caplog)[0]


def test_all_models_share_one_limit_and_a_lower_one_holds_at_once(tiny_folder, kin_folder, disk):
    limit = 4 * page_size(tiny_folder, disk)
    (other := disk / "notes" / "mine.txt").parent.mkdir()
    other.write_text("kept")
    run(tiny_folder, text(900))
    load(kin_folder, disk_cache=limit).close()
    assert other.read_text() == "kept"
    other.unlink()
    assert 0 < blocks_taken(disk) <= limit
    run(kin_folder, disk_cache=limit)
    assert blocks_taken(disk) <= limit
    assert cached(kin_folder) == 199


def test_a_slow_disk_holds_up_no_answer_and_few_copies_wait_for_it(tiny_folder, monkeypatch):
    go, write = threading.Event(), DiskFolder.write
    monkeypatch.setattr(DiskFolder, "write", lambda *entry: go.wait() and write(*entry))
    with load(tiny_folder, memory="1GB") as llm:
        runner, copies = core_of(llm).runner, []
        read = runner.backend.read_page
        runner.backend.read_page = lambda *page: copies.append(page) or read(*page)
        monkeypatch.setattr(writer, "_QUEUE_BYTES", 2 * runner.cache.pool.page_bytes)
        try:
            for seed in range(3):
                llm.generate(text(300, seed), PARAMS)
            assert len(copies) == 2
        finally:
            go.set()
    assert [cached(tiny_folder, text(300, seed)) for seed in range(3)] == [299] * 3


def test_other_requests_go_on_while_one_waits_for_the_disk_and_it_can_be_cancelled(model, monkeypatch):
    first, asked, go, read = run(model), threading.Event(), threading.Event(), DiskFolder.read
    monkeypatch.setattr(DiskFolder, "read", lambda *entry: asked.set() or (go.wait() and read(*entry)))
    with load(model) as llm:
        try:
            waiting = Listener(llm, PROMPT, PARAMS).start()
            asked.wait()
            assert llm.generate([PROMPT[0] + 1, 5, 6], PARAMS).token_ids
            waiting.job.cancel()
            settle()
            assert (waiting.events, pages_in_use(llm), core_of(llm).disk.readers.ahead) == ([[]], 0, 0)
        finally:
            go.set()
        assert bits(llm.generate(PROMPT, PARAMS)) == bits(first)


def test_a_long_restore_is_spread_over_steps_and_is_shared(tiny_folder, monkeypatch):
    run(tiny_folder, text(900))
    with load(tiny_folder) as llm:
        runner, steps = core_of(llm).runner, []
        monkeypatch.setattr(restore, "_STEP_BYTES", 2 * runner.cache.pool.page_bytes)
        rows, write = watch(llm), runner.backend.write_page
        runner.backend.write_page = lambda *page: steps.append(len(rows)) or write(*page)
        with llm._engine.paused():
            talker = Listener(llm, [PROMPT[0] + 1], replace(PARAMS, max_tokens=1000)).start()
            readers = [Listener(llm, text(896) + text(5, seed), ONE).start() for seed in (1, 2, 3)]
        assert [x.outputs[0].stats.cached_tokens for x in readers] == [896] * 3
        assert len(talker.outputs[0].token_ids) == 1000
    assert len(steps) == 14
    assert max(map(steps.count, steps)) <= 2
