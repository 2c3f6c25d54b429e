"""A checkpoint as an architecture reads it: every setting and shape is checked on the way out."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.plan.weights import GROUP, Weight


class Source:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = checkpoint.config
        self._name = checkpoint.name
        self._tensors = checkpoint.tensors
        self._unused = set(checkpoint.tensors)

    def refusal(self, cause: str) -> ForerunError:
        return ForerunError(f"{self._name}: {cause}")

    def count(self, key: str, default: int | None = None) -> int:
        value = default if self.config.get(key) is None else self.config[key]
        if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 2**31:
            raise self.refusal(f"its config's {key} must be a positive integer, not {value!r}")
        return value

    def number(
        self, key: str, default: float | None = None, within: Mapping[str, Any] | None = None
    ) -> float:
        value = (self.config if within is None else within).get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
            raise self.refusal(f"its config's {key} must be a positive number, not {value!r}")
        return float(value)

    def require(self, **settings: Any) -> None:
        """Refuses a config that sets any of these otherwise: it would change the arithmetic."""
        for key, value in settings.items():
            if self.config.get(key) not in (None, value):
                raise self.refusal(f"forerun lacks {key}={self.config[key]!r}; it runs {key}={value!r}")

    def has(self, name: str) -> bool:
        return name in self._tensors

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self._tensors:
            raise self.refusal(f"the tensor {name} is missing; the checkpoint is incomplete")
        weight = self._tensors[name]
        if weight.shape != shape:
            raise self.refusal(f"{name} has the shape {weight.shape}, but the config implies {shape}")
        if len(shape) == 2 and weight.columns % GROUP:
            raise self.refusal(f"{name} has {weight.columns} inputs; forerun needs a multiple of {GROUP}")
        self._unused.discard(name)
        return weight

    def skip(self, name: str) -> None:
        self._unused.discard(name)

    def refuse_unused(self) -> None:
        if self._unused:
            raise self.refusal(
                f"it holds the tensor {min(self._unused)}, which forerun would wrongly leave out"
            )
