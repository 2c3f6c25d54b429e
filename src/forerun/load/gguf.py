"""A GGUF model, translated into transformers' config keys, tensor names and row order."""

import math
from dataclasses import replace
from functools import partial

from forerun.load.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from forerun.load.derived import as_matrix
from forerun.load.gguf_config import GgufKeys
from forerun.load.gguf_file import Metadata, TensorInfo
from forerun.load.gguf_mapping import GgufMapping
from forerun.load.gguf_vocabulary import end_tokens, read_tokenizer
from forerun.load.pipeline import Pipeline
from forerun.load.rotation import read_rotation
from forerun.load.ternary import I2_S, i2_s
from forerun.load.tokenizer import Tokenizer
from forerun.plan.weights import Weight

_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repeat_penalty"}


def gguf_checkpoint(
    name: str,
    metadata: Metadata,
    entries: list[TensorInfo],
    mapping: GgufMapping,
    tokenizer: Tokenizer | None = None,
    pipeline: Pipeline | None = None,
) -> Checkpoint:
    """A head is given its target's `tokenizer`, which saves building the same one again."""
    metadata = mapping.restated(metadata) if mapping.restated else metadata
    keys = GgufKeys(metadata, metadata.need("general.architecture", str), entries)
    config = mapping.config(keys)
    keys.refuse_unread()
    layers, head_layers = config["num_hidden_layers"], config.get("mtp_num_hidden_layers", 0)
    rename = partial(mapping.tensor_name, layers=layers, head_layers=head_layers)

    tensors: dict[str, Weight] = {}
    for entry in entries:
        read = i2_s if entry.type == I2_S else TensorInfo.weight
        weight = read(replace(entry, shape=as_matrix(entry.shape)), rename(entry.name))
        if tensors.setdefault(weight.name, weight) is not weight:
            raise entry.file.damaged(f"it holds a second copy of {entry.name!r}")
    if EMBEDDING in tensors:  # the list of tokens may go on past it, with tokens for images
        config["vocab_size"] = tensors[EMBEDDING].rows
    config["tie_word_embeddings"] = LM_HEAD not in tensors

    lent = tokenizer is not None
    tokenizer = tokenizer or read_tokenizer(metadata, mapping.pre_tokenizers, writes=pipeline is None)
    checkpoint = Checkpoint(
        name=name,
        config=config,
        tensors=tensors,
        tokenizer=tokenizer,
        chat_template=metadata.get("tokenizer.chat_template", str) or None,
        end_tokens=frozenset() if lent else end_tokens(metadata, tokenizer),
        sampling_defaults=_sampling_defaults(metadata),
        suppressed=tuple(metadata.list_of(_SUPPRESSED, int) if metadata.get(_SUPPRESSED, list) else ()),
        format="gguf",
        rotation=read_rotation(metadata, tensors, rename),
        pipeline=pipeline,
    )
    return mapping.unpermuted(checkpoint) if mapping.unpermuted else checkpoint


def _sampling_defaults(metadata: Metadata) -> dict[str, float | int]:
    defaults: dict[str, float | int] = {}
    for theirs, ours in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{theirs}", float)
        if value is not None and math.isfinite(value):
            defaults[ours] = value
    if (top_k := metadata.get("general.sampling.top_k", int)) is not None:
        defaults["top_k"] = max(top_k, 0)
    return defaults
