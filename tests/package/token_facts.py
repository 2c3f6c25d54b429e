"""Prints, as JSON, what the forerun of this Python makes of seeded texts with each model's tokenizer."""

import json
import random
import sys

import tokenizers

from forerun.models import open_checkpoint

PIECES = [
    *("the", "hello", "a", "aa", "getName", "'s", "'LL", "1", "4567", "a" * 120, ".", "!?", "//", "<", "##"),
    *(" ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u2028", "\0", "\x04", "▁", "Ġ", "\u2e0e"),
    *("é", "e\u0301", "İ", "ﬁ", "Привет", "日本語", "かな", "नमस्ते", "🙂", "<think>", "<gap>", "word"),
]


def facts(model):
    tokenizer, draw = open_checkpoint(model).tokenizer, random.Random(0)
    pieces = PIECES + list(tokenizer.controls)[:8]
    texts = ["", *("".join(draw.choices(pieces, k=draw.randint(1, 8))) for _ in range(200))]
    quoted = [tokenizer.quote(text, tags=True) for text in texts]
    return {
        "controls": tokenizer.controls,
        "spellings": tokenizer.fingerprint(),
        "frames": [tokenizer.frame(1), tokenizer.frame(2)],
        "prompts": {text: tokenizer.encode(text) for text in texts},
        "quoted": dict(zip(texts, tokenizer.encode_many(quoted), strict=True)),
    }


if __name__ == "__main__":
    print(json.dumps([tokenizers.__version__, {model: facts(model) for model in sys.argv[1:]}]))
