"""Drives a plan as the engine does, and compares it with transformers."""

import numpy as np
import tiny
import torch

from forerun.backends.cpu import CpuBackend
from forerun.backends.reference import ReferenceBackend
from forerun.load import choose_forms
from forerun.models import open_checkpoint, record_plan
from forerun.plan.batch import Capacity, Segment
from forerun.plan.passes import expose

CAPACITY = Capacity(rows=96, top_k=4)
TOKENS = np.random.default_rng(5).integers(3, tiny.VOCAB_SIZE, 76).tolist()
TEXT, GUESS = TOKENS[:20], 11
PAGES = [1, 0]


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


def guessed(checkpoint, head, device="cpu"):
    """The head's logits along the text, and then one step deeper."""
    plan, count = expose(record_plan(checkpoint), head.reads), len(TEXT) - 1
    target = backend_of(plan, device)
    hidden = (
        target.run([Segment(TEXT, 0, PAGES, [], 1, 0 if plan.cache.state else -1)])
        .named["hidden"][:count]
        .copy()
    )
    first = target.companion(head.plan, CAPACITY, own_cache=True)
    first.add_pages(2)
    out = first.run([Segment(TEXT[1:], 0, PAGES, [], count, inputs={"hidden": hidden})])
    rows, own = out.whole[:count].copy(), out.named["hidden"][count - 1 : count].copy()
    deeper = first.companion(head.deeper, CAPACITY, own_cache=False)
    return np.vstack(
        [rows, deeper.run([Segment([GUESS], count, PAGES, [], 1, inputs={"hidden": own})]).whole[:1]]
    )


@torch.no_grad()
def their_logits(model, tokens=TOKENS):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
