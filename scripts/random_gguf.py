"""Writes a GGUF file of seeded random weights in a real model's shape, for `forerun bench` to time.

    python scripts/random_gguf.py bonsai-2-27b PQ2_0 bonsai.gguf

Its text is nonsense, and its MTP head is never right. It is written at the speed of the disk.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice, product
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers import pre_tokenizers


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    tied: bool
    key_heads: int = 0  # of DeltaNet; a hybrid also has an MTP head
    value_heads: int = 0
    hadamard: int = 0  # the size of a block


SHAPES = {
    "bitnet-2b": Shape("bitnet-b1.58", 30, 2560, 6912, 20, 5, 128, 128256, 4096, True),
    "qwen3.5-2b": Shape("qwen35", 24, 2048, 6144, 8, 2, 256, 248320, 262144, True, 16, 16),
    "bonsai-2-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, 262144, False, 16, 48, 1024),
    "small": Shape("qwen35", 4, 256, 512, 2, 1, 256, 1024, 4096, False, 1, 2, 256),
}


class Type(NamedTuple):
    number: int
    block: int  # weights
    codes: list[int]  # the bytes that it draws from
    size: int  # of a block's codes
    spread: float  # of the integers
    scale_first: bool = True


_TRITS = [a | b << 2 | c << 4 | d << 6 for a, b, c, d in product(range(3), repeat=4)]
TYPES = {
    "PQ2_0": Type(142, 128, _TRITS, 32, math.sqrt(2 / 3)),
    "TQ2_0": Type(35, 256, _TRITS, 64, math.sqrt(2 / 3), scale_first=False),
    "Q4_0": Type(2, 32, [a | b << 4 for a, b in product(range(1, 16), repeat=2)], 16, 4.32),
    "Q8_0": Type(8, 32, [x for x in range(256) if x != 128], 32, 73.6),
}
_POOL = 262_139  # blocks; a prime above any count of rows, so that no two rows are the same
_STATE, _TAPS = 128, 4
_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Tensor = tuple[int, int] | NDArray[np.floating]  # the shape of a quantized matrix, or values to keep in f32


def tensors(shape: Shape, rng: np.random.Generator) -> Iterator[tuple[str, Tensor]]:
    width, hybrid = shape.width, bool(shape.key_heads)
    yield "token_embd.weight", (shape.vocabulary, width)
    # With one sign throughout, a tied head would favour the very token that came in.
    yield "output_norm.weight", rng.choice([-2.0, 2.0], width)
    if not shape.tied:
        yield "output.weight", (shape.vocabulary, width)
    for layer in range(shape.layers + hybrid):
        recurrent = hybrid and layer < shape.layers and layer % 4 < 3
        own = _delta_net(shape, rng) if recurrent else _attention(shape)
        own |= {"attn_norm": np.ones(width), "post_attention_norm" if hybrid else "ffn_norm": np.ones(width)}
        own |= {
            "ffn_gate": (shape.inner, width),
            "ffn_up": (shape.inner, width),
            "ffn_down": (width, shape.inner),
        }
        if not hybrid:
            own |= {"attn_sub_norm": np.ones(width), "ffn_sub_norm": np.ones(shape.inner)}
        if layer == shape.layers:
            own |= {f"nextn.{name}": np.ones(width) for name in ("enorm", "hnorm", "shared_head_norm")}
            own["nextn.eh_proj"] = (width, 2 * width)
        for name, tensor in own.items():
            yield f"blk.{layer}.{name}" + ("" if name in ("ssm_a", "ssm_dt.bias") else ".weight"), tensor


def _attention(shape: Shape) -> dict[str, Tensor]:
    width, size, gated = shape.width, shape.head_size, bool(shape.key_heads)
    own: dict[str, Tensor] = {"attn_q": ((1 + gated) * shape.heads * size, width)}
    own |= {f"attn_{x}": (shape.kv_heads * size, width) for x in "kv"}
    own |= {f"attn_{x}_norm": np.ones(size) for x in "qk" if gated}
    return own | {"attn_output": (width, shape.heads * size)}


def _delta_net(shape: Shape, rng: np.random.Generator) -> dict[str, Tensor]:
    width, heads = shape.width, shape.value_heads
    channels = (2 * shape.key_heads + heads) * _STATE
    return {
        "attn_qkv": (channels, width),
        "attn_gate": (heads * _STATE, width),
        "ssm_alpha": rng.normal(0, width**-0.5, (heads, width)),
        "ssm_beta": rng.normal(0, width**-0.5, (heads, width)),
        "ssm_conv1d": rng.normal(0, 0.5, (channels, _TAPS)),
        "ssm_a": -rng.uniform(0.01, 1, heads),
        "ssm_dt.bias": rng.normal(0, 1, heads),
        "ssm_norm": np.ones(_STATE),
        "ssm_out": (width, heads * _STATE),
    }


def metadata(shape: Shape, matrices: dict[str, tuple[int, int]], rng: np.random.Generator) -> dict[str, Any]:
    model: dict[str, Any] = {
        "block_count": shape.layers + bool(shape.key_heads),
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7 if shape.key_heads else 5e5,
    }
    if shape.key_heads:
        model |= {"nextn_predict_layers": 1, "full_attention_interval": 4, "ssm.conv_kernel": _TAPS}
        model |= {"ssm.group_count": shape.key_heads, "ssm.time_step_rank": shape.value_heads}
        model |= {"ssm.state_size": _STATE, "ssm.inner_size": shape.value_heads * _STATE}
        model |= {"rope.dimension_count": shape.head_size // 4, "rope.dimension_sections": [11, 11, 10, 0]}
    sections = {shape.architecture: model, "tokenizer.ggml": _tokenizer(shape.vocabulary)}
    if shape.hadamard:
        widths = sorted({columns for _, columns in matrices.values()})
        sections["prism.hadamard"] = {
            "version": 1,
            "block_size": shape.hadamard,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "sign_mode": "explicit",
            "sign_widths": widths,
            "sign_values": rng.choice([-1, 1], sum(widths)).tolist(),
            "weight_names": [name for name in matrices if name != "token_embd.weight"],
            "inverse_weight_names": ["token_embd.weight"],
            "gdn_v_grouped": True,
        }
    values = {f"{prefix}.{key}": value for prefix, own in sections.items() for key, value in own.items()}
    return values | {"general.name": "random weights", "tokenizer.chat_template": _TEMPLATE}


def _tokenizer(size: int) -> dict[str, Any]:
    """Bytes, then every run of letters from the shortest. Prose takes about a token for 2 bytes."""
    letters = "Ġetaoinshrdlcumwfgypbvkjxqz"
    first = [*_CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    runs = (run for length in count(2) for run in product(letters, *[letters[1:]] * (length - 1)))
    words = ["".join(run) for run in islice(runs, size - len(first))]
    return {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": first + words,
        "token_type": [3] * len(_CONTROLS) + [1] * (size - len(_CONTROLS)),
        "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "bos_token_id": 0,
        "eos_token_id": 2,
        "add_bos_token": False,
    }


def write(shape: Shape, kind: Type, table_kind: Type, path: str, seed: int) -> None:
    rng = np.random.default_rng(seed)
    listed = dict(tensors(shape, rng))
    matrices = {name: tensor for name, tensor in listed.items() if isinstance(tensor, tuple)}
    kinds = {name: kind if name.startswith("blk.") else table_kind for name in matrices}
    writer: Any = gguf.GGUFWriter(path, shape.architecture)
    for key, value in metadata(shape, matrices, rng).items():
        writer.add_key_value(
            key,
            value,
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value),
        )
    for name, tensor in listed.items():
        if isinstance(tensor, tuple):
            size = math.prod(tensor) // kinds[name].block * (kinds[name].size + 2)
            writer.add_tensor_info(name, tensor, np.dtype("f4"), size, kinds[name].number)
        else:
            writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), 4 * tensor.size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    pools = {
        x.number: rng.choice(np.array(x.codes, np.uint8), (_POOL, x.size + 2)) for x in (kind, table_kind)
    }
    with open(path, "ab") as file:
        for name, tensor in listed.items():
            file.write(bytes(-file.tell() % 32))
            if isinstance(tensor, tuple):
                _tile(file, tensor, kinds[name], pools[kinds[name].number], int(rng.integers(_POOL)))
            else:
                file.write(tensor.astype("<f4").tobytes())
        file.write(bytes(-file.tell() % 32))


def _tile(file: BinaryIO, shape: tuple[int, int], kind: Type, pool: NDArray[np.uint8], start: int) -> None:
    """Outputs come out about as large as inputs."""
    pool.view("<f2")[:, 0 if kind.scale_first else -1] = 1 / (kind.spread * math.sqrt(shape[1]))
    left = math.prod(shape) // kind.block
    while left:
        piece = pool[start : start + left]
        file.write(piece.data)
        start, left = 0, left - len(piece)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("type", choices=TYPES)
    parser.add_argument("path")
    parser.add_argument(
        "--table-type", choices=TYPES, help="of the embedding and the head; by default the same"
    )
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    shape = replace(SHAPES[given.shape], layers=given.layers or SHAPES[given.shape].layers)
    write(shape, TYPES[given.type], TYPES[given.table_type or given.type], given.path, given.seed)


if __name__ == "__main__":
    main()
