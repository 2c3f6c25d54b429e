import re

import converter
import families
import numpy as np
import pytest
from models.replay import checkpoint_of, guessed, replayed

from forerun import ForerunError
from forerun.models import record_head, record_plan, record_side_head
from forerun.plan import ops

BLOCK = 32
SYLVESTER = np.array([[(-1) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)]) / BLOCK**0.5
UNFOLDED = ("ssm_alpha", "ssm_beta", "ssm_conv1d", "gate_inp")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.write(families.HYBRID, tmp_path_factory.mktemp("hybrid"), mtp=True)


def folded(folder, path, grouped=True, signed=True, **changes):
    """As Bonsai 2 is stored, and its head too."""

    def fold(tensors, metadata):
        names = [name for name, x in tensors.items() if x.ndim > 1 and not any(y in name for y in UNFOLDED)]
        widths = sorted({tensors[name].shape[-1] for name in names})
        signs = {n: np.random.default_rng(n).choice([-1, 1] if signed else [1], n) for n in widths}
        for name in names:
            x = tensors[name]
            tensors[name] = ((x * signs[x.shape[-1]]).reshape(-1, BLOCK) @ SYLVESTER).reshape(x.shape)
        stated = {
            "version": 1,
            "block_size": BLOCK,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "sign_mode": "explicit" if signed else "identity",
            "sign_widths": widths if signed else None,
            "sign_values": np.concatenate(list(signs.values())).tolist() if signed else None,
            "weight_names": [name for name in names if name != "token_embd.weight"],
            "inverse_weight_names": ["token_embd.weight"],
            "gdn_v_grouped": grouped,
        }
        metadata.update({f"prism.hadamard.{key}": value for key, value in (stated | changes).items()})

    return checkpoint_of(converter.convert(folder, path / "folded.gguf", grouped=grouped, edit=fold), "auto")


@pytest.mark.parametrize(
    ("grouped", "signed", "device"), [(True, True, "cpu"), (False, False, "cpu"), (True, True, "reference")]
)
def test_a_folded_model_and_its_head_match_the_unfolded_ones(folder, tmp_path, grouped, signed, device):
    plain, turned = checkpoint_of(folder), folded(folder, tmp_path, grouped, signed)
    assert np.abs(replayed(record_plan(turned), device) - replayed(record_plan(plain))).max() < 0.01
    assert (
        np.abs(guessed(turned, record_head(turned), device) - guessed(plain, record_head(plain))).max() < 0.01
    )


def test_a_folded_embedding_may_be_the_head(tmp_path):
    folder = families.write("qwen3", tmp_path, tie_word_embeddings=True)
    turned = folded(folder, tmp_path, version=2, tied_output=True)
    assert np.abs(replayed(record_plan(turned)) - replayed(record_plan(checkpoint_of(folder)))).max() < 0.01


def test_an_eagle_head_reads_a_folded_targets_embedding(folder, tmp_path):
    head = families.write_eagle(tmp_path / "head")
    plain, turned = (
        guessed(target, record_side_head(checkpoint_of(head, target=target), target))
        for target in (checkpoint_of(folder), folded(folder, tmp_path))
    )
    assert np.abs(plain - turned).max() < 0.01


def test_an_input_turns_once_however_many_matrices_read_it(folder, tmp_path):
    plan = record_plan(folded(folder, tmp_path))
    assert sum(isinstance(op, ops.Hadamard) for op in plan.ops) == 4 * 4 + 2


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"novel": 1}, "prism.hadamard.novel"),
        ({"version": 3}, "version is 3"),
        ({"transform": "fourier"}, "'fourier'"),
        ({"axis": None}, "axis is None"),
        ({"block_size": 48}, "block_size is 48"),
        ({"block_size": 128}, "no blocks"),
        ({"sign_values": [1, -1]}, "sign_values"),
        ({"sign_widths": [64], "sign_values": [1] * 64}, "no signs"),
        ({"weight_names": ["absent.weight"]}, "'absent.weight'"),
        ({"weight_names": ["token_embd.weight"]}, "inverse_weight_names"),
        ({"weight_names": ["blk.0.ffn_up.weight"]}, "half of a gated MLP"),
        ({"weight_names": ["blk.0.ssm_out.weight"]}, "only some layers"),
    ],
)
def test_metadata_that_we_lack_is_refused_by_name(folder, tmp_path, changes, named):
    with pytest.raises(ForerunError, match=re.escape(named)):
        record_plan(folded(folder, tmp_path, **changes))
