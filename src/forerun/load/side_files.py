"""Which of the files and folders around a model are its heads, going by their names alone."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from forerun.load.hub_gguf import ACCESSORY, GGUF_TYPE, GgufModel, RepoListing, distance

# The best first. A publisher's own head was trained with its model, and the blocks guess more than EAGLE-3.
_KINDS = ("mtp", "assistant", "dspark", "dflash", "eagle3")
_MARKS = re.compile(rf"{'|'.join(_KINDS)}|speculator|shared|(b|block|ttt)\d+")
_FORMATS = re.compile(r"gguf|mtp|i1|fp8|awq|gptq|int[48]")  # "mtp" marks a model that has kept its head


def words(name: str) -> tuple[str, ...]:
    """A model's name, in lower case and without what says how it is stored."""
    return tuple(x for x in _split(GGUF_TYPE.sub("", name.upper())) if not _FORMATS.fullmatch(x))


def is_subfolder(name: str) -> bool:
    """Whether publishers keep heads, or one type of a model, in a folder of this name."""
    return name.lower() in _KINDS or bool(GGUF_TYPE.search(name.upper()))


def heads_of(model: str, files: Iterable[str], folders: Iterable[str] = (), alone: bool = True) -> list[str]:
    """The best of each kind among some GGUF files and checkpoints' folders, for the model of this name.

    A head has its model's name. Where that model is `alone`, and no other is among these, it may leave words
    out, as llama.cpp's converter leaves out the size.
    """
    own, first = words(_base(model)), {x.name: x.files[0] for x in RepoListing(files).everything}
    first |= {folder: folder for folder in folders}
    others = {words(_base(x)) for x in first if not _kind(x) and not ACCESSORY.search(x)} - {own}

    def named(path: str) -> tuple[str, ...]:
        return tuple(x for x in words(_base(path)) if not _MARKS.fullmatch(x))

    def suits(path: str) -> bool:
        if alone and not others:
            return set(named(path)) <= set(own)
        return bool(own) and named(path) == own

    heads = sorted(
        (x for x in first if x != model and _kind(x) and suits(x)),
        key=lambda path: distance(GgufModel((path,)).type),
    )
    heads.sort(key=lambda path: named(path) != own)
    best = (next((x for x in heads if _kind(x) == kind), None) for kind in _KINDS)
    return [first[x] for x in best if x]


def _kind(path: str) -> str | None:
    *folders, name = path.lower().split("/")
    parts = _split(name)
    stated = {*folders[-1:], *parts[:1], *(x for x in parts if x != "mtp")}
    return next((kind for kind in reversed(_KINDS) if kind in stated), None)


def _base(path: str) -> str:
    return PurePosixPath(path).name


def _split(name: str) -> list[str]:
    """A point between digits is part of a version or a size."""
    return re.findall(r"(?:[^\W_]|(?<=\d)\.(?=\d))+", name.lower())
