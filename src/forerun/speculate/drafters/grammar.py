"""Guesses that cannot be wrong: the tokens that a grammar or a spent thinking budget forces."""

from forerun.speculate.drafters.base import InstantSource
from forerun.speculate.tree import Node, Offer


class Forced(InstantSource):
    name = "grammar"

    def offer(self, node: Node) -> Offer | None:
        constraint, parent = node.subject.sampler.constraint, node.parent
        if constraint is None:
            return None
        inherited = parent.forced[1:] if parent and parent.forced[:1] == [node.token] else []
        node.forced = inherited or constraint.forced(node.path)
        return Offer(node.forced[:1], [1.0]) if node.forced else None
