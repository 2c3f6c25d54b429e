"""Guesses from what the target thought likely the last time that it saw the same token or two.

The idea is Token Recycling's (Luo et al., 2024): the candidates come with every row, rejected ones too.

It does not learn from the prompt, whose logits would add a tenth to a small model's prefill.
"""

import math
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from forerun.cache.disk.names import packed, unpacked
from forerun.cache.portable import Bytes
from forerun.plan.batch import Logits
from forerun.speculate.drafters.base import InstantProposer, likeliest_draws
from forerun.speculate.tree import DraftContext, Node, Proposal

_KEPT = 8  # candidates a row
_MOST_ENTRIES = 1 << 15
_ALONE = -2  # stands before a key of one token, on disk
_PAIR, _SINGLE = 0.6, 0.3  # how often a remembered distribution still holds, by what matched

_Successors = dict[int | tuple[int, int], tuple[NDArray[np.int32], NDArray[np.float32]]]


class Recycle(InstantProposer):
    name = "recycle"
    trust = ((0.7, -0.1), (0.3, 0.1))

    def __init__(self, coupled: bool, shared: bool) -> None:
        """Unless `shared`, a sequence remembers only its own rows, so no other can sway its guesses."""
        self._coupled = coupled
        self.remembers = shared
        self._memories: dict[DraftContext | None, _Successors] = defaultdict(dict)

    def propose(self, node: Node) -> Proposal | None:
        successors = self._memory(node.context)
        for key, share in (((node.before, node.token), _PAIR), (node.token, _SINGLE)):
            if found := successors.get(key):
                tokens, chances = likeliest_draws(node, *found, self._coupled)
                return Proposal(tokens, [chance * share for chance in chances])
        return None

    def learn(self, root: Node, rows: list[Node], logits: Logits, first_row: int) -> None:
        successors = self._memory(root.context)
        if len(successors) > _MOST_ENTRIES:
            for key in list(successors)[: _MOST_ENTRIES // 2]:
                del successors[key]
        for row, node in enumerate(rows, first_row):
            if math.isfinite(logits.log_sums.item(row)):
                found = logits.top_ids[row, :_KEPT].copy(), logits.top_values[row, :_KEPT].copy()
                successors[node.before, node.token] = successors[node.token] = found

    def release(self, context: DraftContext) -> None:
        self._memories.pop(context, None)

    def forget(self) -> None:
        self._memories.clear()

    def memory(self) -> list[Bytes]:
        """The keys as pairs of tokens, then their candidates' ids, then those logits."""
        if not (successors := self._memories[None]):
            return []
        keys = [token for key in successors for token in (key if isinstance(key, tuple) else (_ALONE, key))]
        ids, values = zip(*successors.values(), strict=True)
        return [packed(keys), *(np.frombuffer(b"".join(rows), np.uint8) for rows in (ids, values))]

    def recall(self, parts: list[Bytes]) -> None:
        if parts:
            keys = unpacked(parts[0])
            ids = parts[1].view(np.int32).reshape(len(keys) // 2, -1).copy()
            values = parts[2].view(np.float32).reshape(ids.shape).copy()
            for row, (before, token) in enumerate(zip(keys[::2], keys[1::2], strict=True)):
                self._memories[None][token if before == _ALONE else (before, token)] = ids[row], values[row]

    def _memory(self, context: DraftContext) -> _Successors:
        return self._memories[None if self.remembers and context.shares else context]
