"""Text to token ids, and token ids to bytes."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from forerun.errors import ForerunError
from forerun.load.long_text import encode_in_windows, refuse_if_far_over
from forerun.load.quoting import Quoting
from forerun.load.text import one_line, well_formed

SPACE_MARK = "\u2581"  # SentencePiece's spelling of a space

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others in order from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + n: byte for n, byte in enumerate(_INVISIBLE)}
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
    ) -> None:
        """Takes `backend` over. `named` spells the tokens that have roles, such as "bos_token".

        Only a model that `writes` text needs tokens that spell it exactly.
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
        added = backend.get_added_tokens_decoder()
        if roles := [_matched_early(token) for token in added.values() if token.content in _UNMARKED_ROLES]:
            backend.add_special_tokens(roles)
            added = backend.get_added_tokens_decoder()
        self.size: int = size or max(backend.get_vocab_size(False), max(added, default=-1) + 1)
        self.named = dict(named)
        self.controls: Mapping[str, int] = {
            token.content: id_ for id_, token in added.items() if token.special and token.content
        }
        self._control_ids = frozenset(self.controls.values())
        tags = [t for t in added.values() if not t.special and _TAG.fullmatch(t.content)]
        self._quoting = Quoting(self.controls, [tag.content for tag in tags])
        # Filled as tokens are asked for. An added token is spelled plainly, not in the byte alphabet.
        self._bytes = {id_: t.content.encode() for id_, t in added.items() if t.special or self._byte_level}

        backend.no_truncation()
        backend.no_padding()
        # Quoting needs control tokens to be matched before the text is normalized, as nearly all are.
        late = [token for token in added.values() if token.special and token.normalized]
        backend.add_special_tokens([_matched_early(token) for token in late])
        # And tags. Under SentencePiece's normalizer that would change how the text beside them splits.
        if self._byte_level and (late_tags := {tag.content for tag in tags if tag.normalized}):
            backend = _with_early_tags(backend, late_tags)
        steps = [
            normalizers.Replace(stand_in, opener) for opener, stand_in in self._quoting.stand_ins.items()
        ]
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([*steps, *own])
        self._backend = backend

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """A raw prompt: control tokens in it are parsed, and BOS is added if the model wants it.

        A text far over `limit` tokens raises `ContextOverflowError`, after work in proportion to the limit.
        """
        text = self._quoting.verbatim(text)
        if limit is not None:
            refuse_if_far_over(self._encode, text, limit)
        whole = limit is not None or len(text) <= _VERY_LONG
        encoding = self._encode(text if whole else text[: _VERY_LONG // 8], add_special_tokens=True)
        ids: list[int] = encoding.ids
        added: list[int] = encoding.special_tokens_mask
        if not whole:  # its start has shown what goes around it
            before = added.index(0) if 0 in added else len(ids)
            ids[before : before + added.count(0)] = encode_in_windows(self._encode, text)
        if len(ids) > 1 and ids[0] == ids[1] and added[:2] == [1, 0]:
            return ids[1:]  # the text has its own BOS
        return ids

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
        if limit is not None:
            refuse_if_far_over(self._encode, text, limit)
        elif len(text) > _VERY_LONG:
            return encode_in_windows(self._encode, text)
        return list(self._encode(text).ids)

    def encode_many(self, quoted: list[str]) -> list[list[int]]:
        """As `encode_quoted`, for many texts of a bounded length at once."""
        with _reported(quoted):
            return [x.ids for x in self._backend.encode_batch_fast(quoted, add_special_tokens=False)]

    def verbatim(self, text: str) -> str:
        """Mark text so that `encode_quoted` reads it as `encode` does, control tokens and all."""
        return self._quoting.verbatim(well_formed(text))

    def frame(self, texts: int) -> TokenFrame:
        """What the tokenizer puts around one text, or around a pair."""
        with _reported([]):
            probe = self._backend.encode("a", "a" if texts == 2 else None)
        places = [i for i, added in enumerate(probe.special_tokens_mask) if not added]
        if not places:
            raise ForerunError("the model's tokenizer makes no token of the text 'a'")
        size, ids = len(places) // texts, probe.ids
        starts = places[::size]
        runs = zip([0, *(start + size for start in starts)], [*starts, len(ids)], strict=True)
        second = probe.type_ids.index(1) - size if texts == 2 and 1 in probe.type_ids[size:] else None
        return TokenFrame([ids[start:end] for start, end in runs], second)

    def token_id(self, spelling: str) -> int | None:
        """The id of a token as the vocabulary spells it."""
        return self._backend.token_to_id(spelling)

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
        return self._backend.token_to_id(self.named[role]) if role in self.named else None

    def spellings(self) -> list[bytes]:
        """Every token's bytes, by its id."""
        return [self._bytes.get(token) or self._spell(token) for token in range(self.size)]

    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids all mean the same bytes."""
        table = self.spellings()
        while table and not table[-1]:
            table.pop()
        return hashlib.sha256(b"".join(len(data).to_bytes(4, "little") + data for data in table)).hexdigest()

    def _encode(self, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
        with _reported([text]):
            if len(text) < _LONG:
                return self._backend.encode(text, add_special_tokens=add_special_tokens)
            # Unlike `encode`, this lets go of the GIL, so a long text holds up no other thread.
            return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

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
def _reported(texts: list[str]) -> Iterator[None]:
    """Turns what the library raises while it encodes these texts into our own errors."""
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError as error:
        raise ForerunError(
            f"the text holds a lone surrogate, U+{ord(text[error.start]):04X}; send valid Unicode"
        ) from error
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises nothing narrower, and its panics are no Exception
        raise ForerunError(f"the model's tokenizer cannot encode the text: {one_line(error)}") from error


def _with_early_tags(backend: tokenizers.Tokenizer, tags: set[str]) -> tokenizers.Tokenizer:
    """A copy, since before tokenizers 0.23 an ordinary token that is added twice keeps both forms."""
    state = json.loads(backend.to_str())
    for token in state["added_tokens"]:
        token["normalized"] &= token["content"] not in tags
    return tokenizers.Tokenizer.from_str(json.dumps(state))


def _matched_early(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
    return tokenizers.AddedToken(token.content, **edges, normalized=False, special=True)
