"""A checkpoint with a LoRA adapter merged into its weights, as they are read."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.load.checkpoint import EMBEDDING, LM_HEAD
from forerun.load.lora import Adapter, open_adapter
from forerun.load.lora_merge import WeightUpdate, form_after, merged
from forerun.load.text import printable, read_file
from forerun.models.lora_layout import in_layout_of, misfit, places
from forerun.models.registry import architecture_of
from forerun.plan.weights import Weight

_TIES = ("tie_word_embeddings", "tie_embedding")  # the second is LFM2's

_log = logging.getLogger("forerun")


def with_lora(
    checkpoint: Checkpoint, weights: str, lora: str | os.PathLike[str] | None
) -> tuple[Checkpoint, str, str]:
    """For what `choose_forms` gave: the same with the adapter in it, and the adapter's identity."""
    if lora is None:
        return checkpoint, weights, ""
    adapter = in_layout_of(checkpoint, open_adapter(os.fspath(lora)))
    if not (adapter.updates or adapter.replacements):
        raise ForerunError(f"{lora} holds no tensors for a language model")
    adapted = _adapted(checkpoint, adapter)
    changed = {name: x for name, x in adapted.tensors.items() if x is not checkpoint.tensors.get(name)}
    if checkpoint.rotation and (turned := checkpoint.rotation.names.intersection(_with_table(changed))):
        raise misfit(adapter, checkpoint, f"forerun lacks LoRA on rotated weights, such as {min(turned)}")
    if adapter.template and read_file(adapter.template).strip() != (checkpoint.chat_template or "").strip():
        _log.warning(
            "%s has another chat template; to use it, add --chat-template %s", lora, adapter.template
        )
    weights += f"; {lora} changes {len(changed)} tensor{'s' * (len(changed) > 1)}"
    if any(
        x.form is not checkpoint.tensors.get(name, x).form and len(x.shape) > 1 for name, x in changed.items()
    ):
        weights += ", held in q8 to keep the change"
    return adapted, weights, adapter.identity


def _adapted(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    tensors, config = dict(checkpoint.tensors), dict(checkpoint.config)
    stated = architecture_of(config, checkpoint.name).reader(checkpoint).config
    has_head = checkpoint.pipeline is None or bool(checkpoint.pipeline.answers)
    tied = (
        has_head
        and EMBEDDING in tensors
        and (LM_HEAD not in tensors or any(stated.get(key) for key in _TIES))
    )

    def put(name: str, new: Weight) -> None:
        old = tensors.get(name)
        if old is None or old.shape != new.shape:
            raise _unplaced(checkpoint, adapter, name, new, old)
        tensors[name] = replace(new, name=name, form=form_after(old) if len(old.shape) > 1 else new.form)

    for name, weight in adapter.originals.items():
        put(EMBEDDING if tied and name == LM_HEAD else name, weight)
    # As in PEFT, a change to the embedding or to the head leaves the other as it was.
    if tied and not {EMBEDDING, LM_HEAD}.isdisjoint({*adapter.updates, *adapter.replacements}):
        tensors[LM_HEAD] = replace(tensors[EMBEDDING], name=LM_HEAD)
        config |= dict.fromkeys(_TIES, False)
    for name, weight in adapter.replacements.items():
        put(name, weight)

    updates: dict[str, list[WeightUpdate]] = {}
    for name, update in adapter.updates.items():
        found = list(places(tensors, name, update))
        if not found or any(tensors[x].columns != update.delta.columns for x, _ in found):
            raise _unplaced(
                checkpoint, adapter, name, update.delta, tensors.get(found[0][0] if found else name)
            )
        for target, placed in found:
            updates.setdefault(target, []).append(placed)
    tensors |= {name: merged(tensors[name], own) for name, own in updates.items()}
    return replace(checkpoint, tensors=tensors, config=config)


def _with_table(changed: Mapping[str, Weight]) -> set[str]:
    """A head that was untied is a copy of the embedding."""
    return {*changed, *([EMBEDDING] if LM_HEAD in changed else [])}


def _unplaced(
    checkpoint: Checkpoint, adapter: Adapter, name: str, new: Weight, old: Weight | None
) -> ForerunError:
    if old is None:
        return misfit(adapter, checkpoint, f"the model has no {printable(name)} of the shape {new.shape}")
    cause = f"its {printable(name)} has the shape {new.shape}, and the model's has {old.shape}"
    if name in (EMBEDDING, LM_HEAD) and new.columns == old.columns:
        cause += " (if it adds tokens, merge it with PEFT and run the result)"
    return misfit(adapter, checkpoint, cause)
