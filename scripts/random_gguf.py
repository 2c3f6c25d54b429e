"""Writes a GGUF file of seeded random weights in a real model's shape, for `forerun bench` to time.

    python scripts/random_gguf.py bonsai-2-27b PQ2_0 bonsai.gguf

Its text is nonsense, and its MTP head is never right. It is written at the speed of the disk.
"""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice, product
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from real_shapes import SHAPES, Shape, model_keys, tensors
from tokenizers import pre_tokenizers


class Type(NamedTuple):
    number: int
    block: int  # weights
    size: int  # bytes
    codes: Sequence[int]  # the bytes that it draws from
    spread: float  # of the integers
    scale: int = 0  # the byte at which a block's scale starts


_TRITS = [a | b << 2 | c << 4 | d << 6 for a, b, c, d in product(range(3), repeat=4)]
TYPES = {
    "PQ2_0": Type(142, 128, 34, _TRITS, math.sqrt(2 / 3)),
    "TQ2_0": Type(35, 256, 66, _TRITS, math.sqrt(2 / 3), 64),
    "Q4_0": Type(2, 32, 18, [a | b << 4 for a, b in product(range(1, 16), repeat=2)], 4.32),
    "Q8_0": Type(8, 32, 34, [x for x in range(256) if x != 128], 73.6),
    "Q4_K": Type(12, 256, 144, range(256), 15 * 4.61),
    "Q6_K": Type(14, 256, 210, range(256), 4 * 18.5, 208),
    "MXFP4": Type(39, 32, 17, range(256), 5.85),
}
MIXES = ("Q4_K_M", "MXFP4_MOE")
_POOL = 262_139  # blocks; a prime above any count of rows, so that no two rows are the same
_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def type_of(name: str, wanted: str, layers: int) -> Type:
    """A mix gives tensors the types that llama.cpp's quantizer does."""
    if wanted == "MXFP4_MOE":
        return TYPES["MXFP4" if "_exps" in name else "Q8_0"]
    if wanted != "Q4_K_M":
        return TYPES[wanted]
    if not name.startswith("blk."):
        return TYPES["Q4_K" if "proj" in name else "Q6_K"]
    layer, eighth = int(name.split(".")[1]), layers // 8
    favoured = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
    return TYPES[
        "Q6_K" if favoured and any(x in name for x in ("attn_v", "attn_qkv", "ffn_down")) else "Q4_K"
    ]


def metadata(shape: Shape, matrices: dict[str, tuple[int, ...]], rng: np.random.Generator) -> dict[str, Any]:
    sections = {shape.architecture: model_keys(shape), "tokenizer.ggml": _tokenizer(shape.vocabulary)}
    if shape.hadamard:
        widths = sorted({sizes[-1] for sizes in matrices.values()})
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


def write(shape: Shape, kind: str, table_kind: str, path: str, seed: int) -> None:
    rng = np.random.default_rng(seed)
    listed = dict(tensors(shape, rng))
    matrices = {name: tensor for name, tensor in listed.items() if isinstance(tensor, tuple)}
    kinds = {x: type_of(x, kind if x.startswith("blk.") else table_kind, shape.layers) for x in matrices}
    writer: Any = gguf.GGUFWriter(path, shape.architecture)
    for key, value in metadata(shape, matrices, rng).items():
        writer.add_key_value(
            key,
            value,
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value),
        )
    for name, tensor in listed.items():
        if isinstance(tensor, tuple):
            size = math.prod(tensor) // kinds[name].block * kinds[name].size
            writer.add_tensor_info(name, tensor, np.dtype("f4"), size, kinds[name].number)
        else:
            writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), 4 * tensor.size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    pools = {x.number: _pool(x, rng) for x in {x.number: x for x in kinds.values()}.values()}
    with open(path, "ab") as file:
        for name, tensor in listed.items():
            file.write(bytes(-file.tell() % 32))
            if isinstance(tensor, tuple):
                _tile(file, tensor, kinds[name], pools[kinds[name].number], int(rng.integers(_POOL)))
            else:
                file.write(tensor.astype("<f4").tobytes())
        file.write(bytes(-file.tell() % 32))


def _pool(kind: Type, rng: np.random.Generator) -> NDArray[np.uint8]:
    pool = rng.choice(np.array(kind.codes, np.uint8), (_POOL, kind.size))
    if kind is TYPES["Q4_K"]:
        pool[:, 4:16] = [0x0F] * 8 + [0xFF] * 4  # every group's scale and minimum is 15
    if kind is TYPES["Q6_K"]:
        pool[:, 192:208] = rng.choice([4, 256 - 4], (_POOL, 16))
    return pool


def _tile(file: BinaryIO, shape: tuple[int, ...], kind: Type, pool: NDArray[np.uint8], start: int) -> None:
    """Outputs come out about as large as inputs."""
    scale = 1 / (kind.spread * math.sqrt(shape[-1]))
    if kind is TYPES["MXFP4"]:
        pool[:, 0] = 128 + round(math.log2(scale))
    else:
        pool.view("<f2")[:, kind.scale // 2] = scale
    if kind is TYPES["Q4_K"]:
        pool.view("<f2")[:, 1] = 7.5 * scale
    left = math.prod(shape) // kind.block
    while left:
        piece = pool[start : start + left]
        file.write(piece.data)
        start, left = 0, left - len(piece)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("type", choices=[*TYPES, *MIXES])
    parser.add_argument("path")
    parser.add_argument(
        "--table-type", choices=TYPES, help="of the embedding and the head; by default the same"
    )
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    shape = replace(SHAPES[given.shape], layers=given.layers or SHAPES[given.shape].layers)
    write(shape, given.type, given.table_type or given.type, given.path, given.seed)


if __name__ == "__main__":
    main()
