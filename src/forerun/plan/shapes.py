"""What a model remembers of a text. Layers that remember alike form a cache group."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from forerun.errors import ForerunError
from forerun.options import pair
from forerun.plan.weights import GROUP, QuantType

PAGE = 64  # positions in a page of the cache, and in a tile of attention


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


def addresses(pages: Sequence[int], slots: Iterable[int]) -> list[int]:
    """Where these slots of a sequence lie in the whole cache."""
    return [pages[slot // PAGE] * PAGE + slot % PAGE for slot in slots]


@dataclass(frozen=True)
class PagedGroup:
    """Layers that keep keys and values of one shape. A page holds PAGE positions of them all."""

    layers: int
    kv_heads: int
    head_size: int
    window: int | None = None  # no layer looks further back, so older pages may be freed
    keys: QuantType = QuantType.F16
    values: QuantType = QuantType.F16
    latent: bool = False  # as in MLA, a position's key is also its value, and is held once
    index: bool = False  # an indexer's latents, which stay in f16 whatever the other groups' type

    @property
    def page_bytes(self) -> int:
        count = self.layers * self.kv_heads * self.head_size * PAGE
        return self.keys.nbytes(count) + (0 if self.latent else self.values.nbytes(count))

    @property
    def quantizable(self) -> bool:
        return self.index or (self.head_size % GROUP == 0 and not self.latent)

    def stored_as(self, kv: str) -> "PagedGroup":
        keys, values = map(QuantType, pair(kv))
        if (keys.quantized or values.quantized) and not self.quantizable:
            cause = f"needs a head size that is a multiple of {GROUP}, not {self.head_size}"
            cause = "cannot hold this model's latent cache (MLA)" if self.latent else cause
            raise ForerunError(f"kv={kv} {cause}; the one valid type for it is f16")
        return self if self.index else replace(self, keys=keys, values=values)


@dataclass(frozen=True)
class StateGroup:
    """Recurrent layers, which keep a state of fixed size: a convolution's last inputs, and a matrix a head.

    Neighbouring value heads share a key head. A convolution by itself has a key size of 0, so no matrices.
    """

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
        """Of one sequence's state."""
        memory = self.form.nbytes(self.value_heads * self.key_size * self.value_size)
        return self.layers * (memory + 4 * (self.taps - 1) * self.channels)


@dataclass(frozen=True)
class CacheShape:
    """A plan's cache groups. Ops name a paged group by its place in `paged`."""

    paged: tuple[PagedGroup, ...] = ()
    state: StateGroup | None = None
    convolutions: tuple[StateGroup, ...] = ()  # beside `state`, those of other shapes

    @property
    def states(self) -> tuple[StateGroup, ...]:
        """A sequence's state has a part in each. Ops name one by its place here."""
        return (self.state, *self.convolutions) if self.state else ()

    @property
    def state_bytes(self) -> int:
        """Of one sequence."""
        return sum(group.nbytes for group in self.states)

    @property
    def layers(self) -> int:
        """Those with attention."""
        return sum(group.layers for group in self.paged if not group.index)

    @property
    def page_bytes(self) -> int:
        """Of one page of every group."""
        return sum(group.page_bytes for group in self.paged)

    @property
    def quantizable(self) -> bool:
        return all(group.quantizable for group in self.paged)

    def stored_as(self, kv: str, state: str = "f32") -> "CacheShape":
        paged = tuple(group.stored_as(kv) for group in self.paged)
        return replace(self, paged=paged, state=self.state and replace(self.state, form=QuantType(state)))
