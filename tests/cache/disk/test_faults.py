"""Whatever happens to the disk or to the model, an answer keeps its bits."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import filelock
import numpy as np
import pytest
import tiny
from cache.disk.rig import PARAMS, PROMPT, blocks_taken, cached, entries, load, run, warnings
from engine.rig import bits, core_of, settle, text

from forerun import _native
from forerun.cache.disk import folder, identity, writer
from forerun.engine import Engine
from forerun.models import open_checkpoint
from forerun.options import Options


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "emptied": lambda path, other: path.write_bytes(b""),
    "truncated": lambda path, other: os.truncate(path, path.stat().st_size - 1),
    "lengthened": lambda path, other: os.truncate(path, path.stat().st_size + 1),
    "version": lambda path, other: flip(path, 4),
    "count": lambda path, other: flip(path, 31),
    "token": lambda path, other: flip(path, 60),
    "value": lambda path, other: flip(path, -1),
    "swapped": lambda path, other: shutil.copy(other, path),
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_is_computed_and_stored_again(tiny_folder, disk, damage, caplog):
    prompt = text(64) + 2 * text(64, 1) + text(8)  # so the tokens inside cannot give a swap away
    run(tiny_folder, prompt)
    pages = entries(disk)
    DAMAGE[damage](pages[1], pages[2])
    assert [cached(tiny_folder, prompt) for _ in range(2)] == [64, 199]
    assert not warnings(caplog)


def test_each_kind_of_entry_may_be_damaged(model, disk, tmp_path):
    prompt, options = text(70), {"draft": "auto", "draft_rows": 2}
    first, found = run(model, prompt, **options), set()
    shutil.copytree(disk, tmp_path / "whole")
    for path in entries(disk):
        shutil.rmtree(disk)
        shutil.copytree(tmp_path / "whole", disk)
        flip(path, -1)
        output = run(model, prompt, **options)
        assert bits(output) == bits(first)
        found.add(output.stats.cached_tokens)
    assert {0, 69} <= found


def test_a_cache_that_is_all_damaged_is_whole_after_one_request(model, disk):
    run(model)
    for path in [*entries(disk), disk / "usage"]:
        path.write_bytes(bytes(path.stat().st_size))  # as a power cut can leave it
    assert [cached(model) for _ in range(2)] == [0, 199]


def test_a_hybrid_falls_back_on_an_earlier_checkpoint(hybrid, disk):
    prompt = [*text(100), tiny.EOS, *text(50, 1)]
    run(hybrid, prompt)
    flip(entries(disk, "*.state")[1], -1)
    assert [cached(hybrid, prompt) for _ in range(2)] == [101, 150]


def test_the_folder_may_be_deleted_under_a_running_engine(tiny_folder, disk, caplog):
    with load(tiny_folder) as llm:
        core_of(llm).disk.writer._thread.start(list).result()
        shutil.rmtree(disk)
        llm.generate(PROMPT, PARAMS)
    assert (cached(tiny_folder), warnings(caplog)) == (199, [])


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_costs_one_warning_and_is_still_read(tiny_folder, disk, caplog, code):
    def refuse(file, name, parts):
        file.write(b"FR")
        raise OSError(code, os.strerror(code))

    first, before = run(tiny_folder), entries(disk)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder, "write_entry", refuse)
        patch.setattr(writer, "_REST", 0)
        with load(tiny_folder) as llm:
            outputs = [llm.generate(text(200, seed), PARAMS) for seed in (1, 2, 0)]
    assert (bits(outputs[-1]), outputs[-1].stats.cached_tokens) == (bits(first), 199)
    assert warnings(caplog) == [f"cannot write to the disk cache in {disk} ({os.strerror(code)}); going on"]
    assert ({*entries(disk)}, (disk / "incoming").exists()) == ({*before}, False)


def test_a_disk_that_has_room_again_is_written_again(tiny_folder, disk, caplog, monkeypatch):
    resource = pytest.importorskip("resource", reason="it makes the system itself refuse the writes")
    monkeypatch.setattr(writer, "_REST", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with load(tiny_folder) as llm:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            llm.generate(PROMPT, PARAMS)
            settle()
            core_of(llm).disk.writer._thread.start(list).result()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (entries(disk), len(warnings(caplog))) == ([], 1)
        llm.generate(PROMPT, PARAMS)
    assert cached(tiny_folder) == 199


@pytest.mark.parametrize("cause", ["a file", "another user"])
def test_a_folder_that_cannot_be_used_costs_one_warning(tiny_folder, disk, caplog, monkeypatch, cause):
    if cause == "a file":
        disk.parent.write_text("")
    else:
        run(tiny_folder)
        monkeypatch.setattr(os, "geteuid", lambda: disk.stat().st_uid + 1)
    assert cached(tiny_folder) == 0
    (warning,) = warnings(caplog)
    assert warning.startswith(f"cannot use the disk cache in {disk} (")


def test_a_process_that_hangs_with_the_lock_holds_up_no_other(tiny_folder, disk, caplog, monkeypatch):
    run(tiny_folder)
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.01)
    with filelock.FileLock(disk / "lock"):
        assert cached(tiny_folder) == 199
    (warning,) = warnings(caplog)
    assert "another process holds its lock" in warning


def test_entries_from_a_clock_that_ran_ahead_are_evicted_too(tiny_folder, disk):
    run(tiny_folder)
    for path in entries(disk):
        os.utime(path, (time.time() + 1e6,) * 2)
    run(tiny_folder, text(200, 1), disk_cache=blocks_taken(disk))
    assert cached(tiny_folder, text(200, 1)) == 199


def start(model, script):
    opening = f"""
import json, os, signal
from forerun import LLM, SamplingParams
from forerun.cache.disk import folder
def answers(size, prompts):
    with LLM({str(model)!r}, threads=1, draft="off", disk_cache=size) as llm:
        params = SamplingParams(max_tokens=6, temperature=1.0, seed=3, logprobs=2, ignore_eos=True)
        outputs = [llm.generate(prompt, params) for prompt in prompts]
    print(json.dumps([[x.logprob for x in output.logprobs] for output in outputs]))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", opening + script], text=True, **pipes)


def test_a_kill_in_mid_write_leaves_nothing_that_matters(tiny_folder, disk, caplog):
    run(tiny_folder)
    script = f"""
write, count = folder.write_entry, iter(range(9))
def dying(file, name, parts):
    write(file, name, parts)
    if next(count) == 2:
        file.truncate(5000)
        os.kill(os.getpid(), signal.SIGKILL)
folder.write_entry = dying
answers("1GB", [{text(500)}])
"""
    child = start(tiny_folder, script)
    child.communicate()
    assert (child.returncode, (disk / "incoming").stat().st_size) == (-signal.SIGKILL, 5000)
    found = [cached(tiny_folder, text(500)) for _ in range(2)]
    assert (found, warnings(caplog), (disk / "incoming").exists()) == ([200, 499], [], False)


def test_two_processes_share_a_small_cache(tiny_folder, disk):
    prompts = [text(130, seed % 5) + text(70, seed % 7) for seed in range(30)]
    with load(tiny_folder, disk_cache=None) as llm:
        expected = [[x.logprob for x in llm.generate(prompt, PARAMS).logprobs] for prompt in prompts]
    limit = 400_000
    children = [start(tiny_folder, f"answers({limit}, {prompts[::step]})") for step in (1, -1)]
    results = [child.communicate() for child in children]
    assert [error for _, error in results] == ["", ""]
    assert [json.loads(out) for out, _ in results] == [expected, expected[::-1]]
    assert limit / 2 < blocks_taken(disk) <= int((disk / "usage").read_text()) <= limit


@pytest.fixture
def own(tmp_path):
    return tiny.write_folder(tmp_path / "own")


def change_in_place(path, at):
    """Its size and its time stay, as some tools leave them."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 0x40]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def middle_of(path, name):
    """A byte of a row that the key does not read."""
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    start, end = json.loads(content[8 : 8 + size])[name]["data_offsets"]
    return 8 + size + (start + end) // 2


def test_one_weight_that_is_changed_in_place_is_another_model(own):
    first, path = run(own), own / "model.safetensors"
    change_in_place(path, middle_of(path, "model.layers.0.self_attn.v_proj.weight"))
    assert cached(own) == 0
    assert bits(run(own)) != bits(first)


def test_a_file_that_changes_during_the_load_keeps_the_model_off_the_disk(own, disk, caplog):
    checkpoint, path = open_checkpoint(own), own / "model.safetensors"
    time.sleep(0.02)  # a tick of the file system's clock
    change_in_place(path, middle_of(path, "model.layers.0.self_attn.v_proj.weight"))
    with Engine(checkpoint, Options(threads=1, disk_cache="1GB")) as engine:
        engine.generate(PROMPT, PARAMS)
    assert not entries(disk)
    assert warnings(caplog) == [f"going on without the disk cache: {path} changed while it was being loaded"]


@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.01}, {"rope_theta": 77.0}], ids=str)
def test_a_changed_config_is_another_model(own, change):
    first, config = run(own), own / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cached(own) == 0
    assert bits(run(own)) != bits(first)


def test_each_adapter_is_another_model(own, tmp_path):
    width, name = (
        tiny.CONFIG["hidden_size"],
        "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight",
    )
    inputs = open_checkpoint(own).tensors["model.layers.0.self_attn.o_proj.weight"].columns
    (adapter := tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    run(own)
    for row in (5, 6):  # neither is among those that the key reads
        up = np.zeros((width, 2), np.float32)
        up[row] = 1
        factors = {name.format("A"): np.ones((2, inputs), np.float32), name.format("B"): up}
        tiny.write_safetensors(adapter / "adapter_model.safetensors", factors)
        assert [cached(own, lora=adapter) for _ in range(2)] == [0, 199]


@pytest.mark.parametrize(
    "options", [{"weights": "q4"}, {"kv": "f16-q4"}, {"recurrent_state": "f16"}], ids=str
)
def test_each_type_has_entries_of_its_own(hybrid, options):
    run(hybrid)
    assert [cached(hybrid, **options), cached(hybrid, **options), cached(hybrid)] == [0, 199, 199]


def test_another_build_or_instruction_set_starts_afresh(wide, monkeypatch):
    run(wide, kv="q8")
    for isa in _native.usable_isas()[1:]:
        monkeypatch.setenv("FORERUN_ISA", isa)
        assert [cached(wide, kv="q8") for _ in range(2)] == [0, 199]
    monkeypatch.setattr(identity, "_build", lambda: "later")
    assert cached(wide, kv="q8") == 0


def test_the_build_is_known_by_its_kernels_and_not_by_its_number(tmp_path, monkeypatch):
    before = identity._build.__wrapped__()
    monkeypatch.setattr(_native, "__file__", shutil.copy(_native.__file__, tmp_path / "native"))
    assert identity._build.__wrapped__() == before
    flip(tmp_path / "native", -1)
    assert identity._build.__wrapped__() != before


def test_what_changes_no_bit_keeps_the_entries(tiny_folder, tmp_path):
    run(tiny_folder)
    (link := tmp_path / "link").symlink_to(tiny_folder)
    options = {"threads": 2, "prefill_chunk": 9, "context": 300, "kv_layout": "0132", "memory": "1GB"}
    assert cached(link, draft="auto", **options) == 199
