"""The two kinds of tokenizer that only encoders have, from a GGUF file's metadata."""

import base64

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from forerun.errors import ForerunError
from forerun.load.gguf_file import Metadata
from forerun.load.tokenizer import SPACE_MARK
from forerun.load.tokenizer_library import Step, assemble, reported

_CHARSMAP = "tokenizer.ggml.precompiled_charsmap"


def word_pieces(tokens: list[str], controls: list[bool]) -> list[str]:
    """The converter marks the pieces that start a word, where WordPiece marks those that go on with one."""

    def spelled(text: str, control: bool) -> str:
        if text.startswith(SPACE_MARK) and len(text) > 1:
            return text[1:]
        return text if control or (text[:1], text[-1:]) == ("[", "]") else f"##{text}"

    return list(map(spelled, tokens, controls))


def word_piece_tokenizer(
    metadata: Metadata, vocabulary: dict[str, int], unknown: str
) -> tokenizers.Tokenizer:
    """Older files do not say whether text is lowercased. It is, if the vocabulary has no capital."""
    lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", bool)
    backend = tokenizers.Tokenizer(
        models.WordPiece(vocabulary, unk_token=unknown, max_input_chars_per_word=100)
    )
    backend.normalizer = normalizers.BertNormalizer(
        lowercase="A" not in vocabulary if lowercase is None else lowercase,
        strip_accents=metadata.get("tokenizer.ggml.normalizer.strip_accents", bool),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def unigram_tokenizer(metadata: Metadata, tokens: list[str], unknown: int | None) -> tokenizers.Tokenizer:
    """SentencePiece's unigram model, after the normalization rules that the file holds."""
    scores = metadata.list_of("tokenizer.ggml.scores", float)
    if len(scores) != len(tokens):
        raise ForerunError(f"{metadata.path} has {len(tokens)} tokens but {len(scores)} scores")
    # An unknown character scores less than the worst piece, which must not be one of the converter's fillers.
    pieces = [(text, 0.0 if score <= -10000 else score) for text, score in zip(tokens, scores, strict=True)]
    # XLM-RoBERTa's tokenizer splits at any run of white space, whatever remove_extra_whitespaces says.
    spaced = metadata.get("tokenizer.ggml.add_space_prefix", bool) is not False
    scheme = "always" if spaced else "never"
    metaspace: Step = {
        "type": "Metaspace",
        "replacement": SPACE_MARK,
        "prepend_scheme": scheme,
        "split": True,
    }
    words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]}
    model = models.Unigram(pieces, unknown, False)
    backend = assemble(model, pre_tokenizer=words if spaced else metaspace, decoder=metaspace)
    if stated := metadata.get(_CHARSMAP, list):
        with reported(f"{metadata.path} is damaged: its {_CHARSMAP}"):
            # Ollama's converter has written it as the letters of its base64.
            rules = (
                base64.b64decode("".join(stated))
                if type(stated[0]) is str
                else bytes(x & 255 for x in stated)
            )
            backend.normalizer = normalizers.Precompiled(rules)
    return backend
