"""A model's vocabulary as grammars and thinking tags read it."""

from collections.abc import Callable
from functools import cached_property

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.sampling.bans import SpellingIndex

_LONGEST = 32  # bytes in a token, where the tokenizer cannot spell a text and the longest match must do


class Lexicon:
    """Builds nothing until it is asked. Any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        self.size = size  # of a row of logits, which padding may make longer than the tokenizer
        self.tokenizer = checkpoint.tokenizer
        self._end_tokens = checkpoint.end_tokens

    @cached_property
    def special(self) -> frozenset[int]:
        """Tokens that a grammar's text never matches."""
        return frozenset(x for x in (*self.tokenizer.controls.values(), *self._end_tokens) if x < self.size)

    @cached_property
    def spellings(self) -> list[bytes]:
        return [self.tokenizer.token_bytes(token) for token in range(self.size)]

    @cached_property
    def index(self) -> SpellingIndex:
        return SpellingIndex(self.spellings)

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """Of the tokens that are text."""
        return {data: i for i, data in enumerate(self.spellings) if data and i not in self.special}

    def spell(self, text: str, controls: bool = False) -> list[int]:
        """Tokens with exactly these bytes, as in the middle of a text; they stop at a byte that has none."""
        data = text.encode()
        prepare: Callable[[str], str] = str if controls else self.tokenizer.quote
        for lead in ("", "\n"):  # SentencePiece puts a space before a text, so the second try drops its start
            try:
                tokens = self.tokenizer.encode_quoted(prepare(lead + text))
            except ForerunError:
                break
            parts = [self.tokenizer.token_bytes(token) for token in tokens]
            for start in range(3):
                if b"".join(parts[start:]) == data and max(tokens, default=0) < self.size:
                    return tokens[start:]
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        tokens, at = [], 0
        while size := next((n for n in range(_LONGEST, 0, -1) if data[at : at + n] in self.ids), 0):
            tokens.append(self.ids[data[at : at + size]])
            at += size
        return tokens
