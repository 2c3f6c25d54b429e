import subprocess
import sys
from types import SimpleNamespace

import pytest
from engine.rig import core_of

from forerun import LLM, ForerunError
from forerun.backends.cuda import choice
from forerun.measure.flags.tuning import TuneSettings
from forerun.options import Options
from forerun.runtime import devices, split
from forerun.runtime.gpus import settled, unless_asked


@pytest.fixture
def machine(monkeypatch):
    """Stands in for a driver, torch and the trial."""

    def install(fault=None, cuda="12.8", available=True, capability=(9, 0), version="2.11.0+cu128", busy=""):
        def ones(*_, **__):
            if busy:
                raise RuntimeError(busy)
            return SimpleNamespace(item=lambda: 1)

        card = SimpleNamespace(
            is_available=lambda: available,
            get_device_capability=lambda _: capability,
            get_device_name=lambda _: "Tesla T4",
            device_count=lambda: 1,
        )
        torch = SimpleNamespace(version=SimpleNamespace(cuda=cuda), cuda=card, __version__=version, ones=ones)
        monkeypatch.setenv("CC", "cc")
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(choice, "has_driver", lambda: True)
        monkeypatch.setattr(choice, "find_spec", lambda name: name)
        monkeypatch.setitem(sys.modules, "torch", torch)
        monkeypatch.setitem(
            sys.modules, "forerun.backends.cuda.trial", SimpleNamespace(fault=lambda *_: fault)
        )

    return install


def chosen(**options):
    return settled(Options(**options), None, 1, lambda _: 4096).device


def test_auto_takes_a_sound_gpu_but_not_the_interpreter(machine, monkeypatch):
    machine()
    assert [chosen(), chosen(device="cpu"), chosen(devices="cpu,cpu")] == ["cuda", "cpu", "cpu"]
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert [chosen(), chosen(device="cuda")] == ["cpu", "cuda"]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"cuda": None}, "built without CUDA"),
        ({"available": False}, "CUDA_VISIBLE_DEVICES"),
        ({"capability": (7, 5)}, "Tesla T4 has compute capability 7.5"),
        ({"version": "2.9.1"}, "torch 2.9.1 is too old"),
        ({"busy": "CUDA error: out of memory\nMore"}, "cannot start the GPU: CUDA error: out of memory ("),
        ({"fault": "its first result differs"}, "its first result differs"),
    ],
)
def test_auto_says_why_not(machine, caplog, state, words):
    machine(**state)
    assert chosen() == "cpu"
    assert words in caplog.text


def test_benchmarks_take_a_gpu_only_if_asked(machine):
    machine()
    assert [unless_asked(Options(device=x)).device for x in ("auto", "cuda")] == ["cpu", "cuda"]
    shares = Options(gpu_layers=0), Options(gpu_layers=9), Options(cpu_experts=9)
    assert [unless_asked(x).device for x in shares] == ["cpu", "cuda", "cuda"]
    with pytest.raises(ForerunError, match="--gpu-layers"):
        TuneSettings().check(shares[1])


@pytest.mark.parametrize("options", [{}, {"devices": "torchrun"}])
def test_auto_leaves_a_mesh_on_the_cpu(machine, options):
    machine()
    assert chosen(attention_speculation=0.1, **options) == "cpu"


@pytest.mark.parametrize("memory", [None, "1GB"])
@pytest.mark.parametrize(("free", "words"), [(0, "its budget is 0 kB"), (1, "a share of")])
def test_a_small_card_costs_auto_no_context(machine, monkeypatch, caplog, tiny_folder, memory, free, words):
    on_cpu = LLM(tiny_folder, device="cpu", memory=memory)
    plan = core_of(on_cpu).runner.plan
    machine()
    monkeypatch.setattr(devices, "cuda_activation_bytes", lambda *_: 0)
    monkeypatch.setattr(split, "card_activation_bytes", lambda *_: 0)
    room = int((plan.weight_bytes + 1.5 * plan.cache.page_bytes) / 0.9)
    monkeypatch.setattr(choice, "free_bytes", lambda: free * room)
    assert LLM(tiny_folder, memory=memory).context == on_cpu.context
    [warning] = [x.getMessage() for x in caplog.records if x.levelname == "WARNING"]
    assert words in warning


def test_without_a_driver_cuda_is_refused(tiny_folder, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(choice, "has_driver", lambda: False)
    with pytest.raises(ForerunError, match="device is cuda, but no NVIDIA driver is loaded; install one"):
        LLM(tiny_folder, device="cuda")


def test_without_a_driver_auto_imports_no_torch(tiny_folder):
    code = (
        "import sys, forerun; from forerun.backends.cuda import choice; choice.has_driver = lambda: False; "
        "forerun.LLM(sys.argv[1]); assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tiny_folder], check=True)
