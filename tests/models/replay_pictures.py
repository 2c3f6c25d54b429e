"""Drives a plan through a prompt with pictures, as the engine does."""

import numpy as np
import torch
from vision import picture_rows

from forerun.backends.cpu import CpuBackend
from forerun.models import record_plan, record_vision
from forerun.plan.batch import Capacity, Segment
from forerun.plan.shapes import pages_for

FOLLOWING = [17, 101, 5, 230]  # the tokens that are decoded after the prompt


def replayed(checkpoint, text, images, weights="bf16"):
    """The prompt's tokens, and the logits after each of them and of FOLLOWING. A picture ends a chunk."""
    plan, vision = record_plan(checkpoint), record_vision(checkpoint, weights)
    tokens, placed = vision.encode(text, [image.size for image in images])
    capacity, pages = Capacity(len(tokens), 1), list(range(pages_for(len(tokens) + len(FOLLOWING))))
    backend = CpuBackend(plan, capacity, 1)
    backend.add_pages(len(pages))
    if plan.cache.state:
        backend.add_states(1)
    logits, shift = [], 0

    def run(new, **more):
        segment = Segment(
            new, len(logits), pages, [], len(new), 0 if plan.cache.state else -1, shift=shift, **more
        )
        logits.extend(backend.run([segment]).whole[: len(new)].copy())

    for image, picture in zip(images, placed, strict=True):
        [(start, stop)], grid = picture.runs, picture.layout.grid
        positions = np.arange(len(logits), stop, dtype=np.int32)[:, None].repeat(3, 1) + shift
        if grid:
            positions[start - stop :] = start + shift + picture.layout.offsets()
        run(
            tokens[len(logits) : stop],
            stand_ins=[(start, picture_rows(vision, image))],
            positions=positions if grid else None,
            spans=[(start, stop)] * vision.bidirectional,
        )
        shift += max(grid) - (stop - start) if grid else 0
    run(tokens[len(logits) :])
    for token in FOLLOWING:
        run([token])
    return tokens, np.array(logits)


@torch.no_grad()
def their_logits(model, inputs, following=FOLLOWING):
    """Of the prompt, and of the tokens after it as transformers decodes them from its cache."""
    if model.config.model_type == "gemma4_unified":
        # Left alone, its forward lets the global layers see ahead too. generate and llama.cpp do not.
        kinds = inputs["mm_token_type_ids"]
        rows, positions = torch.zeros(*kinds.shape, 1), torch.arange(kinds.shape[1])[None]
        masks = model.create_masks_for_generate(model.config, rows, None, None, positions, kinds)
        inputs = inputs | {"attention_mask": masks}
    out = model(**inputs, use_cache=True)
    logits = [out.logits[0]]
    for token in following:
        out = model(input_ids=torch.tensor([[token]]), cache=out.cache, use_cache=True)
        logits.append(out.logits[0])
    return torch.cat(logits).numpy()
