"""Tokenizers from GGUF metadata, on vocabularies small enough to work the ids out by eye."""

import pytest
import tiny
import tokenizers

from forerun.chat.template import ChatTemplate
from forerun.errors import ForerunError
from forerun.models import open_checkpoint

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
PHI3 = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|assistant|>", "<|placeholder1|>", "<|end|>", "<|user|>"]
PHI4 = ["<|endoftext|>", "<|im_start|>", "<|im_sep|>", "<|im_end|>", "<|dummy_85|>"]
PHI4_MINI = ["<|endoftext|>", "<|endofprompt|>", "<|assistant|>", "<|end|>", "<|user|>", "<|/tool|>"]
HARMONY = ["<|endoftext|>", "<|return|>", "<|channel|>", "<|start|>", "<|end|>", "<|message|>", "<|call|>"]
GEMMA4 = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|tool_response>", "<|channel>", "<tool_call|>"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Opens a file whose tokenizer has these control and plain tokens, and no id that is not stated."""
    folder = tiny.write_folder(tmp_path_factory.mktemp("tiny"))

    def read(controls, plain, kind=CONTROL, **stated):
        tokens = [*controls, *plain]
        usual = {
            "pre": "gpt-2",
            "tokens": tokens,
            "token_type": [kind] * len(controls) + [NORMAL] * len(plain),
            "scores": [-float(n) for n in range(len(tokens))],
            "merges": [
                f"{x[:n]} {x[n:]}" for x in plain for n in range(len(x)) if {x[:n], x[n:]} <= {*plain}
            ],
            "add_bos_token": None,
            **{f"{role}_token_id": None for role in ("bos", "eos", "unknown", "padding")},
        }
        metadata = {f"tokenizer.ggml.{key}": value for key, value in (usual | stated).items()}
        path = tmp_path_factory.mktemp("file") / "m.gguf"
        return open_checkpoint(tiny.write_gguf(folder, path, metadata=metadata))

    return read


def spelled(tokenizer, ids):
    return [tokenizer.token_bytes(token).decode() for token in ids]


def pieces(checkpoint, text):
    return spelled(checkpoint.tokenizer, checkpoint.tokenizer.encode(text))


def substrings(text):
    """In the byte alphabet. With all of them as tokens, each word that splitting leaves becomes one."""
    [(text, _)] = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
    return sorted({text[a:b] for a in range(len(text)) for b in range(a + 1, len(text) + 1)})


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("dbrx glm4 lfm2", "getX|'S| |123|4|.\n|/a中か"),
        ("pixtral", "get|X|'S| |1|2|3|4|.\n/|a中か"),
        ("gpt-4o", "get|X'S| |123|4|.\n/|a中か"),
        ("kimi-k2", "get|X'S| |123|4|.\n|/a|中|か"),
        ("deepseek-v3 joyai-llm", "getX|'S| |123|4|.\n|/a|中か"),
        ("deepseek-v3", "a|  |1|$b|é|$|é"),
        ("granite-docling", "getX|'|S| 1234|.|\n|/|a中か"),
    ],
)
def test_each_pre_tokenizer_splits_as_its_publisher_does(read, names, words):
    text = words.replace("|", "")
    for name in names.split():
        assert pieces(read([], substrings(text), pre=name), text) == words.split("|")


@pytest.mark.parametrize(("name", "expected"), [("gpt-4o", ["abc"]), ("dbrx", ["ab", "c"])])
def test_only_some_take_a_whole_word_that_no_merge_makes(read, name, expected):
    assert pieces(read([], [*"abc", "ab", "abc"], pre=name, merges=["a b"]), "abc") == expected


@pytest.mark.parametrize(
    ("name", "usually"),
    [
        *((name, True) for name in ("lfm2", "tekken", "deepseek-v3")),
        *((name, False) for name in ("pixtral", "gpt-4o", "glm4", "dbrx", "kimi-k2", "qwen35")),
    ],
)
def test_bos_is_the_familys_unless_the_file_says(read, name, usually):
    for stated, added in ((None, usually), (not usually, not usually)):
        checkpoint = read(["<s>"], ["a", "aa"], pre=name, bos_token_id=0, add_bos_token=stated)
        assert pieces(checkpoint, "a") == ["<s>"] * added + ["a"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", [" a"]),
        (" a", [" ", " a"]),
        ("[INST]a</s>a", ["[INST]", " a", "</s>", " a"]),
        ("[INST] a", ["[INST]", " a"]),
        ("[INST]  a", ["[INST]", " ", " a"]),
        ("a</s>\n", [" a", "</s>", " ", "\n"]),
        ("</s>[INST]", ["</s>", "[INST]"]),
    ],
)
def test_sentencepiece_puts_a_space_before_the_text_and_after_a_control_token(read, text, expected):
    vocabulary = ["</s>", "[INST]"], ["▁a", "▁", "a", "\n"]
    assert pieces(read(*vocabulary, model="llama"), text) == expected
    assert "".join(pieces(read(*vocabulary, model="llama", add_space_prefix=False), text)) == text


@pytest.mark.parametrize(("added", "text"), [("▁▁", "▁a"), ("▁ ", " a"), ("▁▁a", "▁a")])
def test_sentencepieces_first_space_is_no_part_of_an_added_token(read, added, text):
    assert pieces(read([added], ["▁a", "▁", "a"], USER_DEFINED, model="llama"), text) == [" ", " a"]


def test_a_control_token_spelled_in_a_message_gets_no_space(read):
    tokenizer = read(["</s>"], ["▁a", *"▁a</s>"], model="llama").tokenizer
    template = ChatTemplate("{{ messages[0].content }}</s>a", tokenizer)
    ids = template.encode([{"role": "user", "content": "</s>a"}])
    assert spelled(tokenizer, ids) == [*" </s>a", "</s>", " a"]


def test_phi3s_tokens_swallow_the_whitespace_after_them_and_then_comes_one_space(read):
    checkpoint = read(PHI3, ["▁a", "▁", "a", "\n"], model="llama")
    text = "<|user|>\na\n<|end|>\n<|assistant|>\n"
    assert pieces(checkpoint, text) == ["<|user|>", " a", "\n", "<|end|>", "<|assistant|>"]
    assert pieces(checkpoint, "<|endoftext|>\n") == ["<|endoftext|>", " ", "\n"]


@pytest.mark.parametrize(
    ("controls", "token", "expected"),
    [(PHI4, "<|im_end|>", "a{}a"), (PHI4_MINI, "<|end|>", "a\n{}a"), (HARMONY, "<|end|>", "a\n{}\na")],
)
def test_only_phis_tokens_swallow_whitespace(read, controls, token, expected):
    assert "".join(pieces(read(controls, ["a", "aa", "Ċ"]), f"a\n{token}\na")) == expected.format(token)


@pytest.mark.parametrize("stated", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma4_follows_its_merges_across_words_and_always_has_bos(read, stated):
    plain = ["ab", "b▁", "\n\n", *"ab▁\n", "<0xC3>", "<0xA9>"]
    merges = ["b ▁", "a b", "\n \n"]  # not in the order of the scores
    checkpoint = read(GEMMA4, plain, merges=merges, bos_token_id=2, add_bos_token=False, **stated)
    assert pieces(checkpoint, "ab ab\n\n<turn|>a") == ["<bos>", "a", "b ", "ab", "\n\n", "<turn|>", "a"]
    assert list(map(checkpoint.tokenizer.token_bytes, checkpoint.tokenizer.encode_bare("é"))) == [
        b"\xc3",
        b"\xa9",
    ]


def test_gemma4s_markup_is_control_though_the_converter_unmarks_it(read):
    tokenizer = read(GEMMA4, ["a", "aa"], USER_DEFINED, model="gemma4").tokenizer
    assert set(GEMMA4[3:]) <= set(tokenizer.controls)


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        (HARMONY, "<|endoftext|> <|return|> <|call|>"),
        (GEMMA4, "<eos> <turn|> <|tool_response>"),
        (PHI3, "<|endoftext|> <|assistant|> <|end|>"),
        (PHI4, "<|endoftext|> <|im_end|>"),
        (PHI4_MINI, "<|endoftext|> <|end|>"),
        (["[gMASK]", "<|user|>", "<|assistant|>", "<|observation|>"], "<|user|> <|observation|>"),
        (["<｜end▁of▁sentence｜>", "<｜User｜>"], "<｜end▁of▁sentence｜>"),
        (["[EOS]", "<|im_end|>", "<|im_middle|>"], "[EOS] <|im_end|>"),
        (["<|end_of_text|>", "<|end_of_role|>"], "<|end_of_text|>"),
        (["</s>", "<SPECIAL_10>", "<SPECIAL_11>", "<SPECIAL_12>"], "</s> <SPECIAL_11> <SPECIAL_12>"),
        (["</s>", "<|im_start|>", "<|im_end|>", "<SPECIAL_999>"], "</s> <|im_end|>"),
        (["</s>", "<|im_end|>"], "<|im_end|>"),  # as in Qwen, where </s> is HTML
    ],
)
def test_each_familys_turn_ends_are_known_though_the_file_names_none(read, controls, ends, kind):
    checkpoint = read(controls, ["a", "aa"], kind)
    assert spelled(checkpoint.tokenizer, sorted(checkpoint.end_tokens)) == ends.split()


def test_the_end_of_a_harmony_message_ends_no_answer_even_if_the_file_says_so(read):
    end = HARMONY.index("<|end|>")
    checkpoint = read(HARMONY, ["a", "aa"], eot_token_id=end)
    assert checkpoint.tokenizer.is_control(end)
    assert end not in checkpoint.end_tokens


def test_a_gemma4_merge_outside_the_vocabulary_is_refused(read):
    with pytest.raises(ForerunError, match="the merge 'a b' is not in its vocabulary"):
        read(GEMMA4, ["a", "b"], model="gemma4", merges=["a b"])
