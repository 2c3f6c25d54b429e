"""Which files of a repository `owner/repo:TYPE` means, and which model to take when no type is named."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

DEFAULT_TYPE = "Q4_K_M"

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
GGUF_TYPE = re.compile(
    r"(?<![A-Z0-9])(UD-)?((?:[IPT]|PT)?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|MXFP4(?:_MOE)?|I2_S)\b"
)
ACCESSORY = re.compile(
    r"mmproj[^/]*$|imatrix\.gguf$|(^|/)imatrix[^/]*$", re.I
)  # projectors, calibration data
# Those, and drafters that have their kind as a prefix or as a folder.
_SIDE_FILE = re.compile(rf"{ACCESSORY.pattern}|(^|/)(mtp|dflash|dspark|eagle3)(/|[-_][^/]*$)", re.I)
# Further on in a name, these words mark a drafter only beside models that lack them.
_DRAFTER = re.compile(r"[-_.](dflash|dspark|eagle3)[-_.][^/]*$", re.I)
_WITH_HEAD = re.compile(r"[-_.]mtp[-_.][^/]*$", re.I)  # usually a whole model that has kept its head

# More bits come before fewer, which cost quality, and the unquantized types come last.
_BITS = ("4", "5", "6", "8", "3", "2", "1", "16", "32")
_VARIANTS = ("K_M", "K", "K_S", "K_L", "K_XL", "0", "1")


@dataclass(frozen=True)
class GgufModel:
    """One model in a repository: a whole file, or all the parts of a split one."""

    files: tuple[str, ...]

    @property
    def name(self) -> str:
        return _PART.sub("", self.files[0])

    @property
    def type(self) -> str | None:
        found = [match[0] for match in GGUF_TYPE.finditer(self.name.upper())]
        return found[-1] if found else None

    @property
    def identity(self) -> tuple[str, ...]:
        """The same for a model's whole and split copies, though the parts have a folder of their own."""
        *folders, file = self.name.upper().split("/")
        return (*(x for x in folders if x != "SPLIT" and not GGUF_TYPE.search(x)), file, self.type or "")


class RepoListing:
    """The GGUF models among some files. A split model counts only if all its parts are there."""

    def __init__(self, files: Iterable[str]) -> None:
        parts: dict[tuple[int, str], list[str]] = {}
        for file in sorted(files):
            path = PurePosixPath(file)
            if path.suffix == ".gguf" and not path.is_absolute() and ".." not in path.parts:
                count = int(split[1]) if (split := _PART.search(file)) else 1
                parts.setdefault((count, _PART.sub("", file)), []).append(file)
        # In order of their number of parts, so that a whole file comes before its split copy.
        self.everything = [
            GgufModel(tuple(own)) for (count, _), own in sorted(parts.items()) if len(own) == count
        ]
        models = _distinct(x for x in self.everything if not _SIDE_FILE.search(x.name))
        self._models = _without(_DRAFTER, models)

    def find(self, tag: str, loosely: bool = False) -> list[GgufModel]:
        """Each model that a type or a file's name means. Loosely, Q4_K_XL also means UD-Q4_K_XL."""
        wanted = tag.upper()
        if wanted.endswith(".GGUF"):
            return (
                [x for x in self.everything if wanted in map(str.upper, x.files)]
                or _distinct(x for x in self.everything if _names(wanted, *x.files))
                or _distinct(x for x in self.everything if _names(wanted, x.name))
            )
        types = (wanted, f"UD-{wanted}") if loosely else (wanted,)
        return _without(_WITH_HEAD, [x for x in self._models if x.type in types])

    def nearest(self) -> list[GgufModel]:
        """Each model of the type that is nearest to the default."""
        best = min((x.type for x in self._models), key=distance, default=None)
        return _without(_WITH_HEAD, [x for x in self._models if x.type == best])

    def offer(self) -> list[str]:
        """The shortest tag of each model."""
        counts = Counter(x.type for x in self._models)
        return sorted(x.type if x.type and counts[x.type] == 1 else x.name for x in self._models)


def _names(wanted: str, *files: str) -> bool:
    return any(wanted in (file, PurePosixPath(file).name) for file in map(str.upper, files))


def _distinct(models: Iterable[GgufModel]) -> list[GgufModel]:
    """The first copy of each."""
    first: dict[tuple[str, ...], GgufModel] = {}
    for model in models:
        first.setdefault(model.identity, model)
    return list(first.values())


def _without(mark: re.Pattern[str], models: list[GgufModel]) -> list[GgufModel]:
    """Those whose names lack the mark, unless all have it."""
    return [x for x in models if not mark.search(x.name)] or models


def distance(kind: str | None) -> tuple[int, bool, int, bool, str]:
    """Orders types from the default outwards. At equal bits, the IQ types are the slower ones."""

    def place(item: str, order: tuple[str, ...]) -> int:
        return order.index(item) if item in order else len(order)

    kind = kind or ""
    bits, variant = match.groups() if (match := re.search(r"(\d+)_?(.*)", kind)) else ("", "")
    return place(bits, _BITS), "IQ" in kind, place(variant, _VARIANTS), kind.startswith("UD-"), kind
