"""What a model remembers of a text: pages of keys and values, and perhaps a recurrent state."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from forerun.errors import ForerunError
from forerun.options import pair
from forerun.plan.weights import GROUP, QuantType

PAGE = 64  # positions in a page of the cache, and in a tile of attention


def addresses(pages: Sequence[int], slots: Iterable[int]) -> list[int]:
    """Where these slots of a sequence lie in the whole cache."""
    return [pages[slot // PAGE] * PAGE + slot % PAGE for slot in slots]


@dataclass(frozen=True)
class StateShape:
    """One sequence's state in the Gated DeltaNet layers. Neighbouring value heads share a key head."""

    layers: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution, whose past inputs are always f32
    form: QuantType = QuantType.F32
    cyclic: bool = False  # value head i has key head i % key_heads instead, as in GGUF files

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def nbytes(self) -> int:
        memory = self.form.nbytes(self.value_heads * self.key_size * self.value_size)
        return self.layers * (memory + 4 * (self.taps - 1) * self.channels)


@dataclass(frozen=True)
class CacheShape:
    layers: int  # with attention
    kv_heads: int
    head_size: int
    keys: QuantType = QuantType.F16
    values: QuantType = QuantType.F16
    state: StateShape | None = None

    @property
    def page_bytes(self) -> int:
        count = self.layers * self.kv_heads * self.head_size * PAGE
        return self.keys.nbytes(count) + self.values.nbytes(count)

    @property
    def quantizable(self) -> bool:
        return self.head_size % GROUP == 0

    def stored_as(self, kv: str) -> "CacheShape":
        keys, values = map(QuantType, pair(kv))
        if (keys.quantized or values.quantized) and not self.quantizable:
            raise ForerunError(
                f"kv={kv} needs a head size that is a multiple of {GROUP}, not {self.head_size}; "
                "the one valid type for it is f16"
            )
        return replace(self, keys=keys, values=values)
