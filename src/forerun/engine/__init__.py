"""The one generation loop. `Engine` is its surface."""

from forerun.engine.engine import Engine

__all__ = ["Engine"]
