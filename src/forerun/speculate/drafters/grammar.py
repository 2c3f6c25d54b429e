"""Guesses that cannot be wrong: the tokens that a grammar or a spent thinking budget forces."""

from forerun.speculate.drafters.base import InstantProposer
from forerun.speculate.tree import Node, Proposal


class Forced(InstantProposer):
    name = "grammar"

    def propose(self, node: Node) -> Proposal | None:
        constraint, parent = node.context.sampler.constraint, node.parent
        if constraint is None:
            return None
        inherited = parent.forced[1:] if parent and parent.forced[:1] == [node.token] else []
        node.forced = inherited or constraint.forced(node.path)
        return Proposal(node.forced[:1], [1.0]) if node.forced else None
