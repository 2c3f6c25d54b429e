"""FORERUN_HOME, which moves all that forerun itself stores."""

import os
from pathlib import Path


def home_or(usual: Path) -> Path:
    """The folder that it names, or else the system's usual one for this kind of file."""
    home = os.environ.get("FORERUN_HOME")
    return Path(os.path.abspath(os.path.expanduser(home))) if home else usual
