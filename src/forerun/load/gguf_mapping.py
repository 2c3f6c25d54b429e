"""How one architecture's GGUF files map to transformers' config keys, tensor names and row order."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.load.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_file import Metadata
from forerun.load.gguf_vocabulary import PreTokenizer

HEAD = "mtp."  # how the names of a head's tensors start
_OUTER = {"token_embd.weight": EMBEDDING, "output_norm.weight": "model.norm.weight", "output.weight": LM_HEAD}
_BLOCK = re.compile(r"blk\.(\d{1,9})\.(nextn\.)?(.+)", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class GgufMapping:
    layer_names: Mapping[str, str]  # from what follows "blk.N." to what follows "model.layers.N."
    outer_names: Mapping[str, str] = field(default_factory=dict)  # beside the table, last norm and head
    head_names: Mapping[str, str] = field(default_factory=dict)  # from "blk.N.nextn." to "mtp."
    config: Callable[[GgufKeys], dict[str, Any]] = decoder_config
    # Gives another converter's metadata as llama.cpp's converter would have written it.
    restated: Callable[[Metadata], Metadata] | None = None
    # Puts back the rows that the converter moved.
    unpermuted: Callable[[Checkpoint], Checkpoint] | None = None
    # These come before the format's own. "default" is for a file that names none.
    pre_tokenizers: Mapping[str, PreTokenizer] = field(default_factory=dict)
    pooling: str | None = None  # if all its models are encoders: for a file that states none

    def tensor_name(self, name: str, layers: int, head_layers: int) -> str:
        """A head's blocks are numbered on from the model's. A name that is not mapped stays as it is."""
        match = _BLOCK.fullmatch(name)
        if not match:
            return self.outer_names.get(name) or _OUTER.get(name, name)
        block = int(match[1])
        in_head = layers <= block < layers + head_layers
        if match[2]:
            return HEAD + (self.head_names.get(match[3], name) if block == layers and in_head else name)
        if match[3] not in self.layer_names:
            return HEAD + name if in_head else name
        prefix = f"{HEAD}layers.{block - layers}" if in_head else f"model.layers.{block}"
        return f"{prefix}.{self.layer_names[match[3]]}"


def weight_names(**names: str) -> dict[str, str]:
    """Pairs of GGUF's name and transformers', each with ".weight" after it."""
    return {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in names.items()}


def bias_names(**names: str) -> dict[str, str]:
    return {f"{theirs}.bias": f"{ours}.bias" for theirs, ours in names.items()}
