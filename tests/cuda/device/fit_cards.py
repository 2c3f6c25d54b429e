"""What `auto` makes of published shapes beside cards of 6 to 80 GB.

The cards are simulated: the backend is the real one, but holds no memory. The checkpoints are sparse files.
"""

import json
import math

import pytest
import tiny

from forerun.backends.cuda import choice, trial
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.gpu import Gpu
from forerun.backends.cuda.relay import RelayBackend
from forerun.cache.pools import slab_pages
from forerun.host import loader
from forerun.host.catalog import Catalog
from forerun.load import choose_forms
from forerun.models import open_checkpoint
from forerun.options import Options
from forerun.plan.shapes import PAGE
from forerun.plan.split import Side
from forerun.runtime import budget
from forerun.runtime.budget import Demand, cache_limits, placements
from forerun.runtime.runner import Model
from forerun.runtime.sharing import placed, planned_placement
from forerun.runtime.split import SplitPlacement, described
from forerun.speculate.setup import DraftSetup

MIB, GIB = 1 << 20, 1 << 30
TAKEN = 600 * MIB  # of a card, by the driver and torch's context
LLAMA = {"vocab_size": 128256, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 131072}
SHAPES = {
    "8B": LLAMA | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
    "70B": LLAMA | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672},
    "30B-A3B": {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151936}
    | {"num_hidden_layers": 48, "hidden_size": 2048, "head_dim": 128, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"max_position_embeddings": 40960},
}


def write_hollow(folder, shape):
    config = tiny.CONFIG | shape | {"tie_word_embeddings": False}
    width, size = config["hidden_size"], config["head_dim"]
    config["num_attention_heads"] = max(width // size, 32)
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer = {f"{x}_layernorm.weight": (width,) for x in ("input", "post_attention")}
    layer |= {f"self_attn.{x}_proj.weight": (n, width) for x, n in (("q", queries), ("k", keys), ("v", keys))}
    layer["self_attn.o_proj.weight"] = width, queries
    if experts := config.get("num_experts"):
        inner = config["moe_intermediate_size"]
        layer |= {f"self_attn.{x}_norm.weight": (size,) for x in "qk"} | {"mlp.gate.weight": (experts, width)}
        layer["mlp.experts.gate_up_proj"] = experts, 2 * inner, width
        layer["mlp.experts.down_proj"] = experts, width, inner
    else:
        layer |= {f"mlp.{x}_proj.weight": (config["intermediate_size"], width) for x in ("gate", "up")}
        layer["mlp.down_proj.weight"] = width, config["intermediate_size"]
    shapes = {
        f"model.layers.{n}.{x}": own for n in range(config["num_hidden_layers"]) for x, own in layer.items()
    }
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (config["vocab_size"], width))
    table, end = {}, 0
    for name, own in (shapes | {"model.norm.weight": (width,)}).items():
        table[name] = {"dtype": "BF16", "shape": own, "data_offsets": [end, end := end + 2 * math.prod(own)]}
    header = json.dumps(table).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    tiny.write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_hollow(tmp_path_factory.mktemp(name), shape) for name, shape in SHAPES.items()}


@pytest.fixture
def machine(monkeypatch):
    def install(card, host=64):
        monkeypatch.setattr(choice, "free_bytes", lambda: card * GIB - TAKEN)
        monkeypatch.setattr(budget, "free_memory", lambda: host * GIB)

    monkeypatch.setattr(choice, "has_driver", lambda: True)
    monkeypatch.setattr(choice, "obstacle", lambda: None)
    monkeypatch.setattr(trial, "fault", lambda *_: None)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return install


def opened(folder, weights):
    checkpoint = choose_forms(open_checkpoint(folder), weights)[0]
    return checkpoint, Model.of(checkpoint)


def reserved(requests):
    """What torch's caching allocator takes from the card for these, by its documented sizes of segment."""
    total, gaps = 0, {True: [], False: []}
    for size in (math.ceil(x / 512) * 512 for x in requests):
        free = gaps[small := size <= MIB]
        if fitting := [x for x in free if x >= size]:
            free.remove(block := min(fitting))
        else:
            block = (
                2 * MIB if small else 20 * MIB if size < 10 * MIB else math.ceil(size / (2 * MIB)) * 2 * MIB
            )
            total += block
        if block - size > (0 if small else MIB):
            free.append(block - size)
    return total


def filled(target, options, monkeypatch):
    """The sizes that the card is asked for, until the cache has every page that the budget promised."""
    requests, zeros = [], Gpu.zeros
    pages, [place] = cache_limits([target], options).pages, placements([target], options)
    monkeypatch.setattr(Gpu, "zeros", lambda *x: requests.append((made := zeros(*x)).nbytes) or made)
    if isinstance(place, SplitPlacement):
        part = place.division.split(place.plan).parts[Side.CARD]
        backend = RelayBackend.of(part, place.capacity, Gpu(abstract=True))
    else:
        backend = CudaBackend(place.plan, place.capacity, Gpu(abstract=True))
    slab, [group] = slab_pages(place.plan.cache.page_bytes), backend.groups
    for start in range(0, pages, slab):
        group._slab(min(slab, pages - start) * group.shape.page_bytes // 2)
        group.slabs.append(None)
    group.scratch(128)
    return pages * PAGE, requests


@pytest.mark.parametrize(
    ("name", "weights", "card", "layers", "experts"),
    [
        ("8B", "q4", 6, range(22, 32), [0]),
        ("8B", "q8", 8, range(16, 24), [0]),
        ("8B", "q4", 8, [32], [0]),
        ("8B", "bf16", 24, [32], [0]),
        ("30B-A3B", "q4", 6, [48], range(38, 45)),
        ("30B-A3B", "q8", 24, [48], range(15, 22)),
        ("70B", "q4", 24, range(36, 43), [0]),
        ("70B", "q8", 80, range(76, 81), [0]),
    ],
)
def test_auto_fills_the_card_and_its_context_fits(
    folders, machine, monkeypatch, name, weights, card, layers, experts
):
    machine(card)
    _, target = opened(folders[name], weights)
    options = placed(target, Options())
    context, requests = filled(target, options, monkeypatch)
    left = card * GIB - TAKEN - reserved(requests)
    assert (options.device, options.gpu_layers in layers, options.cpu_experts in experts) == (
        "cuda",
        True,
        True,
    )
    assert context >= 8192
    assert left > 200 * MIB  # for graphs, and the code of kernels


def test_a_mixture_that_leaves_no_room_for_all_its_attention_gives_up_layers_too(folders, machine):
    machine(6)
    options = placed(opened(folders["30B-A3B"], "q8")[1], Options(context=40960))
    assert (30 < options.gpu_layers < 48, options.cpu_experts) == (True, 48)


def test_a_share_that_was_asked_for_is_a_ceiling_under_auto(folders, machine, caplog):
    machine(8)
    _, target = opened(folders["8B"], "q8")
    assert (
        planned_placement(target, Options(gpu_layers=10)) == "the GPU (the last 10 of 32 layers) and the CPU"
    )
    assert not caplog.text
    assert 10 < placed(target, Options(gpu_layers=99)).gpu_layers < 32
    assert "so it takes a smaller one" in caplog.text


def test_a_draft_takes_only_the_room_that_the_target_leaves(folders, machine, monkeypatch):
    """The card holds the target and 8,192 tokens, and not one byte more."""
    checkpoint, target = opened(folders["8B"], "q8")
    least = Demand([target], Options(device="cuda")).least(8192)
    machine(24)
    monkeypatch.setattr(choice, "free_bytes", lambda: least / 0.9 + 1)
    for context in (None, 8192):
        options = placed(target, Options(context=context))
        assert described(target.plan, options) == "the GPU"
        models = DraftSetup(checkpoint, target, options).models
        assert cache_limits(models, options).pages * PAGE >= (context or 4096)
    assert models == [target]


def test_a_server_counts_a_split_model_in_both_memories(folders, machine, monkeypatch):
    """The 70B is larger than either. The card then has no room for the 8B, though the host has."""
    machine(24, host=32)
    options = Options(weights="q4", draft="off")
    host, sizes, given = loader.BudgetLoader(options), {}, {}

    def open_engine(checkpoint, own):
        raise LookupError(own)

    monkeypatch.setattr(loader, "open_engine", open_engine)
    for name in ("70B", "8B"):
        sizes[name] = host.measure(entry := Catalog().resolve(str(folders[name])))
        with pytest.raises(LookupError) as stopped:
            host.load(entry, sizes[name])
        [own], target = stopped.value.args, opened(folders[name], "q4")[1]
        where = placed(target, own)
        assert described(target.plan, where) == described(target.plan, placed(target, options))
        assert cache_limits([target], where).pages * PAGE >= 8192
        given[name] = own.budgets
    assert sizes["70B"] <= host.room < sum(sizes.values())
    assert given["70B"].host < 0.9 * 32 * GIB
    assert given["70B"].card <= 0.9 * (24 * GIB - TAKEN)
    assert 2 * sizes["8B"] <= host.room  # and two such would fit the card
    assert 2 * given["8B"].card <= 0.9 * (24 * GIB - TAKEN)


def test_a_server_does_not_judge_the_card_while_other_models_fill_it(folders, machine, monkeypatch):
    machine(24)
    host = loader.BudgetLoader(Options(weights="q4", draft="off", context=4096))
    alone = host.measure(entry := Catalog().resolve(str(folders["8B"])))
    machine(1)
    monkeypatch.setattr(trial, "fault", lambda *_: "the GPU is out of memory")
    assert host.measure(entry) == alone
