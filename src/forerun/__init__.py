"""forerun: a fast LLM inference engine in which the same seed gives the same text.

The names in `__all__`, and those in `forerun.mesh.__all__`, are the public API. Everything else is private,
and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from forerun.errors import ForerunError

if TYPE_CHECKING:
    from forerun.engine.results import Output, Piece, Stats, ToolCall
    from forerun.llm import LLM
    from forerun.sampling.params import SamplingParams
    from forerun.sampling.sampler import TokenLogprob
    from forerun.speculate.drafters.custom import Drafter

__all__ = [
    "LLM",
    "Drafter",
    "ForerunError",
    "Output",
    "Piece",
    "SamplingParams",
    "Stats",
    "TokenLogprob",
    "ToolCall",
]
__version__ = "0.1.0"

# Imported on first use, so that the command line can start without NumPy.
_HOMES = {
    "LLM": "llm",
    "Drafter": "speculate.drafters.custom",
    "Output": "engine.results",
    "Piece": "engine.results",
    "SamplingParams": "sampling.params",
    "Stats": "engine.results",
    "TokenLogprob": "sampling.sampler",
    "ToolCall": "engine.results",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'forerun' has no attribute {name!r}")
    return getattr(import_module(f"forerun.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
