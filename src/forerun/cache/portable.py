"""What a backend must add, for its cache to be kept outside it."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class PortableBackend(Protocol):
    @property
    def arithmetic(self) -> str:
        """Names all of the device that decides the cache's bytes."""

    def read_page(self, group: int, page: int, count: int) -> Bytes:
        """A copy of the first `count` positions, the same for every layout. The others are zeros."""

    def write_page(self, group: int, page: int, count: int, data: Bytes) -> None:
        """The first `count` positions of what `read_page` gave."""

    def read_state(self, state: int) -> list[Bytes]: ...

    def write_state(self, state: int, parts: list[Bytes]) -> None: ...
