"""An MTP head in a GGUF file of its own, as llama.cpp's converter writes it with `--mtp`.

The file has the whole model's architecture and metadata, but none of its layers.
"""

from dataclasses import replace

from forerun.load.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from forerun.load.gguf_file import TensorInfo
from forerun.models.head import Head, HeadFormat
from forerun.models.reader import CheckpointReader
from forerun.models.registry import architecture_of
from forerun.models.rotation import rotated, rotated_where_shared

_SHARED = (EMBEDDING, LM_HEAD)
_SIZES = ("hidden_size", "num_hidden_layers", "vocab_size", "hc_count")


def holds_only_a_head(entries: list[TensorInfo]) -> bool:
    names = [entry.name for entry in entries]
    return any(".nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names)


def as_head(file: Checkpoint) -> Checkpoint:
    """Without its copies of the target's tensors."""
    tensors = {name: x for name, x in file.tensors.items() if name not in (*_SHARED, "model.norm.weight")}
    config = {**file.config, "model_type": HEAD_FORMAT.model_type, "family": file.config["model_type"]}
    rotation = file.rotation and replace(file.rotation, names=file.rotation.names.difference(_SHARED))
    return replace(file, tensors=tensors, config=config, rotation=rotation)


def _record(checkpoint: Checkpoint, target: Checkpoint) -> Head:
    family = architecture_of({"model_type": checkpoint.config["family"]}, checkpoint.name)
    theirs = architecture_of(target.config, target.name)
    ours, known = CheckpointReader(checkpoint), theirs.reader(target).config
    if family.head is None:
        raise ours.refusal(f"forerun lacks an MTP head for {family.model_type}")
    if family.head is not theirs.head:
        raise ours.refusal(f"it is the MTP head of a {family.model_type} model, not of a {theirs.model_type}")
    for key in _SIZES:
        if ours.config.get(key) != known.get(key):
            cause = f"its {key} is {ours.config.get(key)}, and the target's is {known.get(key)}"
            raise ours.refusal(f"it is the MTP head of another model: {cause}")

    shared = {name: target.tensors[name] for name in _SHARED if name in target.tensors}
    config = {**checkpoint.config, "tie_word_embeddings": known.get("tie_word_embeddings")}
    reader = family.reader(replace(checkpoint, config=config, tensors={**checkpoint.tensors, **shared}))
    head = family.head(reader)
    reader.refuse_unused(lambda name: name not in shared)
    plan = rotated_where_shared(rotated(head.plan, checkpoint), target)
    return replace(head, plan=plan, deeper=plan)


HEAD_FORMAT = HeadFormat(model_type="mtp", title="an MTP head", record=_record)
