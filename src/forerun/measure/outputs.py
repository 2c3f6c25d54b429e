"""A file that a benchmark is to write is checked before the work, so that none is lost."""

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


def check_writable(path: Path, flag: str) -> None:
    try:
        new = not path.exists()
        path.open("ab").close()
        if new:
            path.unlink()
    except OSError as error:
        raise ForerunError(f"cannot write {path}: {error.strerror}; give {flag} another file") from error
