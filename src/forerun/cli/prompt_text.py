"""The prompt of `forerun run`: its argument, then the text of files, then that of standard input."""

import json
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from forerun.cli.terminal import note
from forerun.errors import ForerunError
from forerun.load.text import read_text

_HEAD = 4096  # bytes that tell a binary file, such as a model's weights, before all of it is read


class PromptText:
    """With a prompt or files, standard input is read only if asked for: a shell's loop may be reading it."""

    def __init__(self, argument: str | None, files: Sequence[Path], dash: bool) -> None:
        self._files = files
        self._argument = None if argument == "-" else argument
        alone = argument is None and not files
        self._chat = alone and sys.stdin.isatty()
        self._reads_input = alone or dash or argument == "-"
        self._warned = False

    def read(self, raw: bool) -> str | None:
        """None asks for a chat."""
        if self._chat:
            return None

        def text_of(stream: BinaryIO, name: str) -> str:
            # A file's last newline is no part of a message, but a continuation depends on it.
            text = _text(stream, name) if raw else _text(stream, name).rstrip("\n")
            if not text.strip() and (self._argument or self._files):
                note(f"{name} holds no text")
            return text

        parts = [self._argument or ""]
        for path in self._files:
            try:
                with path.open("rb") as file:
                    text = text_of(file, str(path))
            except OSError as error:
                raise ForerunError(f"cannot read {path}: {error.strerror}") from error
            parts.append(f"{path}:\n{text}" if len(self._files) > 1 and not raw else text)
        if self._reads_input:
            parts.append(text_of(sys.stdin.buffer, "standard input"))
        self.warn_if_unread()
        prompt = "\n\n".join(filter(None, parts))
        if not (prompt if raw else prompt.strip()):
            raise ForerunError("the prompt is empty; give it as an argument or on standard input")
        return prompt

    def warn_if_unread(self) -> None:
        """At most once."""
        if not self._reads_input and not self._warned and _input_waits():
            self._warned = True
            note("the text on standard input is not read; to add it to the prompt, end the command with -")


def _text(stream: BinaryIO, name: str) -> str:
    head = stream.read(_HEAD)
    if "\0" not in head.decode(json.detect_encoding(head), "replace"):
        text = read_text(head + (stream.read() if len(head) == _HEAD else b""), name)
        if "\0" not in text:
            return text
    raise ForerunError(f"{name} holds binary data; give text")


def _input_waits() -> bool:
    """Whether a pipe or a file has bytes to read. It neither waits nor takes any."""
    try:
        return not sys.stdin.isatty() and _has_bytes(sys.stdin.fileno())
    except OSError:  # a device that keeps no count, such as /dev/null
        return False


def _has_bytes(descriptor: int) -> bool:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return status.st_size > os.lseek(descriptor, 0, os.SEEK_CUR)
        return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0])
    import fcntl
    import termios

    return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
