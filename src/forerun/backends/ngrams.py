"""Feeds a compiled plan the rows of its n-gram tables, and follows each state's last tokens to find them."""

import numpy as np
from numpy.typing import NDArray

from forerun.plan.batch import Batch, Segment
from forerun.plan.ops import NgramEmbed, Plan
from forerun.plan.ops.ngrams import Ngram


class NgramFeed:
    """A backend calls it wherever it advances or copies a recurrent state."""

    def __init__(self, plan: Plan, shared: "NgramFeed | None") -> None:
        """`shared` is the feed of the backend whose states this one's uses."""
        self._ops = plan.ops_of(NgramEmbed)
        self.ends: dict[tuple[str, int], Ngram] = shared.ends if shared else {}  # by input and state
        self._nodes: dict[tuple[str, int], list[Ngram]] = {}  # likewise, of the last tree

    def fed(self, batch: Batch) -> Batch:
        """The batch with its inputs. Each state moves on to the end of its trunk."""
        if not self._ops:
            return batch
        return [
            x._replace(
                inputs={**x.inputs, **{op.name: op.table.embed(self._walk(op, x)) for op in self._ops}}
            )
            for x in batch
        ]

    def copy_state(self, source: int, target: int) -> None:
        for op in self._ops:
            self.ends[op.name, target] = self.ends.get((op.name, source), ())

    def read_state(self, state: int) -> list[NDArray[np.uint8]]:
        return [np.array(self.ends.get((op.name, state), ()), "<i4").view(np.uint8) for op in self._ops]

    def write_state(self, state: int, parts: list[NDArray[np.uint8]]) -> None:
        for op, data in zip(self._ops, parts, strict=True):
            self.ends[op.name, state] = tuple(data.view("<i4").tolist())

    def accept(self, state: int, nodes: list[int]) -> None:
        for op in self._ops if nodes else ():
            self.ends[op.name, state] = self._nodes.pop((op.name, state))[nodes[-1]]

    def _walk(self, op: NgramEmbed, segment: Segment) -> list[Ngram]:
        key, trunk = (op.name, segment.state), len(segment.tokens) - len(segment.parents)
        if trunk < 0 or not all(-1 <= parent < node for node, parent in enumerate(segment.parents)):
            raise ValueError("a recurrent model's tree must be all new, with each parent before its child")
        ngrams = [self.ends.get(key, ()) if segment.start else ()]  # before the rows, and then of each
        befores = [*range(trunk), *(trunk + 1 + parent for parent in segment.parents)]
        for token, before in zip(segment.tokens, befores, strict=True):
            ngrams.append(op.table.extended(ngrams[before], token))
        self.ends[key], self._nodes[key] = ngrams[trunk], ngrams[trunk + 1 :]
        return ngrams[1:]
