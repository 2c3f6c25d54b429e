"""Another engine, as an arm of a benchmark."""

from dataclasses import dataclass
from typing import Protocol

from forerun.measure.arm import Arm
from forerun.measure.drafting.trials import Request, Trial


@dataclass(frozen=True)
class PeerSetup:
    """What both arms share."""

    file: str
    threads: int
    context: int
    kv: str = "f16"
    deep: bool = False  # whether calls will keep tokens


class Peer(Arm, Protocol):
    def answer(self, request: Request, lookup: int) -> Trial:
        """Generates until the text ends, with `lookup` guesses a step if it can be told to make them."""

    def settle(self, prompt: list[int]) -> None:
        """Chooses its settings for a long prompt, in far less time than the prompt would take."""

    def describe(self) -> dict[str, str]:
        """Its `name`, and the settings that it has run with."""

    def close(self) -> None: ...
