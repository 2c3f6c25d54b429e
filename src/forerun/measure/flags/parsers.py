"""Reads the benchmarks' lists, depths and shapes from the text of their flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError
from forerun.options import Spec


@dataclass(frozen=True)
class Heads:
    kv_heads: int
    head_size: int
    group: int  # query heads to a KV head

    def __str__(self) -> str:
        return f"{self.kv_heads}x{self.head_size}x{self.group}"


def listed(values: Sequence[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


def one_depth(texts: Sequence[str] | None) -> int | None:
    if len(depths := parse_depths(texts)) > 1:
        raise ForerunError("a model is measured at one depth; give one")
    return depths[0] if depths else None


def parse_depths(texts: Sequence[str] | None) -> list[int]:
    return sorted(set(map(_depth, listed(texts))))


def _depth(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,8})([kK]?)", text)
    depth = int(found[1]) * (1024 if found[2] else 1) if found else 0
    if not 8 <= depth <= 1 << 24:
        raise ForerunError(f"depth must be a count from 8 to 16384K, such as 7000 or 16K, not {text!r}")
    return depth


def parse_heads(text: str) -> Heads:
    found = re.fullmatch(r"([1-9][0-9]{0,2})x([1-9][0-9]{1,2})(?:x([1-9][0-9]?))?", text)
    if not found or int(found[2]) % 16 or int(found[2]) > 512:
        raise ForerunError(
            "a shape is KV heads, head size (a multiple of 16, up to 512) and query heads to a KV head, "
            f"such as 8x128x4, not {text!r}"
        )
    return Heads(int(found[1]), int(found[2]), int(found[3] or 1))


def parse_numbers(name: str, texts: Sequence[str], spec: Spec) -> list[Any]:
    try:
        return sorted({spec.check(name, spec.kind(text)) for text in listed(texts)})
    except ValueError:
        raise ForerunError(f"--{name} takes numbers separated by commas, not {','.join(texts)!r}") from None
