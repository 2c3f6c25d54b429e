"""PrismML's `prism.hadamard` metadata: which weights are stored in a rotated basis.

It has been checked by folding a tiny model of random weights, and not on Bonsai 2's published file.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from forerun.errors import ForerunError
from forerun.load.derived import vector
from forerun.load.gguf_file import Metadata
from forerun.plan.weights import Weight

_PREFIX = "prism.hadamard."
_CHOICES = {
    "version": (1, 2),  # 2 lets a rotated embedding be the head too
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
}
_OTHER_KEYS = (
    *("block_size", "sign_widths", "sign_values", "weight_names", "inverse_weight_names"),
    *("gdn_v_grouped", "tied_output"),
)


@dataclass(frozen=True)
class Rotation:
    """Each row r of these matrices is stored as H(signs * r), where H turns each `block` on its own."""

    block: int
    signs: Mapping[int, Weight]  # by width; empty if all are 1
    names: frozenset[str]
    grouped: bool  # a rotated DeltaNet output takes its heads in transformers' order, not the file's


def read_rotation(
    metadata: Metadata, tensors: Mapping[str, Weight], our_name: Callable[[str], str]
) -> Rotation | None:
    def refusal(cause: str) -> ForerunError:
        return ForerunError(f"{metadata.path}: {_PREFIX}{cause}")

    stated = {key.removeprefix(_PREFIX): x for key, x in metadata.values.items() if key.startswith(_PREFIX)}
    if not stated:
        return None
    if unknown := stated.keys() - {*_CHOICES, *_OTHER_KEYS}:
        raise ForerunError(f"{metadata.path}: forerun lacks {_PREFIX + min(unknown)!r}")
    for key, choices in _CHOICES.items():
        if stated.get(key) not in choices:
            raise refusal(f"{key} is {stated.get(key)!r:.60}; forerun runs {' or '.join(map(str, choices))}")
    block = metadata.need(_PREFIX + "block_size", int)
    if block < 16 or block.bit_count() != 1:
        raise refusal(f"block_size is {block}; forerun needs a power of two, from 16")

    signs = {}
    if stated["sign_mode"] == "explicit":
        widths = metadata.list_of(_PREFIX + "sign_widths", int)
        values = metadata.list_of(_PREFIX + "sign_values", int)
        if min(widths, default=0) <= 0 or sum(widths) != len(values) or set(values) - {1, -1}:
            raise refusal("sign_values must hold a 1 or a -1 for each input of each of sign_widths")
        for own in np.split(np.array(values, np.float32), np.cumsum(widths)[:-1]):
            signs[len(own)] = vector(f"signs of {len(own)}", len(own), own.copy)

    names = metadata.list_of(_PREFIX + "weight_names", str)
    tables = (
        metadata.list_of(_PREFIX + "inverse_weight_names", str) if "inverse_weight_names" in stated else []
    )
    for name, is_table in [(name, False) for name in names] + [(name, True) for name in tables]:
        weight = tensors.get(our_name(name))
        if weight is None or len(weight.shape) != 2:
            raise refusal(f"* names {name!r}, which is no matrix of this file")
        if weight.name.endswith("embed_tokens.weight") != is_table:
            raise refusal(f"inverse_weight_names must list embeddings, and no other list may: {name!r}")
        if weight.columns % block or (signs and weight.columns not in signs):
            raise refusal(f"* has no blocks or no signs for the {weight.columns} inputs of {name!r}")
    grouped = bool(metadata.get(_PREFIX + "gdn_v_grouped", bool))
    return Rotation(block, signs, frozenset(map(our_name, (*names, *tables))), grouped)
