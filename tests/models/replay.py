"""Drives a plan as the engine does, and compares it with transformers."""

import numpy as np
import tiny
import torch

from forerun.backends.cpu import CpuBackend
from forerun.backends.reference import ReferenceBackend
from forerun.load import choose_forms, open_checkpoint
from forerun.plan.batch import Capacity, Segment

CAPACITY = Capacity(rows=96, top_k=4)
TOKENS = np.random.default_rng(5).integers(3, tiny.VOCAB_SIZE, 76).tolist()
PAGES = [1, 0]
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 256}


def checkpoint_of(model, weights="bf16", target=None):
    return choose_forms(open_checkpoint(model, target), weights)[0]


def backend_of(plan, device="cpu"):
    backend = CpuBackend(plan, CAPACITY, 1) if device == "cpu" else ReferenceBackend(plan, CAPACITY)
    backend.add_pages(2)
    if plan.cache.state:
        backend.add_states(1)
    return backend


def replayed(plan, device="cpu", tokens=TOKENS):
    """Each token's logits, through two chunks of prefill, decoding, a tree that is mostly wrong, and more."""
    backend, rows = backend_of(plan, device), []

    def run(new, start, parents=()):
        segment = Segment(new, start, PAGES, list(parents), len(new), 0 if plan.cache.state else -1)
        return backend.run([segment]).whole[: len(new)].copy()

    at = len(tokens) - 6
    for start, stop in ((0, at // 2), (at // 2, at - 1), (at - 1, at)):
        rows += list(run(tokens[start:stop], start))
    # The root, a right guess, then a wrong child of each and a wrong grandchild.
    rows += list(run([*tokens[at : at + 2], 7, 8, 9], at, [-1, -1, 0, 1])[:2])
    if plan.cache.state:
        backend.accept(0, [0])
    for start in range(at + 2, len(tokens)):
        rows += list(run(tokens[start : start + 1], start))
    return np.array(rows)


@torch.no_grad()
def their_logits(model, tokens=TOKENS):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
