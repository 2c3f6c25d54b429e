"""A server's two memories, the host's and the card's, as one measure of room.

A model's size is its largest share of any memory, times the server's room. So models whose sizes fit in
that room together fit in each memory too.
"""

from typing import NamedTuple

from forerun.options import Budgets


class Rooms(NamedTuple):
    room: int  # the sum of all sizes
    host: int  # bytes for all models
    card: int
    both: int  # as `memory` states it, or else the sum

    def size(self, host: int, card: int) -> int:
        pairs = (host, self.host), (card, self.card), (host + card, self.both)
        return max(-(-needed * self.room // max(whole, 1)) for needed, whole in pairs)

    def budgets(self, size: int) -> Budgets:
        """What a model of this size may take of each memory."""
        return Budgets(size * self.host // self.room, size * self.card // self.room)

    def together(self, size: int) -> int:
        return size * self.both // self.room
