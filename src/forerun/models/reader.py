"""A checkpoint as an architecture reads it: every setting and shape is checked on the way out."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.load.derived import vector
from forerun.load.text import printable
from forerun.plan.weights import GROUP, Weight

MOST_PARTS = 4096  # layers, KV heads or recurrent heads
_MOST_WIDTH = 1 << 24
_OLDER_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}  # in layer_types


class CheckpointReader:
    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, Any] | None = None) -> None:
        self.config = {**(defaults or {}), **checkpoint.config}
        self.format = checkpoint.format
        self.context = checkpoint.context
        self._name = checkpoint.name
        self._tensors = checkpoint.tensors
        self._unused = set(checkpoint.tensors)

    def altered(self, **settings: Any) -> "CheckpointReader":
        """A reader of the same tensors, with these settings changed."""
        other = copy.copy(self)
        other.config = self.config | settings
        return other

    def refusal(self, cause: str) -> ForerunError:
        return ForerunError(f"{self._name}: {cause}")

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = default if self.config.get(key) is None else self.config[key]
        if value is None:
            raise self.refusal(f"its config lacks {key}")
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(
                f"its config's {key} must be an integer from {least} to {most}, not {value!r:.40}"
            )
        return value

    def head_size(self, key: str, default: int | None = None) -> int:
        size = self.count(key, default)
        if size % 16 or size > 512:
            raise self.refusal(f"its head size is {size} ({key}); forerun needs a multiple of 16, up to 512")
        return size

    def whole_groups(self, key: str, default: int | None = None) -> int:
        """A size that is the length of a matrix's rows, where no stored shape shows that."""
        size = self.count(key, default)
        if size % GROUP:
            raise self.refusal(f"its {key} is {size}; forerun needs a multiple of {GROUP}")
        return size

    def counts(self, key: str, within: Mapping[str, Any] | None = None) -> list[int]:
        values = (self.config if within is None else within).get(key) or []
        if not isinstance(values, list) or not all(type(value) is int for value in values):
            raise self.refusal(f"its config's {key} must be a list of integers, not {values!r:.40}")
        return values

    def number(
        self, key: str, default: float | None = None, within: Mapping[str, Any] | None = None
    ) -> float:
        value = (self.config if within is None else within).get(key)
        if value is None:
            value = default
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
            raise self.refusal(f"its config's {key} must be a positive number, not {value!r:.40}")
        return float(value)

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", most=MOST_PARTS)

    def layers_of(
        self,
        kind: str,
        default: Callable[[int], bool],
        key: str = "layer_types",
        rest: str = "full_attention",
    ) -> list[bool]:
        """Whether each layer is of this kind, and not like the rest."""
        if self.config.get(key) is None:
            return [default(number) for number in range(self.layers)]
        return [other == kind for other in self.kinds(key, kind, rest)]

    def kinds(self, key: str, *known: str) -> list[str]:
        stated = self.config.get(key)
        if not isinstance(stated, list) or len(stated) != self.layers:
            raise self.refusal(f"its config's {key} must list {self.layers} layers")
        kinds = [_OLDER_KINDS.get(kind, kind) if isinstance(kind, str) else kind for kind in stated]
        for kind in kinds:
            if kind not in known:
                raise self.refusal(f"forerun lacks {kind!r:.40} among this architecture's {key}")
        return kinds

    def recurrent_layers(self, kind: str, default: Callable[[int], bool]) -> list[bool]:
        recurrent = self.layers_of(kind, default)
        if all(recurrent):
            raise self.refusal("its layer_types have no full_attention, which forerun needs")
        return recurrent

    def windows(self, default: Callable[[int], bool]) -> list[int | None]:
        sliding = self.layers_of("sliding_attention", default)
        return [self.count("sliding_window") if slides else None for slides in sliding]

    def require(self, **settings: Any) -> None:
        """Refuses a config that sets any of these otherwise: it would change the arithmetic."""
        for key, value in settings.items():
            if self.config.get(key) not in (None, value):
                raise self.refusal(f"forerun lacks {key}={self.config[key]!r}; it runs {key}={value!r}")

    def has(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if self.has(name) else None

    def weight(self, name: str, *shape: int) -> Weight:
        weight = self._take(name, shape, lambda stored: stored == shape)
        if len(shape) == 2 and weight.columns % GROUP:
            raise self.refusal(f"{name} has {weight.columns} inputs; forerun needs a multiple of {GROUP}")
        return weight

    def unaligned(self, name: str, *shape: int) -> Weight:
        """A matrix whose rows need not be whole groups, since it is padded or only looked up."""
        return self._take(name, shape, lambda stored: stored == shape)

    def flat(self, name: str, *shape: int) -> Weight:
        """A small table, such as a convolution's taps, as one vector. The file may hold it so already."""
        size = math.prod(shape)
        weight = self._take(name, shape, lambda stored: stored in (shape, (size,)))
        return vector(name, size, weight.floats)

    def unloaded(self, name: str, columns: int) -> Weight:
        """A table that stays in its file, and so may have any number of rows."""
        return self._take(name, (1, columns), lambda stored: stored[1:] == (columns,))

    def _take(self, name: str, shape: tuple[int, ...], fits: Callable[[tuple[int, ...]], bool]) -> Weight:
        if name not in self._tensors:
            raise self.refusal(f"the tensor {name} is missing; the checkpoint is incomplete")
        weight = self._tensors[name]
        if not fits(weight.shape):
            raise self.refusal(f"{name} has the shape {weight.shape}, but the config implies {shape}")
        if max(shape) > _MOST_WIDTH:
            raise self.refusal(f"{name} has the shape {shape}; forerun runs up to {_MOST_WIDTH} each way")
        self._unused.discard(name)
        return weight

    def skip(self, *prefixes: str) -> None:
        """The tensors whose names start so are known not to matter."""
        self._unused.difference_update([name for name in self._unused if name.startswith(prefixes)])

    def refuse_unused(self, among: Callable[[str], bool]) -> None:
        if unused := list(filter(among, self._unused)):
            name = printable(min(unused))
            raise self.refusal(f"it holds the tensor {name}, which forerun would wrongly leave out")
