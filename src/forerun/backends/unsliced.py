"""For a backend that cannot pause inside a step."""

from abc import ABC, abstractmethod

from forerun.plan.batch import Batch, Outputs


class UnslicedBackend(ABC):
    """A step is one slice."""

    _begun: Batch | None = None

    @abstractmethod
    def run(self, batch: Batch) -> Outputs:
        """It must clear `_begun`, since any step ends the one that had begun."""

    def begin(self, batch: Batch) -> None:
        self._begun = batch

    def resume(self, seconds: float) -> Outputs | None:
        if self._begun is None:
            raise ValueError("no step has begun")
        return self.run(self._begun)
