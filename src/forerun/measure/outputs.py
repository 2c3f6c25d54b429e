"""A file that a benchmark is to write is checked before the work, so that none is lost."""

import tempfile
from pathlib import Path

from forerun.errors import ForerunError, missing_extra

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ForerunError(f"a plot's name ends in one of {', '.join(_FORMATS)}, and {path} does not")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise missing_extra("a plot", "matplotlib", "eval") from error
    check_writable(path, "--plot")


def check_writable(path: Path, flag: str, *, atomically: bool = False) -> None:
    """A file that is written atomically is replaced by another from its folder."""
    try:
        if atomically and path.exists() and not path.is_file():
            raise ForerunError(f"cannot write {path}: it must be a regular file; give {flag} another")
        if atomically or not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        else:
            path.open("ab").close()
    except OSError as error:
        raise ForerunError(f"cannot write {path}: {error.strerror}; give {flag} another file") from error
