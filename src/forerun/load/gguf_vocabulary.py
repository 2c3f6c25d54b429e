"""The tokenizer that a GGUF file's metadata describes.

Where llama.cpp and a model's publisher differ, this follows the publisher:

- SentencePiece text that has a space after a control token keeps that one, and llama.cpp adds a second.
- Qwen composes a letter and a combining accent (NFC), against three of llama.cpp's `qwen35` test cases.
- Granite 3, whose files name `refact`, keeps digits together.
- Kimi K2 splits scripts with combining marks by its own pattern.
- Phi-3, Phi-4 and Phi-4-mini drop whitespace after a control token, and Phi-4 before one too. llama.cpp does
  so only if the model's name says Phi-3.

The splitting rules were compared with llama.cpp's test cases or the publishers' tokenizers, but for `default`
and `roberta-bpe`, which have met only small test vocabularies.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import tokenizers
from tokenizers import models

from forerun.errors import ForerunError
from forerun.load.gguf_controls import control_rules
from forerun.load.gguf_encoder_vocabulary import unigram_tokenizer, word_piece_tokenizer, word_pieces
from forerun.load.gguf_file import Metadata
from forerun.load.tokenizer import SPACE_MARK, Tokenizer
from forerun.load.tokenizer_library import BYTE_LEVEL, Step, assemble

LLAMA3_BOS = "<|begin_of_text|>"  # by which that vocabulary is known

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# For filling in the middle of a text. The last three are older names.
_INFILL = ("fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep", "prefix", "suffix", "middle")
_ROLES |= {f"{key}_token": key for key in _INFILL}


@dataclass(frozen=True)
class PreTokenizer:
    """How a byte-level tokenizer splits text, which a file only names, in tokenizer.ggml.pre."""

    pattern: str | None = None  # None is GPT-2's
    single_digits: bool = False
    isolated: tuple[str, ...] = ()  # patterns whose matches are cut out first, one after the other
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    composed: bool = False  # NFC
    adds_bos: bool = False  # unless the file says


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = PreTokenizer(
    rf"{_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}", whole_words=True, adds_bos=True
)
_QWEN2 = PreTokenizer(rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}", composed=True)
_QWEN35 = PreTokenizer(  # a combining mark is part of its word
    rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    composed=True,
)
_CL100K = replace(_LLAMA3, whole_words=False, adds_bos=False)
_TEKKEN = PreTokenizer(
    rf"{_CASED_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}", whole_words=True, adds_bos=True
)
_O200K = PreTokenizer(
    rf"(?:{_CASED_WORDS}){_ENDINGS}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}", whole_words=True
)
_CASED_BUT_HAN = _CASED_WORDS.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
_KIMI = PreTokenizer(
    rf"\p{{Han}}+|(?:{_CASED_BUT_HAN}){_ENDINGS}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    whole_words=True,
)
_DEEPSEEK3 = PreTokenizer(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    isolated=(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+"),  # then Han and kana
    adds_bos=True,
)
# The converter names a tokenizer by the ids that it gives one text, BOS included. So a vocabulary has
# another name where its tokenizer adds no BOS.
PRE_TOKENIZERS = {
    "default": PreTokenizer(),
    "gpt-2": PreTokenizer(),
    "roberta-bpe": PreTokenizer(adds_bos=True),
    "smollm": PreTokenizer(single_digits=True),
    "refact": PreTokenizer(single_digits=True),
    "smaug-bpe": replace(_LLAMA3, adds_bos=False),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": _QWEN35,
    "tekken": _TEKKEN,
    "pixtral": replace(_TEKKEN, adds_bos=False),
    "gpt-4o": _O200K,
    "dbrx": _CL100K,
    "granite-docling": PreTokenizer(),  # the vocabulary of dbrx, split as GPT-2's
    "glm4": replace(_LLAMA3, adds_bos=False),
    "lfm2": _LLAMA3,
    "deepseek-v3": _DEEPSEEK3,
    "joyai-llm": replace(_DEEPSEEK3, adds_bos=False),
    "kimi-k2": _KIMI,
}
# For families with the vocabulary of dbrx, which some versions of transformers split wrongly.
MISNAMED_DBRX = {"granite-docling": _CL100K}


def read_tokenizer(metadata: Metadata, own: Mapping[str, PreTokenizer], writes: bool = True) -> Tokenizer:
    """The architecture's `own` pre-tokenizers come before the format's. `writes` is as in `Tokenizer`."""
    tokens = metadata.list_of("tokenizer.ggml.tokens", str)
    typed = "tokenizer.ggml.token_type" in metadata.values
    kinds = metadata.list_of("tokenizer.ggml.token_type", int) if typed else [_NORMAL] * len(tokens)
    if len(kinds) != len(tokens):
        raise ForerunError(f"{metadata.path} has {len(tokens)} tokens but {len(kinds)} token types")
    ids = {role: _token_id(metadata, key) for role, key in _ROLES.items()}
    model = metadata.need("tokenizer.ggml.model", str)
    if word_piece := model == "bert" and not writes:
        tokens = word_pieces(tokens, [kind == _CONTROL for kind in kinds])
        ids |= _word_piece_roles(metadata, tokens)
    named = {role: tokens[token] for role, token in ids.items() if token is not None}
    # Converters fill the list up to the embedding's height; those ids are no tokens.
    vocabulary = {
        text: token for token, text in enumerate(tokens) if text[:4] != "[PAD" or text != f"[PAD{token}]"
    }
    rules = control_rules(vocabulary)
    controls = rules.always_control
    kinds = [_CONTROL if text in controls else kind for text, kind in zip(tokens, kinds, strict=True)]

    adds_eos = spaced = False
    # Ollama's converter gives this name as the pre-tokenizer's.
    if "gemma4" in (model, metadata.get("tokenizer.ggml.pre", str)):
        # Early files say that it takes no BOS, and the model's text is nonsense without one.
        metadata = replace(metadata, values=metadata.values | {"tokenizer.ggml.add_bos_token": True})
        backend, adds_bos = _pieces(vocabulary, _merges(metadata, vocabulary), kinds, spaced=False), True
    elif model == "gpt2":
        backend, adds_bos = _byte_level(metadata, vocabulary, own)
    elif model == "llama":
        spaced = metadata.get("tokenizer.ggml.add_space_prefix", bool) is not False
        backend, adds_bos = (
            _pieces(vocabulary, _scored_merges(metadata, vocabulary, kinds), kinds, spaced),
            True,
        )
    elif word_piece:  # as in llama.cpp, it gets its marks whatever the file says
        marked = dict.fromkeys(("tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"), True)
        metadata = replace(metadata, values=metadata.values | marked)
        backend, adds_bos = word_piece_tokenizer(metadata, vocabulary, named["unk_token"]), True
    elif model == "t5" and not writes:
        backend, adds_bos, adds_eos = unigram_tokenizer(metadata, tokens, ids["unk_token"]), True, True
    else:
        known = "gpt2, llama or gemma4" if writes else "bert, t5, gpt2 or llama"
        raise ForerunError(f"{metadata.path}: the tokenizer {model!r} is not supported; use {known}")
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                text,
                special=kinds[token] != _USER_DEFINED,
                normalized=False,
                lstrip=rules.lstrip and text not in rules.unstripped,
                rstrip=rules.rstrip and text not in rules.unstripped,
            )
            for text, token in vocabulary.items()
            if _UNKNOWN <= kinds[token] <= _USER_DEFINED
        ]
    )

    def added(key: str, default: bool) -> list[int]:
        wanted, token = metadata.get(f"tokenizer.ggml.add_{key}_token", bool), ids[f"{key}_token"]
        return [token] if (default if wanted is None else wanted) and token is not None else []

    marks = _marks(added("bos", adds_bos), added("eos", adds_eos), word_piece)
    backend.post_processor = assemble(models.BPE(), post_processor=marks).post_processor
    size = max(vocabulary.values(), default=-1) + 1
    return Tokenizer(backend, named, str(metadata.path), size, writes, spaced)


def _marks(before: list[int], after: list[int], typed: bool) -> Step:
    """A pair's second text is `typed` apart in BERT, and comes after a second mark in RoBERTa."""

    def template(parts: list[int | str], type_id: int) -> list[Step]:
        return [
            {"Sequence" if isinstance(part, str) else "SpecialToken": {"id": str(part), "type_id": type_id}}
            for part in parts
        ]

    single = template([*before, "A", *after], 0)
    second = template(["B", *after], 1) if typed else template([*after, "B", *after], 0)
    tokens = {str(token): {"id": str(token), "ids": [token], "tokens": [""]} for token in before + after}
    return {"type": "TemplateProcessing", "single": single, "pair": single + second, "special_tokens": tokens}


def _word_piece_roles(metadata: Metadata, tokens: list[str]) -> dict[str, int | None]:
    """Converters have stated these under several keys, or left them to their usual spellings."""
    roles: dict[str, int | None] = {}
    for role, usual, keys in (
        ("bos_token", "[CLS]", ("cls", "bos")),
        ("eos_token", "[SEP]", ("seperator", "eos")),  # the format's own spelling
        ("unk_token", "[UNK]", ("unknown",)),
    ):
        stated = [token for key in keys if (token := _token_id(metadata, key)) is not None]
        if not stated and usual not in tokens:
            raise ForerunError(f"{metadata.path} lacks the token {usual}; convert the model again")
        roles[role] = stated[0] if stated else tokens.index(usual)
    return roles


def end_tokens(metadata: Metadata, tokenizer: Tokenizer) -> frozenset[int]:
    stated = {_token_id(metadata, key) for key in ("eos", "eot", "eom")}
    if "tokenizer.ggml.eos_token_ids" in metadata.values:
        stated |= {
            x for x in metadata.list_of("tokenizer.ggml.eos_token_ids", int) if 0 <= x < tokenizer.size
        }
    rules = control_rules(set(metadata.need("tokenizer.ggml.tokens", list)))
    known = {tokenizer.controls.get(text) for text in rules.turn_ends}
    inner = {tokenizer.controls.get(text) for text in rules.not_ends}
    return frozenset(token for token in (stated - inner) | known if token is not None)


def _token_id(metadata: Metadata, key: str) -> int | None:
    """Converters write -1, signed or not, for a token that the model lacks."""
    token = metadata.get(f"tokenizer.ggml.{key}_token_id", int)
    if token is None or not 0 <= token < len(metadata.need("tokenizer.ggml.tokens", list)):
        return None
    return token


def _merges(metadata: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in metadata.list_of("tokenizer.ggml.merges", str):
        left, _, right = merge.partition(" ")
        # Checked here because the library can panic on a bad merge.
        if left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            raise ForerunError(
                f"{metadata.path} is damaged: the merge {merge!r:.40} is not in its vocabulary"
            )
        merges.append((left, right))
    return merges


def _byte_level(
    metadata: Metadata, vocabulary: dict[str, int], own: Mapping[str, PreTokenizer]
) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer, and whether its family adds BOS."""
    name = metadata.get("tokenizer.ggml.pre", str) or "default"
    if name == "default" and LLAMA3_BOS in vocabulary:  # converters write it when they do not know
        name = "llama-bpe"
    splitting = own.get(name) or PRE_TOKENIZERS.get(name)
    if splitting is None:
        raise ForerunError(
            f"{metadata.path}: the pre-tokenizer {name!r} is not supported; use the original checkpoint"
        )
    merges = _merges(metadata, vocabulary)
    steps: list[Step] = [{"type": "Digits", "individual_digits": True}] if splitting.single_digits else []
    for pattern in filter(None, (*splitting.isolated, splitting.pattern)):
        steps.append(
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        )
    spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    steps.append(spelling | {"use_regex": not splitting.pattern})
    backend = assemble(
        models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words, **BYTE_LEVEL),
        normalizer={"type": "NFC"} if splitting.composed else None,
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
        decoder=spelling,
    )
    return backend, splitting.adds_bos


def _scored_merges(metadata: Metadata, vocabulary: dict[str, int], kinds: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored piece: every cut of a piece is a merge."""
    scores = metadata.list_of("tokenizer.ggml.scores", float)
    if len(scores) != len(kinds):
        raise ForerunError(f"{metadata.path} has {len(kinds)} tokens but {len(scores)} scores")
    pieces = [text for text, token in vocabulary.items() if kinds[token] == _NORMAL and len(text) <= 512]
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _pieces(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], kinds: list[int], spaced: bool
) -> tokenizers.Tokenizer:
    """BPE over a text's characters, with no splitting into words.

    With `spaced`, a space goes before the text, as in SentencePiece. Training encoded each stretch after a
    control token alone, so it gets one too, unless it has one: a template that writes it means that space.
    """
    unknown = next((text for text, token in vocabulary.items() if kinds[token] == _UNKNOWN), None)
    metaspace = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "always", "split": False}
    unmark = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
    return assemble(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True),
        normalizer={"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
        pre_tokenizer=metaspace if spaced else None,
        decoder={"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}]},
    )
