"""A model on two devices. Here both are the CPU; tests/cuda/device/run_split.py has the GPU's kernels."""

import json
import sys
from types import SimpleNamespace

import assistants
import block_heads
import encoders
import families
import pytest
import tiny
from engine import seeing
from engine.rig import Oracle, bits, core_of, text
from splits import cpu_as_card

from forerun import LLM, ForerunError, SamplingParams
from forerun.host.catalog import Catalog
from forerun.host.loaded import LoadedModels
from forerun.host.loader import BudgetLoader
from forerun.models import open_checkpoint, record_plan
from forerun.options import Budgets, Options
from forerun.plan.ops import Experts
from forerun.plan.split import Division, GpuShare, Side
from forerun.runtime import budget, devices, gpus, split
from forerun.runtime.costs import CPU_PRICES, GPU_PRICES, CostCurve

PARAMS = SamplingParams(max_tokens=8, temperature=1.1, seed=5, logprobs=3, ignore_eos=True)
PROMPTS = [text(70), text(3, 1), text(70) + text(9, 2)]


@pytest.fixture(autouse=True)
def _card(monkeypatch, quick_closing):
    cpu_as_card(monkeypatch)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


def load(model, **options):
    return LLM(model, **{"device": "cuda", "threads": 1, "draft": "off"} | options)


def answers(llm, params=PARAMS):
    """Two in a batch, and then one that may reuse a prefix."""
    return [*llm.generate_many(PROMPTS[:2], [params] * 2), llm.generate(PROMPTS[2], params)]


def all_bits(outputs):
    return [bits(x) for x in outputs]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_cut_of_every_family_keeps_the_bits(family, tmp_path):
    model = families.write(family, tmp_path)
    plain = answers(whole := load(model, device="cpu"))
    config = json.loads((model / "config.json").read_text(encoding="utf-8"))
    count = config.get("num_hidden_layers") or len(config["layers_block_type"])
    shares = [(n, 0) for n in range(1, count)]
    shares += [(count, count), (count - 1, count - 1)] * bool(core_of(whole).runner.plan.ops_of(Experts))
    for layers, experts in shares:
        llm = load(model, gpu_layers=layers, cpu_experts=experts, prefill_chunk=33)
        assert f"{count} layers" in llm._engine.status().placement
        Oracle(llm, [prompt + x.token_ids for prompt, x in zip(PROMPTS, plain, strict=True)])
        outputs = answers(llm)
        assert all_bits(outputs) == all_bits(plain), (layers, experts)
        assert sum(x.stats.accepted for x in outputs) > 0
        assert outputs[2].stats.cached_tokens == plain[2].stats.cached_tokens


def with_head(kind, folder, deep):
    if kind == "mtp":
        return families.write("qwen3_5_moe_text", folder, mtp=True), "mtp"
    if kind == "assistant":
        target = families.build("gemma4_text")
        return assistants.saved(folder, target, assistants.build(target))
    if kind == "eagle":
        return deep, families.write_eagle(folder)
    return deep, block_heads.write(folder, block_heads.CASES[kind])


@pytest.mark.parametrize("kind", ["mtp", "eagle", "assistant", "z-lab", "speculators"])
def test_a_head_guesses_as_it_does_on_one_device(kind, deep, tmp_path, caplog):
    """Under specinfer its logits decide the text, so their bits show too."""
    model, head = with_head(kind, tmp_path, deep)
    options = {"draft": head, "draft_rows": 3, "verify": "specinfer"}
    expected = answers(load(model, device="cpu", **options))
    for layers in (1, 3):
        outputs = answers(load(model, gpu_layers=layers, cpu_experts=2, **options))
        assert all_bits(outputs) == all_bits(expected)
        assert [x.stats.drafted for x in outputs] == [x.stats.drafted for x in expected]
    assert all(x.stats.drafted for x in expected)
    assert not [x for x in caplog.records if x.levelname == "WARNING"]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_small", "gemma4_large"])
def test_pictures_keep_their_bits(name, tmp_path):
    model = seeing.write(name, tmp_path)
    whole, split = load(model, device="cpu"), load(model, gpu_layers=1, prefill_chunk=2)
    prompt = seeing.asked(whole, "{} hello", 1)
    assert bits(seeing.cold(split, prompt)) == bits(seeing.cold(whole, prompt))


def test_the_disk_cache_serves_only_the_placement_that_wrote_it(tmp_path, monkeypatch):
    """The model has pages, two kinds of state, n-grams and experts."""
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    model, outputs = families.write("qwen4_exp_text", tmp_path / "model"), []
    prompt = PROMPTS[0]
    for layers, experts in [(2, 0), (2, 0), (1, 0), (2, 9), (0, 0)]:
        with load(model, gpu_layers=layers, cpu_experts=experts, disk_cache="100MB") as llm:
            if not outputs:
                prompt = prompt + llm.generate(prompt, PARAMS).token_ids
                outputs.append(None)
            else:
                outputs.append(llm.generate([*prompt, 5], PARAMS))
    assert [x.stats.cached_tokens for x in outputs[1:]] == [len(prompt) - 1, 0, 0, 0]
    assert all_bits(outputs[1:]) == all_bits(outputs[-1:]) * 4


def test_each_side_holds_only_its_own_weights_and_layers(tmp_path):
    plan = record_plan(open_checkpoint(families.write("qwen3_moe", tmp_path, **FOUR_MIXTURES)))
    split = Division.of(plan, GpuShare(layers=3, experts=2)).split(plan)
    host, card = ({x.name for x in part.weights} for part in split.parts)
    assert host & card == {"model.embed_tokens.weight"}  # which is tied, and so the output matrix too
    assert host == {
        x.name
        for x in plan.weights
        if x.name.startswith(("model.embed", "model.layers.0.", "model.layers.1.mlp.experts."))
    }
    assert [part.cache.layers for part in split.parts] == [1, 3]
    assert split.turns == (Side.HOST, Side.CARD) * 2


FOUR_MIXTURES = {"num_hidden_layers": 4, "mlp_only_layers": [], "tie_word_embeddings": True}


def test_each_budget_bounds_the_context(deep):
    """A layer's page is 8 kB, and the host has three layers to the card's one."""

    def context(host, card, **options):
        return load(deep, gpu_layers=1, _budgets=Budgets(host, card), **options).context

    def least(tried):
        low, high = 0, 1 << 22
        while high - low > 256:
            try:
                tried(middle := (low + high) // 2)
                high = middle
            except ForerunError:
                low = middle
        return high

    ample, page = 1 << 30, 2 * 2 * 2 * 16 * 64
    host, card = least(lambda x: context(x, ample)), least(lambda x: context(ample, x))
    assert context(ample, card + 3 * page) == context(host + 9 * page, ample) == 256
    assert context(ample, ample, memory=host + card + 8 * page) == 192
    with pytest.raises(ForerunError, match=r"^the GPU's part of .* needs .* or fewer gpu_layers$"):
        context(ample, card - 1000)
    with pytest.raises(ForerunError, match=r"^the CPU's part of .* needs .* or more gpu_layers$"):
        context(host - 1000, ample)


def test_a_splits_first_prices_lie_between_the_two_devices(deep):
    plan = record_plan(open_checkpoint(deep))
    curves = [CostCurve(plan, CPU_PRICES), *(core_of(load(deep, gpu_layers=n)).runner.costs for n in (1, 3))]
    seconds = [x.seconds(*x.load([(100, 8, 8)])) for x in (*curves, CostCurve(plan, GPU_PRICES))]
    assert seconds == sorted(set(seconds), reverse=True)
    on_card = CostCurve(plan, CPU_PRICES, {op.out for op in plan.ops})
    assert on_card.seconds(*on_card.load([(100, 8, 8)])) == pytest.approx(seconds[-1], rel=1e-9)


def test_without_a_gpu_the_options_are_harmless(deep, caplog):
    caplog.set_level("INFO", "forerun")
    assert load(deep, device="cpu", gpu_layers=2, cpu_experts=1)._engine.placement == "the CPU"
    assert "change nothing here, since no GPU is in use" in caplog.text
    assert load(deep, gpu_layers=0)._engine.placement == "the CPU"


def test_the_log_names_the_placement(deep, caplog):
    caplog.set_level("INFO", "forerun")
    load(deep, gpu_layers=3, cpu_experts=4)
    assert "running on the GPU (the last 3 of 4 layers) and the CPU" in caplog.text


def test_attention_speculation_refuses_a_split(deep):
    with pytest.raises(ForerunError, match="needs the whole model on each device; leave out gpu_layers"):
        load(deep, gpu_layers=2, attention_speculation=0.1)


def test_a_server_unloads_a_split_model_when_the_card_is_short(deep, tmp_path, monkeypatch):
    """The host has room for many, and the card for one."""
    cpu_as_card(monkeypatch, free=int(1.6 * core_of(load(deep, gpu_layers=3)).runner.on_gpu))
    models = LoadedModels(BudgetLoader(Options(device="cuda", gpu_layers=3, threads=1, draft="off")))
    try:
        for folder in (deep, tiny.write_folder(tmp_path, num_hidden_layers=4)):
            lease = models.acquire(Catalog().resolve(str(folder)))
            assert "the last 3 of 4" in lease.granted.result(60).model.status().placement
            models.release(lease)
            [listed] = models.listed()
            assert (listed.entry, 0 < listed.on_gpu < listed.size) == (lease.entry, True)
    finally:
        models.close()


@pytest.mark.parametrize(
    ("layers", "experts", "splits"),
    [(4, 0, [False]), (4, 2, [True, False]), (2, 0, [True, False]), (4, 4, [True]), (2, 4, [True])],
)
def test_auto_tries_both_the_crossings_and_any_experts_on_the_card(
    tmp_path, monkeypatch, layers, experts, splits
):
    plan, tried = record_plan(open_checkpoint(families.write("qwen3_moe", tmp_path, **FOUR_MIXTURES))), []
    monkeypatch.setattr(gpus, "has_gpu", lambda: True)
    trial = SimpleNamespace(fault=lambda *arguments: tried.append(arguments[-1]))
    monkeypatch.setitem(sys.modules, "forerun.backends.cuda.trial", trial)
    options = gpus.settled(Options(gpu_layers=layers, cpu_experts=experts), plan, 1, lambda _: 4096)
    assert (options.device, tried) == ("cuda", splits)


def test_a_share_that_has_no_meaning_gets_a_note(deep, tmp_path, caplog):
    caplog.set_level("INFO", "forerun")
    load(deep, gpu_layers=2, cpu_experts=3)
    assert "cpu_experts changes nothing, since" in caplog.text
    LLM(encoders.write("bert", tmp_path), gpu_layers=1, threads=1)
    assert "since only a generator is split" in caplog.text


def test_a_whole_model_that_does_not_fit_the_card_is_told_of_the_split(deep, monkeypatch):
    cpu_as_card(monkeypatch, free=1000)
    monkeypatch.setattr(devices, "cuda_activation_bytes", lambda *_: 0)
    with pytest.raises(ForerunError, match=r"needs .* or fewer gpu_layers$"):
        load(deep)


def test_the_hosts_spare_memory_counts_the_weights_once(deep, monkeypatch):
    """What is free falls as they load."""
    free, backend = [1 << 30], split.card_backend
    monkeypatch.setattr(budget, "free_memory", lambda: free[-1])
    cpu_as_card(monkeypatch, free=1 << 22)
    steady = core_of(load(deep, gpu_layers=1)).runner.spare
    monkeypatch.setattr(split, "card_backend", lambda *x: free.append(1 << 29) or backend(*x))
    assert core_of(load(deep, gpu_layers=1)).runner.spare == steady > 0
