"""Results go to standard output and all else to standard error, and text is never taken as a command."""

import io
import json
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_CLEAR_LINE = "\r\x1b[K"
_VIRTUAL_TERMINAL = 4  # a flag of a Windows console
_COLOURS = {"red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}


def prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="replace")
            if sys.platform == "win32" and mode == "w":
                _as_on_posix(stream)
    logger = logging.getLogger("forerun")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [_Notices()], False


if sys.platform == "win32":

    def _as_on_posix(stream: io.TextIOWrapper) -> None:
        """A console obeys escapes. A pipe or a file gets UTF-8 and the text's own line ends."""
        import ctypes
        import msvcrt

        if stream.isatty():
            console, mode = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno())), ctypes.c_ulong()
            if ctypes.windll.kernel32.GetConsoleMode(console, ctypes.byref(mode)):
                ctypes.windll.kernel32.SetConsoleMode(console, mode.value | _VIRTUAL_TERMINAL)
        else:
            stream.reconfigure(encoding="utf-8", errors="replace", newline="\n")


def write(text: str) -> None:
    _send(sys.stdout, text)


def write_painted(text: str, colour: str | None) -> None:
    """Whatever reads colours obeys escapes, so the text's own are spelled out even for a pipe."""
    sys.stdout.write(_painted(text, colour))
    sys.stdout.flush()


def note(line: str) -> None:
    if _redraws():
        sys.stderr.write(_CLEAR_LINE)
    _send(sys.stderr, line + "\n")


def note_part(text: str) -> None:
    """With no newline, and faint on a terminal."""
    if _redraws():
        print(f"\x1b[2m{_spelled_out(text)}\x1b[0m", end="", file=sys.stderr, flush=True)
    else:
        _send(sys.stderr, text)


def note_painted(parts: Iterable[tuple[str, str | None]]) -> None:
    line = "".join(_painted(text, colour if _redraws() else None) for text, colour in parts)
    print(line, file=sys.stderr, flush=True)


def write_json(value: Any) -> None:
    """One line of ASCII. JSON has no infinity, so a number that is not finite is null."""
    write(json.dumps(_finite(value), allow_nan=False) + "\n")


def write_columns(rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns, never wrapped or cut. A row's last cell may run past its column."""
    rows = list(rows)
    widths = [
        max(len(row[i]) for row in rows if i < len(row) - 1)
        for i in range(max(map(len, rows), default=1) - 1)
    ]
    for row in rows:
        write("  ".join([*map(str.ljust, row[:-1], widths), *row[-1:]]).rstrip() + "\n")


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Redrawn only when told: a spinner's thread would take time from what is being measured."""

    def redraw(text: str) -> None:
        print(_CLEAR_LINE + text, end="", file=sys.stderr, flush=True)

    try:
        yield redraw if _redraws() else note
    finally:
        if _redraws():
            redraw("")


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Takes what is being done, how many are done, and of how many. It too is redrawn only when told."""
    if not _redraws():
        yield lambda text, done, total: note(f"{text} ({done + 1} of {total})")
        return
    from rich import console, progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}")
    with progress.Progress(
        *columns, console=console.Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("")
        yield lambda text, done, total: bar.update(
            task, description=text, completed=done, total=total, refresh=True
        )


def _redraws() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def _send(stream: TextIO, text: str) -> None:
    stream.write(_spelled_out(text) if stream.isatty() else text)
    stream.flush()


def _spelled_out(text: str) -> str:
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def _painted(text: str, colour: str | None) -> str:
    return f"\x1b[{_COLOURS[colour]}m{_spelled_out(text)}\x1b[0m" if colour else _spelled_out(text)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())
