"""A model on the GPU's kernels and the CPU's, and a card that runs out of memory."""

import gc
import weakref
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from unittest.mock import MagicMock, Mock

import families
import numpy as np
import pytest
import tiny
import torch
from engine.rig import bits, core_of, pages_in_use, settle

from forerun import LLM, ForerunError, SamplingParams
from forerun.backends.cuda import trial
from forerun.backends.cuda.gpu import Gpu, PinnedBuffer
from forerun.errors import GpuMemoryError, UnavailableError
from forerun.models import open_checkpoint, record_plan
from forerun.runtime import gpus, sharing

PROMPT = [5, 9, 7, 5]
PARAMS = SamplingParams(max_tokens=3, temperature=0.8, seed=3, logprobs=2, ignore_eos=True)
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
NO_MEMORY = r"^the GPU is out of memory; [^\n]*$"


def load(model, **options):
    usual = {"device": "cuda", "threads": 1, "draft": "off", "context": 128, "weights": "bf16"}
    return LLM(model, **usual | options)


def assert_near_the_cpu(model, output, prompt=PROMPT, atol=0.02, **options):
    scores = load(model, device="cpu", **options).score(prompt + output.token_ids)[len(prompt) - 1 :]
    np.testing.assert_allclose([x.logprob for x in output.logprobs], scores, atol=atol)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("small"), **ONE_HEAD)


@pytest.fixture(scope="module")
def plain(small):
    return load(small, gpu_layers=1).generate(PROMPT, PARAMS)


def test_layers_on_both_sides(small, plain, tmp_path, monkeypatch):
    assert_near_the_cpu(small, plain)
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path))
    options = {"draft": ["self", "lookup"], "draft_rows": 3, "prefill_chunk": 3, "disk_cache": "10MB"}
    for cached in (0, len(PROMPT) - 1):
        with load(small, gpu_layers=1, threads=2, **options) as llm:
            output = llm.generate(PROMPT, PARAMS)
        assert (bits(output), output.stats.cached_tokens) == (bits(plain), cached)
        assert output.stats.accepted > 0


def test_a_hybrids_experts_on_the_cpu_with_its_head(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = families.write("qwen3_5_moe_text", tmp_path, mtp=True, **layers)
    output = load(model, cpu_experts=2).generate(PROMPT, PARAMS)
    assert_near_the_cpu(model, output)
    drafted = load(model, cpu_experts=2, draft="mtp", draft_rows=2, draft_depth=1).generate(PROMPT, PARAMS)
    assert (bits(drafted), drafted.stats.drafted > 0) == (bits(output), True)


def test_a_layer_on_the_card_reads_a_cache_on_the_cpu(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    layers = {"num_hidden_layers": 4, "layer_types": kinds * 2, "num_kv_shared_layers": 2}
    model = families.write("gemma4_text", tmp_path, **layers, **ONE_HEAD)
    assert_near_the_cpu(model, load(model, gpu_layers=3).generate(PROMPT, replace(PARAMS, max_tokens=2)))


def test_the_trial_passes_with_experts_on_the_cpu(tmp_path):
    model = families.write("qwen3_moe", tmp_path, mlp_only_layers=[], **ONE_HEAD)
    assert trial.fault(record_plan(open_checkpoint(model)), 40, 1, split=True) is None


def refuse(patch, method, when=lambda *_: True):
    """Makes a method of every real `Gpu` fail as torch does."""
    usual = getattr(Gpu, method)

    def refusing(gpu, *arguments):
        if not gpu.abstract and when(gpu, *arguments):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.\nSee the docs.")
        return usual(gpu, *arguments)

    patch.setattr(Gpu, method, refusing)


@pytest.mark.parametrize("layers", [None, 1])
def test_no_memory_at_load_is_one_line(small, monkeypatch, layers):
    refuse(monkeypatch, "zeros")
    with pytest.raises(ForerunError, match=NO_MEMORY):
        load(small, gpu_layers=layers)


def test_no_memory_at_load_gives_auto_a_smaller_share(tmp_path, monkeypatch, caplog):
    """The card seems ample, and holds only so many bytes. Each attempt must have let go of the last one's."""
    model = tiny.write_folder(tmp_path, num_hidden_layers=6, intermediate_size=4096, **ONE_HEAD)
    monkeypatch.setattr(gpus, "has_gpu", lambda: True)
    monkeypatch.setattr(trial, "fault", lambda *_: None)
    monkeypatch.setattr(sharing, "_HEAD_BYTES", 0)
    most = core_of(load(model, gpu_layers=4)).runner.on_gpu + 100_000
    gc.collect()
    live = weakref.WeakSet()
    refuse(monkeypatch, "zeros", lambda gpu, *_: live.add(gpu) or sum(x.allocated for x in live) > most)
    engine = load(model, device="auto")._engine
    assert engine.placement in [f"the GPU (the last {n} of 6 layers) and the CPU" for n in (3, 4)]
    assert "the GPU ran out of memory while" in caplog.text
    most = 0
    assert load(model, device="auto")._engine.placement == "the CPU"


@pytest.mark.parametrize(
    ("place", "method"), [("the cache", "zeros"), ("a capture", "capture"), ("a step", "run")]
)
@pytest.mark.parametrize("layers", [None, 1])
def test_no_memory_later_fails_only_the_request(small, plain, monkeypatch, place, method, layers):
    llm, params = load(small, gpu_layers=layers, draft="lookup"), replace(PARAMS, max_tokens=1)
    with monkeypatch.context() as patch:
        refuse(patch, method)
        with pytest.raises(UnavailableError, match=NO_MEMORY):
            llm.generate(PROMPT, params)
    settle()
    assert (llm._engine.status().failure, pages_in_use(llm)) == (None, 0)
    output = llm.generate(PROMPT, params)
    assert (output.token_ids, output.stats.cached_tokens) == (plain.token_ids[:1], 0)
    assert layers is None or output.logprobs == plain.logprobs[:1]


def test_no_memory_while_guesses_are_kept_fails_only_the_request(small, plain, monkeypatch):
    llm = load(small, gpu_layers=1, draft="self", draft_rows=2)
    with monkeypatch.context() as patch:

        def refused(*_):
            raise GpuMemoryError("the GPU is out of memory; try less")

        patch.setattr(core_of(llm).runner.cache, "gather", refused)
        with pytest.raises(UnavailableError, match=NO_MEMORY):
            llm.generate(PROMPT, PARAMS)
    output = llm.generate(PROMPT, PARAMS)
    assert (bits(output), output.stats.accepted > 0) == (bits(plain), True)


def test_a_slab_is_taken_alone_if_its_lot_is_refused(small, monkeypatch):
    backend = core_of(load(small)).runner.backend
    backend.add_pages(1)
    words = len(backend.groups[0].slabs[0])
    refuse(monkeypatch, "zeros", lambda gpu, count, *_: count > words)
    backend.add_pages(1)
    assert len(backend.groups[0].slabs) == 2


def test_a_refused_load_holds_nothing_while_its_error_lives(small, monkeypatch):
    """So a handler can load again with fewer layers. The driver gets the memory back, as after `close`."""
    live, held = weakref.WeakSet(), []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: held.append(len(live)))
    refuse(monkeypatch, "zeros", lambda gpu, *_: live.add(gpu) or gpu.allocated > most)
    most = 1 << 40
    llm = load(small)
    most = core_of(llm).runner.on_gpu // 2
    llm.close()
    with pytest.raises(ForerunError, match=NO_MEMORY) as refused:
        load(small)
    assert (held, bool(refused.value.__cause__)) == ([1, 0, 0], True)


def test_a_buffer_whose_pinned_half_is_refused_stays_where_the_graphs_read_it(monkeypatch):
    gpu = Gpu()
    with gpu.working():
        buffer = PinnedBuffer(gpu, 4, torch.int32)
        known = buffer.device
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", Mock(side_effect=RuntimeError("CUDA error: out of memory")))
            with pytest.raises(GpuMemoryError), gpu.working():
                buffer.fill(np.arange(9))
        buffer.fill(np.arange(4))
        assert (known.tolist(), buffer.moves) == ([0, 1, 2, 3], 0)


def test_no_model_works_on_a_stream_that_is_being_captured(monkeypatch):
    """Streams and graphs are simulated: as in torch, each priority has 32 streams, handed out in turn."""
    turns, current, captured = defaultdict(count), [], set()

    @contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    models = [Gpu() for _ in range(40)]
    graph = Mock(capture_begin=lambda **_: captured.add(current[-1]))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _, priority=0: (priority, next(turns[priority]) % 32))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "stream", on)
    for gpu in models:
        gpu.stream = torch.cuda.Stream(gpu.device)
        with on(gpu.stream):
            gpu.capture([MagicMock()])
    assert (len(captured), captured & {gpu.stream for gpu in models}) == (32, set())
