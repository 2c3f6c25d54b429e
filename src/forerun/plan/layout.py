"""The order in which attention's data lies in memory. It changes addresses, and never a sum."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layouts:
    """The defaults are what an untuned machine uses."""

    compute: str = "0123"
    prompt: str = "tiled"  # of the pages that a prompt fills
    decode: str = "tiled"
