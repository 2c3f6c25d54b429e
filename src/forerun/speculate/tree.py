"""A tree of guesses."""

from dataclasses import dataclass, field

ROOT = -1


@dataclass(frozen=True)
class DraftTree:
    """Guesses that hang from a sequence's last token, the root. A parent comes before its children."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, node: int, token: int) -> int | None:
        for i in range(node + 1, len(self.tokens)):
            if self.parents[i] == node and self.tokens[i] == token:
                return i
        return None


NO_DRAFT = DraftTree()
