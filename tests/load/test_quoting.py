import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from forerun.load.tokenizer import Tokenizer


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("tag", ["<tool_call>", "[TOOL_CALLS]", "[/THINK]"])
def test_a_tag_that_is_an_ordinary_token_is_spelt_out_in_quoted_text(tag, normalized):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_tokens([tokenizers.AddedToken(x, normalized=normalized) for x in ("<other>", "[OTHER]", tag)])
    token, text = backend.token_to_id(tag), f"a[0] <b> {tag}."
    tokenizer = Tokenizer(backend, {}, "a test")
    assert token in tokenizer.encode(text)
    ids = tokenizer.encode_quoted(tokenizer.quote(text, tags=True))
    assert token not in ids
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == text


@pytest.mark.parametrize("text", ["<s>a", "a<s>", "\u2e0e<s>", "\u2e0e\ua000"])
def test_quoted_text_gets_sentencepieces_first_space_as_any_other(text):
    def build():
        backend = tokenizers.Tokenizer(models.BPE({x: n for n, x in enumerate("▁<s>a\u2e0e\ua000")}, []))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace()
        return backend

    backend = build()
    backend.add_special_tokens(["<s>"])
    tokenizer = Tokenizer(backend, {}, "a test")
    assert tokenizer.encode_quoted(tokenizer.quote(text)) == build().encode(text).ids
