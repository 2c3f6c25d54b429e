"""A model that is given by its path, looked at without opening it."""

import glob
import os
import re
import struct
from pathlib import Path

from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry, with_files
from forerun.load.gguf_file import architecture_in
from forerun.models.locate import check_gguf

_START = 1 << 14  # bytes of a GGUF file, which hold its first keys
_ADAPTER = b"general.type" + struct.pack("<IQ", 8, 7) + b"adapter"  # the key, its type and length, its value
_PART = re.compile(r"(.*)-\d{5}(-of-\d{5}.*)")


def entry_at(path: Path) -> ModelEntry:
    """Named as its file or folder is, since clients need not know where that lies."""
    if path.is_dir():
        files = list(path.glob("*.safetensors"))
    elif part := _PART.fullmatch(path.name):
        files = list(path.parent.glob(f"{glob.escape(part[1])}-*{glob.escape(part[2])}"))
    else:
        files = [path]
    entry = ModelEntry(os.path.basename(os.path.abspath(path)), str(path))
    return with_files(entry, filter(Path.exists, files))


def check_runnable(file: Path, name: str) -> None:
    """Raises if a GGUF file's first bytes show that it is no model, or one that forerun lacks."""
    with file.open("rb") as stream:
        start = stream.read(_START)
    if not start.startswith(b"GGUF"):
        raise ForerunError(f"{name} is not a GGUF file")
    if _ADAPTER in start:
        raise ForerunError(f"{name} is a LoRA adapter; give it to its model with --lora")
    if architecture := architecture_in(start):
        check_gguf(architecture, name)
