"""A block of thinking at the start of an answer."""

from dataclasses import dataclass

from forerun.errors import ForerunError
from forerun.options import Spec

_BUDGET = Spec(int, "", low=0)


@dataclass(frozen=True)
class Thinking:
    open: str = "<think>"
    close: str = "</think>"
    inside: bool = False  # the prompt has opened the block; otherwise the answer may begin by opening it
    budget: int | None = None  # tokens inside the block, after which `close` is forced

    def __post_init__(self) -> None:
        if not all(isinstance(tag, str) and tag.strip() for tag in (self.open, self.close)):
            raise ForerunError(f"thinking needs two tags of text, not {self.open!r} and {self.close!r}")
        if self.budget is not None:
            _BUDGET.check("the thinking budget", self.budget)
