"""DFlash and DSpark heads, from their files to their logits."""

from dataclasses import replace

import block_heads
import converter
import families
import numpy as np
import pytest
import torch
from block_heads import CASES, MASK
from models.replay import CAPACITY, PAGES, TOKENS, backend_of, checkpoint_of
from models.test_rotation import folded

from forerun import ForerunError
from forerun.load.checkpoint import EMBEDDING, LM_HEAD
from forerun.models import open_checkpoint, record_plan, record_side_head
from forerun.plan.batch import Segment
from forerun.plan.passes import expose
from forerun.plan.weights import QuantType
from forerun.speculate.draft_models import shrunk

TEXT, AHEAD = TOKENS[:62], TOKENS[62:68]  # the block lies across two pages


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A target in torch, and its folder."""
    model = families.build("qwen3", num_hidden_layers=4)
    return model, families.save(model, tmp_path_factory.mktemp("target"))


def head_of(path, folder):
    target = checkpoint_of(folder)
    return record_side_head(checkpoint_of(path, target=target), target), target


def our_logits(head, target, device="cpu"):
    first = backend_of(expose(record_plan(target), head.reads), device)
    hidden = first.run([Segment(TEXT, 0, PAGES, [], 0)]).named["hidden"][: len(TEXT)]
    block = first.companion(head.plan, CAPACITY, own_cache=True)
    block.add_pages(2)
    context = block.companion(head.context, CAPACITY, own_cache=False)
    context.run([Segment(TEXT, 0, PAGES, [], 0, inputs={"hidden": hidden})])
    tokens, places = [AHEAD[0], *[head.mask_token] * (head.size - 1)], head.size - (not head.anchor_guesses)
    out = block.run([Segment(tokens, len(TEXT), PAGES, [], places, spans=[(62, 62 + head.size)])])
    if not head.markov:
        return out.whole[:places]
    markov, rows = block.companion(head.markov, CAPACITY, own_cache=True), []
    state = {"state": np.zeros((1, block_heads.RANK), np.float32)} if "state" in head.markov.outputs else {}
    for place in range(places):
        inputs = {name: x[place + head.size - places][None] for name, x in out.named.items()}
        inputs |= {"base": out.whole[place][None], **state}
        step = markov.run([Segment([AHEAD[place]], 0, [], [], 1, inputs=inputs)])
        rows.append(step.whole[0].copy())
        state = {name: x[:1].copy() for name, x in step.named.items()}
    return np.array(rows)


@torch.no_grad()
def torch_logits(case, model):
    states = model(torch.tensor([TEXT]), output_hidden_states=True).hidden_states
    return block_heads.logits(case, block_heads.weights(case), model, states, torch.tensor([AHEAD]))[
        0
    ].numpy()


@pytest.mark.parametrize(
    ("name", "form", "device"),
    [
        *((name, "folder", "cpu") for name in CASES),
        *((name, "folder", "reference") for name in ("z-lab, sliding", "DeepSpec, rnn")),
        *((name, "gguf", "cpu") for name in ("z-lab, sliding", "z-lab, causal", "DeepSpec dflash")),
        *((name, "gguf", "cpu") for name in ("DeepSpec", "DeepSpec, Gemma", "speculators, few tokens")),
    ],
)
def test_a_block_head_matches_torch(pair, tmp_path, name, form, device):
    case, write = CASES[name], block_heads.write if form == "folder" else block_heads.write_gguf
    head, target = head_of(write(tmp_path / "head.gguf" if form == "gguf" else tmp_path, case), pair[1])
    assert np.abs(our_logits(head, target, device) - torch_logits(case, pair[0])).max() < 0.03
    assert head.kind == ("dspark" if case.markov else "dflash")
    offsets = block_heads.weights(case).get("d2t")
    assert (
        head.ids is None if offsets is None else head.ids.tolist() == (offsets + torch.arange(128)).tolist()
    )


def test_copies_of_the_targets_tables_take_no_memory_unless_the_mask_token_was_trained(pair, tmp_path):
    (model, folder), case = pair, CASES["DeepSpec"]
    copies = {
        "embed_tokens.weight": model.model.embed_tokens.weight.detach().clone(),
        LM_HEAD: model.lm_head.weight,
    }

    def shared(folder):
        head, target = head_of(block_heads.write(tmp_path, case, block_heads.weights(case) | copies), folder)
        return {weight.name for weight in set(head.plan.weights) & set(target.tensors.values())}

    assert shared(folder) == {EMBEDDING, LM_HEAD}
    assert shared(converter.convert(folder, tmp_path / "target.gguf", "Q8_0")) == {EMBEDDING, LM_HEAD}
    copies["embed_tokens.weight"][MASK] += 0.1
    assert shared(folder) == {LM_HEAD}


@pytest.mark.parametrize("name", ["z-lab", "speculators, few tokens"])
def test_a_head_reads_the_tables_of_a_target_that_is_stored_rotated(pair, tmp_path, name):
    case, target = CASES[name], folded(pair[1], tmp_path)
    draft = checkpoint_of(block_heads.write(tmp_path / "head", case), target=target)
    assert (
        np.abs(our_logits(record_side_head(draft, target), target) - torch_logits(case, pair[0])).max() < 0.03
    )


def test_newer_gemma_configs_list_the_sizes_layer_by_layer(pair, tmp_path):
    case, sizes = CASES["DeepSpec, Gemma"], {"head_dim": 32, "num_key_value_heads": 1}
    older = {"global_head_dim": None, "num_global_key_value_heads": None}
    path = block_heads.write(tmp_path, case, per_layer_config={"0": sizes, "1": sizes}, **older)
    assert np.abs(our_logits(*head_of(path, pair[1])) - torch_logits(case, pair[0])).max() < 0.03


def test_the_markov_head_keeps_8_bits_where_the_layers_have_4(pair, tmp_path):
    target = open_checkpoint(pair[1])
    draft = open_checkpoint(block_heads.write(tmp_path, CASES["DeepSpec"]), target)
    head = record_side_head(shrunk(draft, "q4"), target)
    assert {weight.form for weight in head.context.matrices} == {QuantType.Q4}
    assert {weight.form for weight in head.markov.weights} == {QuantType.Q8}


def test_a_head_that_lists_no_layers_reads_those_that_z_labs_code_picks(tmp_path):
    folder = families.write("qwen3", tmp_path / "target", num_hidden_layers=9)
    case = replace(CASES["z-lab"], depth=9, reads=(0, 0, 0), sliding=(False,) * 3)
    path = block_heads.write(tmp_path, case, block_size=7, dflash_config={"mask_token_id": MASK})
    head = head_of(path, folder)[0]
    assert (head.reads, head.size) == (("layer 2", "layer 5", "layer 7"), 7)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("z-lab", {"num_target_layers": 36}, "not made for a target with 4 layers"),
        ("z-lab", {"vocab_size": 300}, "not made for .* 279 tokens"),
        ("DeepSpec", {"hidden_size": 128}, "not made for .* width 64"),
        ("speculators", {"aux_hidden_state_layer_ids": [1, 7]}, r"not made for .* layers \[1, 7\]"),
        ("DeepSpec", {"target_layer_ids": [0, 3]}, "last layer"),
        ("DeepSpec", {"target_layer_ids": "all"}, "must be a list of integers"),
        ("DeepSpec", {"mask_token_id": None}, "lacks mask_token_id"),
        ("DeepSpec", {"mask_token_id": 279}, "mask_token_id must be"),
        ("DeepSpec", {"block_size": 500}, "block_size must be"),
        ("DeepSpec", {"markov_head_type": "lstm"}, "markov_head_type='lstm'"),
        ("DeepSpec", {"markov_rank": 0}, "markov_w1.weight, which forerun would wrongly leave out"),
        ("DeepSpec", {"rope_is_neox_style": False}, "rope_is_neox_style"),
        ("DeepSpec, Gemma", {"enable_moe_block": True}, "enable_moe_block"),
        ("z-lab", {"dflash_config": {"conv_kernel_size": 2}}, "conv_kernel_size=2"),
        ("speculators", {"speculators_model_type": "dflash2"}, "dflash2"),
        ("z-lab", {"gguf": {"conv_kernel_size": 2}}, "conv_kernel_size=2"),
        ("z-lab", {"gguf": {"attention.value_scale": 0.5}}, "value_scale=0.5"),
    ],
)
def test_a_block_head_that_does_not_fit_is_refused(pair, tmp_path, name, settings, cause):
    if "gguf" in settings:
        path = block_heads.write_gguf(tmp_path / "head.gguf", CASES[name], **settings["gguf"])
    else:
        path = block_heads.write(tmp_path, CASES[name], **settings)
    with pytest.raises(ForerunError, match=cause):
        head_of(path, pair[1])


def test_a_block_head_is_no_model(tmp_path):
    with pytest.raises(ForerunError, match="is a DFlash or DSpark head, not a model"):
        open_checkpoint(block_heads.write(tmp_path, CASES["z-lab"]))
