"""The cost model: a layer takes guess + max(exact, rest) on a hit, and the sum of the three on a miss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.mesh.backend import Timeline
from forerun.plan.mesh_ops import Choose, Handshake, Send, Share
from forerun.plan.ops import LOGITS, Attention, Plan, RopeCache

_Times = NDArray[np.float64]  # seconds, by layer


@dataclass(frozen=True)
class Phases:
    """Where a step's time goes. Waiting is no part of it."""

    guess: _Times
    exact: _Times
    rest: _Times  # from a layer's attention to the next one's
    serial: _Times  # what no guess hides: the cache's write, and the ops before and after all layers

    @classmethod
    def of(cls, plan: Plan, timeline: Timeline) -> "Phases":
        found, layer = cls(*np.zeros((4, plan.cache.layers))), -1
        layers = {op.cache: i for i, op in enumerate(plan.ops_of(RopeCache))}
        for op, start, end in timeline:
            if isinstance(op, Handshake | Share | Send):
                continue
            layer = layers[op.cache] if isinstance(op, RopeCache) else layer
            outside = op is None or layer < 0 or op.out is plan.outputs[LOGITS]
            if outside or isinstance(op, RopeCache | Choose):
                found.serial[max(layer, 0)] += end - start
            elif isinstance(op, Attention) and (op.mask.prefix or op.mask.window is None):
                (found.guess if op.mask.prefix else found.exact)[layer] += end - start
            else:
                found.rest[layer] += end - start
        return found

    @classmethod
    def on_main_path(cls, a: "Phases", b: "Phases") -> "Phases":
        """From the two devices of one step. A sender that ran a layer's rest had missed."""
        b_sent = b.guess > 0
        sender, receiver = np.where(b_sent, b.rest, a.rest), np.where(b_sent, a.rest, b.rest)
        rest = np.where(sender > 0, sender, receiver)
        return cls(a.guess + b.guess, a.exact + b.exact, rest, np.maximum(a.serial, b.serial))

    @classmethod
    def median(cls, steps: Sequence["Phases"]) -> "Phases":
        return cls(*np.median([list(vars(step).values()) for step in steps], axis=0))

    def scaled(self, depth: float, speed: float) -> "Phases":
        """With `depth` times the positions, on devices `speed` times as fast."""
        return Phases(*(x / speed for x in (self.guess, self.exact * depth, self.rest, self.serial)))

    def alone(self) -> float:
        """Seconds of plain decoding on one device."""
        return float((self.serial + self.exact + self.rest).sum())

    def meshed(self, hit_rates: _Times | float, link: float = 0) -> float:
        hidden = hit_rates * np.minimum(self.exact, self.rest)
        return self.alone() + float((self.guess + link - hidden).sum())
