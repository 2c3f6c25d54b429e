"""The `tokenizers` library, whose Python API changed in version 1. Only this file knows the versions apart.

Both read the format of tokenizer.json, so a tokenizer's steps are written in that, and not with classes.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tokenizers
from tokenizers import models

from forerun.errors import ForerunError
from forerun.load.text import one_line

Step = dict[str, Any]  # a normalizer, pre-tokenizer, post-processor or decoder, as in tokenizer.json

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_VERSION_1 = hasattr(tokenizers.Tokenizer, "compile")
# Before version 1, each token has its place in the text, at a cost of hundreds of bytes a character.
KEEPS_OFFSETS = not _VERSION_1
# Version 1 spells bytes in the model, and no longer in the pre-tokenizer.
BYTE_LEVEL: dict[str, Any] = {"byte_level": True} if _VERSION_1 else {}
_SAVED_BY_VERSION_1 = re.compile(r'"version"\s*:\s*"2\.')  # the first key or the last


@contextmanager
def reported(what: str) -> Iterator[None]:
    """Turns whatever the library raises into a `ForerunError` that starts with `what`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises nothing narrower, and its panics are no Exception
        raise ForerunError(f"{what}: {one_line(error)}") from error


def parse(text: str, source: str) -> tokenizers.Tokenizer:
    """A tokenizer from the text of a tokenizer.json."""
    if not _VERSION_1 and _SAVED_BY_VERSION_1.search(text[:64] + text[-64:]):
        raise ForerunError(
            f"{source} was saved by tokenizers 1, which {tokenizers.__version__} cannot read; "
            'run `pip install "tokenizers>=1"`'
        )
    with reported(f"{source} is not a valid tokenizer"):
        backend = tokenizers.Tokenizer.from_str(text)
        added_tokens(backend)  # version 1 has not checked them yet
    return backend


def assemble(model: models.Model, **steps: Step | None) -> tokenizers.Tokenizer:
    """A tokenizer from a model, and from steps under their keys in tokenizer.json."""
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    backend = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "model": empty, **steps}))
    backend.model = model
    return backend


def added_tokens(backend: tokenizers.Tokenizer) -> list[tokenizers.AddedToken]:
    """Version 1 shows them only in the tokenizer's JSON. The model is left out of that, since it is large."""
    model, backend.model = backend.model, models.BPE()
    described = backend.to_str()
    backend.model = model
    entries = json.loads(described)["added_tokens"]
    return [tokenizers.AddedToken(x["content"], **{flag: x[flag] for flag in TOKEN_FLAGS}) for x in entries]


def finish(backend: Any) -> Any:
    """The tokenizer as an object that encodes, with no truncation or padding."""
    if _VERSION_1:
        backend.truncation = backend.padding = None
        return backend.compile()
    backend.no_truncation()
    backend.no_padding()
    return backend


def added_ids(finished: Any) -> dict[str, int]:
    """By their spellings. Version 1's `token_to_id` misses one that the normalizer changes."""
    added = finished.added_tokens if _VERSION_1 else finished.get_added_tokens_decoder()
    return {token.content: id_ for id_, token in added.items()}


def encode_many(finished: Any, texts: list[str]) -> list[list[int]]:
    encode = finished.encode_batch_fast if KEEPS_OFFSETS else finished.encode_batch
    return [encoding.ids for encoding in encode(texts, add_special_tokens=False)]
