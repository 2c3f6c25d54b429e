"""Where a text's entries lie. A folder holds the pages that follow one text, as a node of the tree does."""

import hashlib
from collections.abc import Sequence

import numpy as np

from forerun.cache.portable import Bytes
from forerun.cache.table import KEY_BYTES
from forerun.plan.shapes import PAGE

STATE = -1  # the kind of a recurrent state's entry. A page's kind is its pool's place in the cache.
_LETTERS = "abcdefghijklmnopqrstuvwxyz234567"
_ROW = -1  # in place of a token: a picture's row, whose digest follows


def packed(tokens: Sequence[int]) -> Bytes:
    return np.array(tokens, "<i4").view(np.uint8)


def unpacked(data: Bytes) -> list[int]:
    tokens: list[int] = data.view("<i4").tolist()
    return tokens


def packed_text(tokens: Sequence[int]) -> Bytes:
    """As `packed`, for a text of the cache, in which a picture's rows have keys."""
    if min(tokens, default=0) >= 0:
        return packed(tokens)
    words = (_word(x) if x >= 0 else _word(_ROW) + (~x).to_bytes(KEY_BYTES, "little") for x in tokens)
    return np.frombuffer(b"".join(words), np.uint8)


def unpacked_text(data: Bytes) -> list[int]:
    words, tokens, at = unpacked(data), [], 0
    while at < len(words):
        token, at = words[at], at + 1
        if token == _ROW:
            token = ~int.from_bytes(data[4 * at : 4 * at + KEY_BYTES].tobytes(), "little")
            at += KEY_BYTES // 4
        tokens.append(token)
    return tokens


def folders_of(key: str, text: list[int]) -> list[str]:
    """One for each page of the text, whole or not."""
    folders = [key]
    for end in range(PAGE, len(text), PAGE):
        folders.append(_digest(folders[-1], text[end - PAGE : end]))
    return folders


def name_of(folder: str, tokens: list[int], kind: int) -> str:
    """Of the entry for these tokens of one page."""
    return f"{folder}/{sketch(tokens)}-{_digest(folder, tokens)}{suffix(kind)}"


def sketch(tokens: list[int]) -> str:
    """A letter for each token, so that a listing shows which entries may begin as a text does."""
    return "".join([_LETTERS[token % len(_LETTERS)] for token in tokens])


def suffix(kind: int) -> str:
    return ".state" if kind == STATE else f".page{kind}"


def beginnings(folder: str, files: list[str], tokens: list[int], kind: int) -> dict[int, str]:
    """The entries among a folder's files that hold some first tokens of these and no others, by length."""
    letters, found = sketch(tokens), {}
    for file in files:
        own = file.partition("-")[0]
        if letters.startswith(own) and f"{folder}/{file}" == name_of(folder, tokens[: len(own)], kind):
            found[len(own)] = f"{folder}/{file}"
    return found


def _word(value: int) -> bytes:
    return value.to_bytes(4, "little", signed=True)


def _digest(folder: str, tokens: list[int]) -> str:
    """Clients choose the tokens, so it must be hard to make two texts collide."""
    return hashlib.blake2b(folder.encode() + packed_text(tokens).tobytes(), digest_size=16).hexdigest()
