"""Models whose tokenizers, between them, have every step and flag that forerun builds or reads."""

import json
from pathlib import Path

import tiny
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from forerun.load.gguf_vocabulary import PRE_TOKENIZERS

CONVERTED = Path(__file__).parents[1] / "converted/encoders"
_MERGES = [("▁", "a"), ("a", "a"), ("▁", "▁"), ("h", "e"), ("t", "he"), ("▁", "the")]
_PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{x:02X}>" for x in range(256)), *map("".join, _MERGES), *"▁athe"]


def write_all(root):
    folder = tiny.write_folder(root / "tiny")
    pieces = {
        "model": "llama",
        "tokens": _PIECES,
        "scores": [-float(n) for n in range(len(_PIECES))],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * (len(_PIECES) - 259),
        "add_bos_token": True,
    }
    stated = [{"pre": name} for name in {rules: name for name, rules in PRE_TOKENIZERS.items()}.values()]
    stated += [pieces, pieces | {"add_space_prefix": False, "add_eos_token": True}]
    paths = [CONVERTED / f"{name}.gguf" for name in ("bert", "roberta", "xlm-roberta")]
    for n, values in enumerate(stated):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
        paths.append(tiny.write_gguf(folder, root / f"{n}-{values.get('pre')}.gguf", metadata=metadata))
    for build in (_flagged, _prepending, _metaspace):
        paths.append(tiny.write_folder(root / build.__name__, vocab_size=300))
        (paths[-1] / "tokenizer.json").write_text(build(), encoding="utf-8")
    return [str(path) for path in paths]


def _flagged():
    tokenizer = tiny.build_tokenizer()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_special_tokens([AddedToken("<|im_end|>", normalized=True, lstrip=True, rstrip=True)])
    tokenizer.add_tokens([AddedToken("word", single_word=True), "<think>", "<｜User｜>", "<gap>"])
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=40)
    return tokenizer.to_str()


def _sentencepiece():
    model = models.BPE({x: n for n, x in enumerate(_PIECES)}, _MERGES, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(_PIECES[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return tokenizer


def _prepending():
    """As Llama 2's."""
    tokenizer = _sentencepiece()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_tokens(["<think>"])
    return tokenizer.to_str()


def _metaspace():
    """As Mistral's, and with an added token whose stated id leaves a gap."""
    tokenizer = _sentencepiece()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(["<gap>"])
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"][-1]["id"] += 5
    return json.dumps(saved)
