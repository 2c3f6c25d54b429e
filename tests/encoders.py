"""Tiny embedding models and rerankers, made by transformers' own classes. Every weight is seeded noise."""

import json
import string
import zlib
from pathlib import Path

import numpy as np
import tiny
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

TEXTS = [
    "hello",
    "The cat sat on the mat, and then it slept.",
    "  Café Ünï 12 <b>  two\tspaces\n",
    "the rain in spain stays mainly in the plain; " * 3,  # past a page, and past EmbeddingGemma's window
]
QUERY = "Where is the cat?"
# As Qwen3-Reranker's model card has it.
_QWEN_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
)
_QWEN_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 640,
}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0, "tie_word_embeddings": True}
FAMILIES = {
    "bert": {},
    "roberta": {"pad_token_id": 1, "type_vocab_size": 1},
    "xlm-roberta": {"pad_token_id": 1, "type_vocab_size": 1},
    "nomic_bert": {},
    "qwen3": _DECODER,
    "gemma3_text": _DECODER
    | {
        "num_hidden_layers": 6,  # the last is its first global one
        "sliding_window": 16,
        "query_pre_attn_scalar": 32,
        "use_bidirectional_attention": True,
    },
}
_WORDS = ["the", "cat", "in", "on", "and", "hello", "ain", "at"]
_LETTERS = string.ascii_lowercase + string.digits + string.punctuation
_ROBERTA_MARKS = ["<s>", "<pad>", "</s>", "<unk>"]


def write(family, path, auto="AutoModel", **overrides):
    """A folder as transformers saves it. `auto` names the class of transformers that makes the model."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    tokenizer, settings = _TOKENIZERS[family]()
    stated = _SIZES | FAMILIES[family] | {"vocab_size": tokenizer.get_vocab_size()} | overrides
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(family, **stated))
    for name, parameter in model.named_parameters():
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(parameter.shape)
        gain = "norm" in name.lower() and name.endswith("weight") and family != "gemma3_text"
        values = noise / np.sqrt(noise.shape[1]) if noise.ndim > 1 else gain + 0.2 * noise
        parameter.data.copy_(torch.from_numpy(values).bfloat16())
    model.save_pretrained(path)
    tokenizer.save(str(Path(path, "tokenizer.json")))
    return save(path, {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"} | settings})


def declare(folder, pooling, *later, transformer=None, **settings):
    """Adds sentence-transformers' files in their older layout. A later module is a name or a config."""
    width = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))["hidden_size"]
    files, kinds = (
        {"1_Pooling/config.json": {"word_embedding_dimension": width} | pooling},
        ["Transformer", "Pooling"],
    )
    for number, module in enumerate(later, 2):
        kinds.append(module if isinstance(module, str) else "Dense")
        if kinds[-1] == "Dense":
            files[f"{number}_Dense/config.json"] = module
            shape, rng = (module["out_features"], module["in_features"]), np.random.default_rng(number)
            tensors = {"linear.weight": rng.standard_normal(shape) / 8}
            tensors |= {"linear.bias": rng.standard_normal(shape[0]) / 8} if module["bias"] else {}
            Path(folder, f"{number}_Dense").mkdir()
            tiny.write_safetensors(Path(folder, f"{number}_Dense/model.safetensors"), tensors, "f32")
    files["modules.json"] = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{x}" if i else "",
            "type": f"sentence_transformers.models.{x}",
        }
        for i, x in enumerate(kinds)
    ]
    files["sentence_bert_config.json"] = transformer or {"max_seq_length": 380}
    return save(folder, files | {"config_sentence_transformers.json": settings})


def qwen_scores(folder, context=10**6, auto="AutoModelForCausalLM"):
    """The score and the count of tokens for each of TEXTS, by the steps that the model card gives."""
    import torch
    import transformers

    model, tokenizer = (getattr(transformers, x).from_pretrained(folder) for x in (auto, "AutoTokenizer"))
    start, end = (tokenizer.encode(x, add_special_tokens=False) for x in (_QWEN_START, _QWEN_END))
    scores, counts = [], []
    for text in TEXTS:
        pair = tokenizer.encode(f"<Query>: {QUERY}\n<Document>: {text}", add_special_tokens=False)
        tokens = (start + pair)[: context - len(end)] + end
        logits = model(torch.tensor([tokens])).logits[0]
        answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
        scores.append((logits[-1, answers].softmax(0)[0] if logits.ndim > 1 else logits.sigmoid()).item())
        counts.append(len(tokens))
    return scores, counts


def dense(inputs, outputs, activation="linear.Identity", bias=False):
    sizes = {"in_features": inputs, "out_features": outputs}
    return sizes | {"bias": bias, "activation_function": f"torch.nn.modules.{activation}"}


def save(folder, files):
    for name, value in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text(json.dumps(value), encoding="utf-8")
    return Path(folder)


def amend(folder, name="config.json", **changes):
    return save(folder, {name: json.loads(Path(folder, name).read_text(encoding="utf-8")) | changes})


def _word_piece():
    marks, pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], [*_LETTERS, *_WORDS]
    tokens = [*marks, *pieces, *(f"##{piece}" for piece in pieces)]
    tokenizer = tokenizers.Tokenizer(
        models.WordPiece({x: i for i, x in enumerate(tokens)}, unk_token="[UNK]")
    )
    tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(marks)
    return tokenizer, {"tokenizer_class": "BertTokenizer"}


def _unigram():
    pieces = [*_LETTERS, "▁", *_WORDS, *(f"▁{word}" for word in _WORDS)]
    scored = [(x, 0.0) for x in _ROBERTA_MARKS] + [(x, -3 - i / 50) for i, x in enumerate(pieces)]
    tokenizer = tokenizers.Tokenizer(models.Unigram(scored, 3, False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    tokenizer.decoder = decoders.Metaspace()
    return _as_roberta(tokenizer)


def _roberta():
    tokens = [*_ROBERTA_MARKS, *tiny.TOKENS[3:]]
    tokenizer = tokenizers.Tokenizer(models.BPE({x: i for i, x in enumerate(tokens)}, tiny.MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _as_roberta(tokenizer)


def _as_roberta(tokenizer):
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(_ROBERTA_MARKS)
    return tokenizer, dict(
        zip(("bos_token", "pad_token", "eos_token", "unk_token"), _ROBERTA_MARKS, strict=True)
    )


def _byte_level():
    """It ends a text as Qwen3-Embedding's does, and has a reranker's two answers."""
    merges = [*tiny.MERGES, ("e", "s"), ("y", "es"), ("n", "o"), ("?", "Ċ")]
    tokens = [*tiny.CONTROLS, *tiny.TOKENS[3:], "es", "yes", "no", "?Ċ"]
    tokenizer = tokenizers.Tokenizer(models.BPE({x: i for i, x in enumerate(tokens)}, merges))
    words = tokenizers.Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s+(?!\S)|\s+")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder, end = decoders.ByteLevel(), tiny.CONTROLS[0]
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, 0)])
    tokenizer.add_special_tokens(tiny.CONTROLS)
    return tokenizer, {"pad_token": end, "eos_token": end}


_TOKENIZERS = {
    "bert": _word_piece,
    "roberta": _roberta,
    "xlm-roberta": _unigram,
    "nomic_bert": _word_piece,
    "qwen3": _byte_level,
    "gemma3_text": _roberta,
}
