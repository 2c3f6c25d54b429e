"""The layouts are those of llama.cpp's server, and of each family's own documentation."""

import pytest
import tiny
import tokenizers
from tokenizers import decoders, models, normalizers

from forerun import ForerunError, SamplingParams
from forerun.chat.infill import Infill, SourceFile
from forerun.errors import ContextOverflowError
from forerun.load import Tokenizer
from forerun.models import open_checkpoint

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
FILES = [SourceFile("a.py", "A = 1\n"), SourceFile("b.py", "B = 2\n")]


def byte_level(added, special=True):
    backend = tiny.build_tokenizer()
    (backend.add_special_tokens if special else backend.add_tokens)(added)
    return Tokenizer(backend, {}, "tiny")


def sentencepiece(added):
    pieces = ["<s>", "▁", *"abcd", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(models.BPE({x: n for n, x in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(["<s>", *added])
    return Tokenizer(backend, {"bos_token": "<s>"}, "tiny")


def spelled(tokenizer, tokens):
    return b"".join(map(tokenizer.token_bytes, tokens)).decode()


@pytest.mark.parametrize(
    ("make", "added", "expected"),
    [
        (byte_level, QWEN, "<|fim_prefix|>ab<|fim_suffix|>cd<|fim_middle|>"),
        (
            byte_level,
            ["<fim_middle>", "<fim_prefix>", "<fim_suffix>"],
            "<fim_prefix>ab<fim_suffix>cd<fim_middle>",
        ),
        (
            byte_level,
            ["<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>"],
            "<｜fim▁begin｜>ab<｜fim▁hole｜>cd<｜fim▁end｜>",
        ),
        (sentencepiece, ["▁<PRE>", "▁<SUF>", "▁<MID>"], "<s>▁<PRE> ab▁<SUF>cd▁<MID>"),
        (sentencepiece, ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "<s>[SUFFIX]cd[PREFIX] ab"),
    ],
)
def test_each_family_gets_its_own_layout(make, added, expected):
    tokenizer = make(added)
    assert spelled(tokenizer, Infill(tokenizer, "tiny").encode("ab", "cd")) == expected


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_a_gguf_file_may_name_its_tokens(tmp_path, tiny_folder, keys):
    stated = {f"tokenizer.ggml.{key}_token_id": token for key, token in zip(keys, (1, 2, 0), strict=True)}
    tokenizer = open_checkpoint(tiny.write_gguf(tiny_folder, tmp_path / "m.gguf", metadata=stated)).tokenizer
    assert (
        spelled(tokenizer, Infill(tokenizer, "tiny").encode("a", "b"))
        == "<|im_start|>a<|im_end|>b<|endoftext|>"
    )


def test_other_files_come_first():
    tokenizer = byte_level(QWEN)
    tokens, cut = Infill(tokenizer, "tiny").fitted("x", "y", FILES, 512, 16)
    assert not cut
    assert spelled(tokenizer, tokens) == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA = 1\n<|file_sep|>b.py\nB = 2\n<|file_sep|>filename\n"
        "<|fim_prefix|>x<|fim_suffix|>y<|fim_middle|>"
    )
    tokenizer = byte_level(QWEN[:3])
    tokens, _ = Infill(tokenizer, "tiny").fitted("x", "y", FILES[:1], 512, 16)
    assert spelled(tokenizer, tokens).startswith("\n\n--- snippet ---\n\nA = 1\n<|fim_prefix|>x")


@pytest.mark.parametrize("special", [True, False])
def test_code_that_spells_a_token_stays_text(special):
    tokenizer, code = byte_level(QWEN, special), "".join(QWEN) + "<|im_end|>"
    tokens, _ = Infill(tokenizer, "tiny").fitted(code, code, [SourceFile(code, code)], 4096, 16)
    marks = [spelled(tokenizer, [token]) for token in tokens if not 2 < token < tiny.VOCAB_SIZE]
    assert marks == ["<|repo_name|>", "<|file_sep|>", "<|file_sep|>", *QWEN[:3]]
    assert spelled(tokenizer, tokens).count(code) == 4


def test_what_is_furthest_from_the_cursor_gives_way(tokenized):
    tokenizer = byte_level(QWEN[:3])
    infill, files = Infill(tokenizer, "tiny"), [SourceFile("", digit * 30) for digit in "123"]
    tokens, cut = infill.fitted("a" * 10**6 + "Z", "Y" + "b" * 10**6, files, 200, 10)
    files_text, gap = spelled(tokenizer, tokens).split("<|fim_prefix|>")
    assert (cut, len(tokens)) == (True, 190)
    assert files_text == "\n\n--- snippet ---\n\n" + "3" * 30
    assert "aZ<|fim_suffix|>Yb" in gap
    assert gap.count("a") / gap.count("b") == pytest.approx(3, abs=0.2)
    assert max(tokenized) < 10**4

    # A short suffix leaves its share to the prefix, and the files stay where the cache has them.
    tokens, _ = infill.fitted("a" * 500, "", files, 200, None)
    assert len(tokens) == 150
    assert spelled(tokenizer, tokens).startswith(files_text + "<|fim_prefix|>")
    with pytest.raises(ContextOverflowError):
        infill.encode("a" * 10**6, "", 200)


def test_padding_and_the_start_of_another_file_end_the_answer():
    tokenizer = byte_level(QWEN)
    ends = Infill(tokenizer, "tiny").ending(SamplingParams(stop_token_ids=[7])).stop_token_ids
    assert set(ends) == {7, 0, *range(tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 6)}


def test_a_model_with_only_some_of_the_tokens_is_refused():
    with pytest.raises(ForerunError, match="tiny has no fill-in-the-middle tokens"):
        Infill(byte_level(QWEN[:2]), "tiny")
