"""Which files of a repository `owner/repo:TYPE` means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_NO_MODEL = re.compile(r"mmproj|imatrix\.gguf$|^imatrix|^mtp-")
_TYPE = re.compile(
    r"(?<![A-Z0-9])(UD-)?((?:[IPT]|PT)?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|MXFP4(?:_MOE)?|I2_S)\b"
)


class RepoListing:
    """The GGUF models among some files. A split model counts only if all its parts are there."""

    def __init__(self, files: Iterable[str]) -> None:
        parts: dict[str, list[str]] = {}
        for file in sorted(files):
            path = PurePosixPath(file)
            inside = not path.is_absolute() and ".." not in path.parts
            if inside and path.suffix == ".gguf" and not _NO_MODEL.search(path.name.lower()):
                parts.setdefault(_PART.sub("", file), []).append(file)
        self._models = {
            name: own
            for name, own in parts.items()
            if len(own) == (int(split[1]) if (split := _PART.search(own[0])) else 1)
        }

    def find(self, tag: str, loosely: bool = False) -> list[list[str]]:
        """Each model that a type or a file's name means. Loosely, Q4_K_XL also means UD-Q4_K_XL."""
        wanted = _PART.sub("", tag).upper()
        return [
            files
            for name, files in self._models.items()
            if wanted in (name.upper(), PurePosixPath(name).name.upper(), _type(name))
            or (loosely and f"UD-{wanted}" == _type(name))
        ]

    def offer(self) -> list[str]:
        """The shortest tag of each model."""
        types = [_type(name) for name in self._models]
        pairs = zip(self._models, types, strict=True)
        return sorted(kind if kind and types.count(kind) == 1 else name for name, kind in pairs)


def _type(name: str) -> str | None:
    found = [match[0] for match in _TYPE.finditer(name.upper())]
    return found[-1] if found else None
