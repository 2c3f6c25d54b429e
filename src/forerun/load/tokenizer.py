"""Text to token ids, and token ids to bytes."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from forerun.errors import ForerunError
from forerun.load.long_text import encode_in_windows, refuse_if_far_over
from forerun.load.quoting import Quoting
from forerun.load.text import well_formed
from forerun.load.tokenizer_library import (
    KEEPS_OFFSETS,
    added_ids,
    added_tokens,
    encode_many,
    finish,
    reported,
)

SPACE_MARK = "\u2581"  # SentencePiece's spelling of a space

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others in order from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + n: byte for n, byte in enumerate(_INVISIBLE)}
_SPACES = (" ", SPACE_MARK)
_LONG, _VERY_LONG = 8192, 1 << 19  # characters
_TAG = re.compile(r"<\S+>|\[/?[A-Z_]+\]")
_UNMARKED_ROLES = ("<｜User｜>", "<｜Assistant｜>")  # DeepSeek starts turns with these ordinary tokens
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenFrame(NamedTuple):
    """The tokens that go around an encoder's texts, such as [CLS] and [SEP]."""

    marks: list[list[int]]  # before each text, and after the last
    first_type: int | None  # how many of the marks have the first text's token type, if the second's differs


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named: Mapping[str, str],
        source: str,
        size: int | None = None,
        writes: bool = True,
        spaced: bool = False,
    ) -> None:
        """Takes `backend` over. `named` spells the tokens that have roles, such as "bos_token".

        Only a model that `writes` text needs tokens that spell it exactly. With `spaced`, a text that starts
        with a space gets another, as in SentencePiece; the backend adds one only where there is none.
        """
        decoder = backend.decoder.__getstate__().decode() if backend.decoder is not None else ""
        self._byte_level = '"ByteLevel"' in decoder
        self._byte_fallback = '"ByteFallback"' in decoder
        self._word_pieces = isinstance(backend.model, tokenizers.models.WordPiece)
        if writes and not self._byte_level and SPACE_MARK not in decoder:
            raise ForerunError(
                f"{source}: a {type(backend.model).__name__} tokenizer that is neither byte-level nor "
                "SentencePiece is not supported"
            )
        added = added_tokens(backend)
        specials = [token for token in added if token.special or token.content in _UNMARKED_ROLES]
        controls = dict.fromkeys(token.content for token in specials if token.content)
        tags = [t for t in added if t.content not in controls and _TAG.fullmatch(t.content)]
        self._quoting = Quoting(controls, [tag.content for tag in tags], SPACE_MARK if spaced else "")
        self._spaced = spaced
        self._spaced_tokens = tuple(t.content for t in added if t.content.startswith(_SPACES))

        with reported(f"{source}: tokenizers {tokenizers.__version__} cannot use this tokenizer"):
            # Quoting needs control tokens to be matched before the text is normalized, as nearly all are.
            late = [token for token in specials if token.normalized or not token.special]
            backend.add_special_tokens([_matched_early(token) for token in late])
            # And tags. Under SentencePiece's normalizer that would change how the text beside them splits.
            if self._byte_level and (late_tags := {tag.content for tag in tags if tag.normalized}):
                backend = _with_early_tags(backend, late_tags)
            steps = list(_unquoting(backend, self._quoting.stand_ins))
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([*steps, *own])
            self._backend = finish(backend)

        ids = self._added = added_ids(self._backend)
        self.size: int = size or max(self._backend.get_vocab_size(False), max(ids.values(), default=-1) + 1)
        self.named = dict(named)
        self.controls: Mapping[str, int] = {text: ids[text] for text in controls}
        self._control_ids = frozenset(self.controls.values())
        # Filled as tokens are asked for. An added token is spelled plainly, not in the byte alphabet.
        self._bytes = {
            id_: text.encode() for text, id_ in ids.items() if text in controls or self._byte_level
        }

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """A raw prompt: control tokens in it are parsed, and BOS is added if the model wants it.

        A text far over `limit` tokens raises `ContextOverflowError`, after work in proportion to the limit.
        """
        ids = self.encode_bare(text, limit)
        before, after = self._around
        if len(before) == 1 and ids[:1] == before:  # the text has its own BOS
            return ids + after
        return before + ids + after

    def encode_bare(self, text: str, limit: int | None = None) -> list[int]:
        """As `encode`, with nothing added."""
        return self.encode_quoted(self._quoting.verbatim(text), limit)

    def quote(self, text: str, tags: bool = False) -> str:
        """Mark text so that `encode_quoted` makes no control token of it, nor with `tags` an added tag."""
        return self._quoting.quote(well_formed(text), tags)

    def unquote(self, text: str) -> str:
        return self._quoting.unquote(text)

    def encode_quoted(self, text: str, limit: int | None = None) -> list[int]:
        """A template's output, with quoted text in it. Nothing is added."""
        text = self._with_space(text)
        if limit is not None:
            refuse_if_far_over(self._encode, text, limit)
        elif len(text) > _VERY_LONG and KEEPS_OFFSETS:
            return encode_in_windows(self._encode, text)
        return list(self._encode(text).ids)

    def encode_many(self, quoted: list[str]) -> list[list[int]]:
        """As `encode_quoted`, for many texts of a bounded length at once."""
        with _encoding(quoted):
            return encode_many(self._backend, list(map(self._with_space, quoted)))

    def verbatim(self, text: str) -> str:
        """Mark text so that `encode_quoted` reads it as `encode` does, control tokens and all."""
        return self._quoting.verbatim(well_formed(text))

    def frame(self, texts: int) -> TokenFrame:
        """What the tokenizer puts around one text, or around a pair."""
        word = self._encode("a").ids
        if not word:
            raise ForerunError("the model's tokenizer makes no token of the text 'a'")
        with _encoding([]):
            probe = self._backend.encode("a") if texts == 1 else self._backend.encode_batch([("a", "a")])[0]
            marks, rest = [], probe.ids
            for _ in range(texts):
                start = rest.index(word[0])
                marks.append(rest[:start])
                rest = rest[start + len(word) :]
        typed = texts == 2 and 1 in probe.type_ids[len(word) :]
        return TokenFrame([*marks, rest], probe.type_ids.index(1) - len(word) if typed else None)

    def token_id(self, spelling: str) -> int | None:
        """The id of a token as the vocabulary spells it."""
        return self._added.get(spelling, self._backend.token_to_id(spelling))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text, which may be part of a character. Padding ids add nothing."""
        found = self._bytes.get(token)
        if found is None:
            found = self._bytes[token] = self._spell(token)
        return found

    def is_control(self, token: int) -> bool:
        return token in self._control_ids

    def named_id(self, role: str) -> int | None:
        """The id of "bos_token", "eos_token" and the like."""
        return self.token_id(self.named[role]) if role in self.named else None

    def spellings(self) -> list[bytes]:
        """Every token's bytes, by its id."""
        return [self._bytes.get(token) or self._spell(token) for token in range(self.size)]

    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids all mean the same bytes."""
        table = self.spellings()
        while table and not table[-1]:
            table.pop()
        return hashlib.sha256(b"".join(len(data).to_bytes(4, "little") + data for data in table)).hexdigest()

    @cached_property
    def _around(self) -> list[list[int]]:
        """The tokens that go before a text, and those that go after it."""
        if self._encode("a").ids:
            return self.frame(1).marks
        with _encoding([]):
            return [self._backend.encode("").ids, []]

    def _with_space(self, text: str) -> str:
        if not self._spaced or text.startswith(self._spaced_tokens):
            return text
        space = self._quoting.stand_ins[SPACE_MARK]  # so that it becomes no part of an added token
        return space + text if self.unquote(text[:2]).startswith(_SPACES) else text

    def _encode(self, text: str) -> Any:
        with _encoding([text]):
            if len(text) < _LONG:
                return self._backend.encode(text, add_special_tokens=False)
            # This lets go of the GIL in every version, so a long text holds up no other thread.
            return self._backend.encode_batch([text], add_special_tokens=False)[0]

    def _spell(self, token: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token) if 0 <= token < self.size else None
        if piece is None:
            return b""
        if self._byte_level:
            try:
                return piece.translate(_TO_LATIN1).encode("latin-1")
            except UnicodeEncodeError:  # a piece outside the byte alphabet stands for itself
                return piece.encode()
        if self._byte_fallback and (match := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if self._word_pieces:
            return (piece[2:] if piece.startswith("##") else " " + piece).encode()
        return piece.replace(SPACE_MARK, " ").encode()


@contextmanager
def _encoding(texts: list[str]) -> Iterator[None]:
    """Turns what the library raises while it encodes these texts into our own errors."""
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError as error:
        raise ForerunError(
            f"the text holds a lone surrogate, U+{ord(text[error.start]):04X}; send valid Unicode"
        ) from error
    with reported("the model's tokenizer cannot encode the text"):
        yield


def _unquoting(backend: tokenizers.Tokenizer, stand_ins: Mapping[str, str]) -> Iterator[normalizers.Replace]:
    """The steps that turn each stand-in back into its character.

    Before tokenizers 1, a replacement has the offset of the last character that it replaces, and Metaspace's
    `first` adds its space only at offset 0. There, the character takes the place of the stand-in's first.
    """
    splitting = backend.pre_tokenizer
    by_offset = splitting is not None and b'"first"' in splitting.__getstate__()
    for opener, stand_in in stand_ins.items():
        if by_offset:
            mark, syllable = stand_in[0], stand_in[1]
            yield normalizers.Replace(tokenizers.Regex(f"{mark}(?={syllable})"), opener + mark)
        yield normalizers.Replace(stand_in, "" if by_offset else opener)


def _with_early_tags(backend: tokenizers.Tokenizer, tags: set[str]) -> tokenizers.Tokenizer:
    """A copy, since before tokenizers 0.23 an ordinary token that is added twice keeps both forms."""
    state = json.loads(backend.to_str())
    for token in state["added_tokens"]:
        token["normalized"] &= token["content"] not in tags
    return tokenizers.Tokenizer.from_str(json.dumps(state))


def _matched_early(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
    return tokenizers.AddedToken(token.content, **edges, normalized=False, special=True)
