"""From one model's text to another's: bytes to its tokens, and one chat template's turns to the other's."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

from forerun.load import Checkpoint, Tokenizer

_REMEMBERED, _SHORT = 1 << 14, 64  # runs, of up to this many bytes
_STRAY = re.compile("([\udc80-\udcff]+)")  # bytes that are no UTF-8, as surrogateescape shows them
_NO_THOUGHT = re.compile(rb"<think>\s*</think>\s*")  # how templates turn reasoning off
_SYSTEM, _FIRST, _ANSWER, _SECOND = (f"probe{x}probe" for x in "abcd")


class Splitter:
    """A tokenizer for any bytes, from the middle of a text: they may end inside a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.spell = tokenizer.token_bytes
        self._encoding = _Encoding(tokenizer)
        self._remembered = lru_cache(_REMEMBERED)(self._encoding)

    def split(self, data: bytes) -> tuple[int, ...]:
        return self._remembered(data) if len(data) <= _SHORT else self._encoding(data)

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.spell, tokens))


class _Encoding:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = {data: token for token, data in enumerate(tokenizer.spellings()) if data}

    def __call__(self, data: bytes) -> tuple[int, ...]:
        if data in self._ids:
            return (self._ids[data],)
        tokens: list[int] = []
        for i, run in enumerate(_STRAY.split(data.decode(errors="surrogateescape"))):
            if run:
                tokens += self._longest(run.encode(errors="surrogateescape")) if i % 2 else self._encode(run)
        return tuple(tokens)

    def _encode(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. One that it puts before a NUL is easy to take off."""
        spell, tokens = self._tokenizer.token_bytes, self._tokenizer.encode_bare(text)
        if tokens and text.encode().startswith(b"".join(map(spell, tokens[:64]))):
            return tokens
        guarded = self._tokenizer.encode_bare(f"\0{text}")
        return next((guarded[i:] for i, x in enumerate(guarded[:2], 1) if spell(x).endswith(b"\0")), tokens)

    def _longest(self, data: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(data):
            piece = next((x for n in (3, 2, 1) if (x := data[start : start + n]) in self._ids), b"")
            tokens += [self._ids[piece]] if piece else []
            start += len(piece) or 1
        return tokens


class Retemplating:
    """Rewrites a prompt of the target's as the draft's template would have written it.

    It swaps what each template puts between two messages. So it needs no messages, and serves a prompt that a
    client has rendered itself. What it does not know stays, as text.
    """

    def __init__(self, target: Checkpoint, draft: Checkpoint) -> None:
        pairs = zip(_joints(target), _joints(draft), strict=False)
        self._swaps = {old.encode(): new.encode() for old, new in pairs if old.strip() and new}
        longest_first = sorted(self._swaps, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))

    def __call__(self, prompt: bytes) -> bytes:
        swapped = self._pattern.sub(lambda x: self._swaps[x[0]], prompt) if self._swaps else prompt
        return _NO_THOUGHT.sub(b"", swapped)


def _joints(checkpoint: Checkpoint) -> list[str]:
    """What comes before a system message, before the user's after it, and before each of a chat's turns."""
    system = _between(checkpoint, ("system", _SYSTEM), ("user", _FIRST)) or ["", ""]
    turns = _between(checkpoint, ("user", _FIRST), ("assistant", _ANSWER), ("user", _SECOND))
    if not turns:
        return []
    start, to_answer, to_user, to_open_answer = turns
    # An answer that is over may start otherwise than one to come, as when its reasoning has been cut.
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(to_answer, to_open_answer, strict=False))
    return [*system[:2], start, "".join(letter for letter, _ in alike), to_user]


def _between(checkpoint: Checkpoint, *turns: tuple[str, str]) -> list[str]:
    from forerun.load.sandbox import compile_template  # which imports Jinja

    messages = [{"role": role, "content": text} for role, text in turns]
    variables = {**checkpoint.tokenizer.named, "messages": messages, "add_generation_prompt": True}
    try:
        rendered = compile_template(checkpoint.chat_template or "")(variables)
    except Exception:  # a template is a program, and may refuse a role
        return []
    joints = re.split("|".join(text for _, text in turns), rendered)
    return joints if len(joints) == len(turns) + 1 else []
