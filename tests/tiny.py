"""Tiny seeded Llama checkpoints, as a folder that transformers loads too, or as a GGUF file."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
EOS = 2
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Ġ is a space and Ċ a newline. The last merge is a whole "é"; other characters past ASCII stay in bytes.
_MERGES = "Ġ+t h+e Ġt+he i+n e+r a+n Ġ+a o+n r+e s+t u+s us+er l+l he+ll hell+o Ġ+Ġ Ċ+Ċ <+| |+> Ã+©"
MERGES = [tuple(merge.split("+")) for merge in _MERGES.split()]
TOKENS = [*CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
VOCAB_SIZE = len(TOKENS)  # 279, which fills no vector evenly

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}


def write_folder(path, *, seed=0, dtype="bf16", shards=1, generation_config=None, edit=None, **overrides):
    """Write a checkpoint. `overrides` go into config.json; `edit` may alter the dict of tensors in place."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    config = CONFIG | overrides
    tensors = random_tensors(config, seed)
    if edit:
        edit(tensors)

    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    if shards == 1:
        files = ["model.safetensors"]
    homes = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        write_safetensors(
            path / file, {name: tensors[name] for name in tensors if homes[name] == file}, dtype
        )

    documents = {
        "config.json": config,
        "generation_config.json": generation_config,
        "model.safetensors.index.json": {"metadata": {}, "weight_map": homes} if shards > 1 else None,
    }
    for name, document in documents.items():
        if document is not None:
            (path / name).write_text(json.dumps(document), encoding="utf-8")
    write_tokenizer(path)
    return path


def renumbered(folder, path):
    """A copy of a checkpoint whose tokenizer is another: it has swapped two letters' ids."""
    file = Path(shutil.copytree(folder, path, dirs_exist_ok=True), "tokenizer.json")
    saved = json.loads(file.read_text(encoding="utf-8"))
    ids = saved["model"]["vocab"]
    ids["q"], ids["z"] = ids["z"], ids["q"]
    file.write_text(json.dumps(saved), encoding="utf-8")
    return path


def write_tokenizer(folder):
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": CONTROLS[1],
        "eos_token": CONTROLS[EOS],
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    build_tokenizer().save(str(folder / "tokenizer.json"))


def build_tokenizer():
    tokenizer = tokenizers.Tokenizer(models.BPE({text: n for n, text in enumerate(TOKENS)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    return tokenizer


def random_tensors(config, seed):
    rng = np.random.default_rng(seed)
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads, kv_heads, head_dim = _heads(config)

    def matrix(outputs, inputs, gain=1.0):
        return (rng.standard_normal((outputs, inputs)) * gain / math.sqrt(inputs)).astype(np.float32)

    def norm():
        return rng.uniform(0.5, 1.5, hidden).astype(np.float32)

    tensors = {"model.embed_tokens.weight": matrix(vocabulary, hidden, 2.4)}
    for layer in range(config["num_hidden_layers"]):
        parts = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(heads * head_dim, hidden, 1.2),
            "self_attn.k_proj": matrix(kv_heads * head_dim, hidden, 1.2),
            "self_attn.v_proj": matrix(kv_heads * head_dim, hidden),
            "self_attn.o_proj": matrix(hidden, heads * head_dim, 0.4),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(inner, hidden),
            "mlp.up_proj": matrix(inner, hidden),
            "mlp.down_proj": matrix(hidden, inner, 0.4),
        }
        tensors |= {f"model.layers.{layer}.{name}.weight": value for name, value in parts.items()}
    # With one sign throughout, a tied head would favour the very token that came in.
    tensors["model.norm.weight"] = norm() * rng.permutation(np.resize(np.float32([1, -1]), hidden))
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = matrix(vocabulary, hidden, 2.4)
    return tensors


def write_safetensors(path, tensors, dtype="bf16"):
    """Floats are stored as `dtype`, bytes as U8, and other integers as I64."""
    table, chunks, offset = {"__metadata__": {"format": "pt"}}, [], 0
    for name, value in tensors.items():
        kind = dtype.upper() if value.dtype.kind == "f" else "U8" if value.dtype == np.uint8 else "I64"
        if kind == "BF16":
            bits = np.ascontiguousarray(value, "<f4").view("<u4")
            data = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").tobytes()
        else:
            data = value.astype({"F16": "<f2", "F32": "<f4", "I64": "<i8", "U8": "u1"}[kind]).tobytes()
        table[name] = {"dtype": kind, "shape": value.shape, "data_offsets": [offset, offset + len(data)]}
        chunks.append(data)
        offset += len(data)
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    Path(path).write_bytes(len(header).to_bytes(8, "little") + header + b"".join(chunks))


def read_tensors(folder):
    """Every tensor of a folder as float32, read without the code under test."""
    for file in sorted(Path(folder).glob("*.safetensors")):
        with file.open("rb") as stream:
            start = 8 + int.from_bytes(stream.read(8), "little")
            table = json.loads(stream.read(start - 8))
            table.pop("__metadata__", None)
            for name, entry in table.items():
                first, last = entry["data_offsets"]
                stream.seek(start + first)
                stored = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I64": "<i8"}[entry["dtype"]]
                values = np.frombuffer(stream.read(last - first), stored)
                if entry["dtype"] == "BF16":
                    values = (values.astype("<u4") << 16).view("<f4")
                yield name, values.astype(np.float32).reshape(entry["shape"])


def write_gguf(folder, path, type="Q8_0", *, architecture="llama", metadata=None, extra=None, parts=1):
    """Convert a folder, and return the file (the first, if there are several `parts`).

    `metadata` replaces keys, or removes those set to None. `extra` adds F32 tensors under GGUF names.
    """
    import gguf

    folder, path = Path(folder), Path(path)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    values, rope_tensors = _model_metadata(config)
    values = {f"{architecture}.{key}": value for key, value in values.items()}
    values |= tokenizer_metadata(folder, config) | (metadata or {})

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = _heads(config)[2]
    pairs = np.arange(head_dim).reshape(2, -1).T.ravel()  # row i of each half, side by side
    tensors = []
    for name, value in read_tensors(folder):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            value = value.reshape(-1, head_dim, value.shape[1])[:, pairs].reshape(value.shape)
        kind = "F32" if value.ndim == 1 else "Q8_0" if type == "Q4_0" and "embed_tokens" in name else type
        kind = gguf.GGMLQuantizationType[kind]
        tensors.append((names.get_name(name, (".weight", ".bias")) or name, gguf.quantize(value, kind), kind))
    tensors += [(name, value, None) for name, value in (rope_tensors | (extra or {})).items()]

    each = math.ceil(len(tensors) / parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=each)
    add_metadata(writer, values)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def add_metadata(writer, values):
    import gguf

    for key, value in values.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            unsigned = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if unsigned else kind)


def _heads(config):
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    return heads, config.get("num_key_value_heads") or heads, head_dim


def _model_metadata(config):
    """The keys under the architecture's name, and the tensor that carries llama3 rope, if any."""
    heads, kv_heads, head_dim = _heads(config)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = float(rope.get("rope_theta") or config["rope_theta"])
    values = {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.dimension_count": head_dim,
        "rope.freq_base": theta,
    }
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "llama3":
        frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return values, {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}
    if kind != "default":
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    return values, {}


def tokenizer_metadata(folder, config):
    saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    ids = saved["model"]["vocab"] | {token["content"]: token["id"] for token in saved["added_tokens"]}
    added = {token["id"]: 3 if token["special"] else 4 for token in saved["added_tokens"]}
    padding = range(len(ids), config["vocab_size"])
    merges = saved["model"]["merges"]
    values = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": sorted(ids, key=ids.get) + [f"[PAD{token}]" for token in padding],
        "token_type": [added.get(token, 1) for token in range(len(ids))] + [5] * len(padding),
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "bos_token_id": ids.get(settings.get("bos_token")),
        "eos_token_id": ids.get(settings.get("eos_token")),
        "add_bos_token": False,
    }
    values = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return values | {"tokenizer.chat_template": settings.get("chat_template")}
