"""Finds the path through a draft tree that the target takes."""

from collections.abc import Iterator
from typing import NamedTuple

from forerun.plan.batch import Logits
from forerun.sampling.sampler import Sampler
from forerun.speculate.specinfer import draw_by_trials
from forerun.speculate.tree import ROOT, DraftTree


class Draw(NamedTuple):
    token: int
    row: int  # of the logits that it was drawn from
    node: int | None  # the guess that it confirms
    proposer: str | None = None  # who made that guess
    predicted: bool = False  # whether the request's prediction held it


def walk(sampler: Sampler, tree: DraftTree, logits: Logits, root_row: int) -> Iterator[Draw]:
    """Draws a token and goes on while a child holds it.

    It is lazy on purpose: each token is committed, and so has moved the sampler on, before the next is drawn.
    """
    node: int | None = ROOT
    while node is not None:
        row, trials = root_row + 1 + node, tree.trials.get(node)
        token = draw_by_trials(sampler, logits, row, trials) if trials else sampler.draw(logits, row)
        node = tree.child(node, token)
        proposer = tree.proposers[node] if node is not None and tree.proposers else None
        yield Draw(token, row, node, proposer, node in tree.predicted)
