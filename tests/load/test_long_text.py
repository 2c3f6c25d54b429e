"""A long text costs no more than the context, and one that fits keeps its tokens."""

import random

import pytest
import tiny
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from forerun import LLM
from forerun.errors import ContextOverflowError
from forerun.load import Tokenizer, long_text
from forerun.load.quoting import Quoting

WORDS = ["hello", " the", " a", "  ", "\n\n", "123456", "é", "語", "👩", "<|im_end|>", "a" * 70, " " * 300]


def byte_level():
    return tiny.build_tokenizer()


def sentencepiece():
    """It puts a space in front, and splits nowhere, so that a cut in a run moves every token after it."""
    merges = [("▁", "a"), *((letter * n, letter * n) for letter in "a▁" for n in (1, 2, 4, 8))]
    pieces = ["a", "▁", *map("".join, merges), *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        models.BPE({x: n for n, x in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(tiny.CONTROLS)
    controls = [(text, backend.token_to_id(text)) for text in tiny.CONTROLS]
    backend.post_processor = processors.TemplateProcessing("<|im_start|> $A <|endoftext|>", None, controls)
    return backend


@pytest.fixture
def small_pieces(monkeypatch):
    for name, size in {"_LEAST_PREFIX": 64, "_CUT": 32, "_WINDOW": 1024, "_OVERLAP": 128}.items():
        monkeypatch.setattr(long_text, name, size)
    monkeypatch.setattr("forerun.load.tokenizer._VERY_LONG", 1024)


@pytest.mark.parametrize("build", [byte_level, sentencepiece])
def test_a_long_text_has_the_librarys_tokens_whether_it_just_fits_or_has_no_limit(build, small_pieces):
    tokenizer, texts = Tokenizer(build(), {}, "test"), ["a" * 9001, " " * 9001 + "a", " " * 9001 + "é" * 300]
    texts += ["".join(random.Random(seed).choices(WORDS, k=300)) for seed in range(8)]
    for text in texts:
        expected, bare = build().encode(text).ids, build().encode(text, add_special_tokens=False).ids
        assert tokenizer.encode(text, len(expected)) == tokenizer.encode(text) == expected
        assert tokenizer.encode_bare(text, len(bare)) == tokenizer.encode_bare(text) == bare


def test_counting_a_long_text_never_takes_it_whole(small_pieces, tokenized):
    tokenizer, text = Tokenizer(byte_level(), {}, "test"), "hello\n" * 5000
    assert len(tokenizer.encode(text)) == len(tokenizer.encode_bare(text)) == 10_000
    assert max(tokenized) == 1024


@pytest.mark.parametrize(
    "call",
    [
        lambda llm, text: llm.generate(text),
        lambda llm, text: llm.stream(text),
        lambda llm, text: llm.score(text),
        lambda llm, text: llm.chat([{"role": "user", "content": text}]),
    ],
)
def test_python_refuses_a_huge_prompt_from_its_start(tiny_folder, tokenized, call):
    with LLM(tiny_folder, threads=1, draft="off") as llm, pytest.raises(ContextOverflowError) as raised:
        call(llm, "hello\n" * 1_000_000)
    assert sum(tokenized) < 40_000
    assert (raised.value.tokens, raised.value.context) == (pytest.approx(2_000_000, rel=0.01), llm.context)
    assert "estimated" in str(raised.value)


def test_a_prompt_that_is_not_far_over_is_counted_exactly(tiny_folder):
    with pytest.raises(ContextOverflowError, match="has 20000 tokens, and"):
        LLM(tiny_folder, threads=1, draft="off").generate("hello\n" * 10_000)


def test_quoting_finds_every_spelling_among_many_that_start_alike():
    spellings = [f"<s{n}>" for n in range(300)] + ["<" + "a" * n + "b" for n in range(40)] + ["[x<s1>]", "["]
    quoting, text = Quoting(spellings), "".join(spellings) + "<s300> <aa> ."
    quoted = quoting.quote(text, tags=False)
    assert [spelling for spelling in spellings if spelling in quoted] == []
    assert quoted.endswith("<s300> <aa> .")
    assert quoting.unquote(quoted) == text
