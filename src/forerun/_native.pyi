"""The native core, csrc/module.cpp. A shape, index or page out of range raises ValueError."""

from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.plan.mesh_ops import Link

_Floats: TypeAlias = NDArray[np.float32]
_Ids: TypeAlias = NDArray[np.int32]
_Norm: TypeAlias = tuple[_Floats, float, int]
_Pair: TypeAlias = tuple[int, int]
# Tokens, start, a page table for each group, parents, logits, state, spans, and the inputs in their order.
_Segment: TypeAlias = tuple[
    list[int],
    int,
    list[list[int]],
    list[int],
    int,
    int,
    Sequence[_Pair],
    list[_Floats],
    Sequence[tuple[int, _Floats]],
    NDArray[np.int32] | None,
    int,
]

class Form(Enum):
    """Its members have the names of forerun.plan.weights.QuantType's. One more is Q8_HEADROOM."""

    F32 = 0

class Finish(Enum):
    STORE = 0
    ADD = 1
    SCALE = 2
    SOFTCAP = 3
    SILU = 4
    GELU = 5
    RELU2 = 6
    SIGMOID = 7
    CLAMPED_SWIGLU = 8
    ROOT_SIGMOID = 9
    GELU_ERF = 10
    AT_LEAST = 11
    AT_MOST = 12

class Rule(Enum):
    """Its members have the names of the ops in forerun.plan.ops.recurrent."""

    ShortConvolution = 0
    DeltaNet = 1
    Mamba2 = 2

class LinkError(RuntimeError): ...

class LocalLink:
    @staticmethod
    def pair(timeout: float, /) -> tuple[LocalLink, LocalLink]: ...
    def close(self) -> None:
        """From now on every wait at either end raises LinkError, as one does after `timeout` seconds."""

class MeshOps:
    def __init__(self, program: Program, /) -> None: ...
    def guard(self, sender_only: bool, unskipped_only: bool, /) -> None: ...
    def choose(
        self, out: int, guess: int, exact: int, hits: int, tolerance: float, layer: int, /
    ) -> None: ...
    def handshake(self) -> None: ...
    def share(self, buffers: Sequence[int], /) -> None: ...
    def send(self, x: int, /) -> None: ...
    def connect(self, link: Link | LocalLink, rank: int, /) -> None: ...
    def rest_in(self, layers: Sequence[int], /) -> None: ...
    @property
    def is_sender(self) -> bool: ...

class TracedJob:
    @property
    def start(self) -> float: ...
    @property
    def ends(self) -> list[float]:
        """By task."""
    @property
    def at_once(self) -> int:
        """The most tasks that a thread takes together."""
    @property
    def bytes(self) -> float:
        """That it read from memory."""

class Pool:
    def __init__(self, threads: int, cpus: Sequence[Sequence[int]] = (), nodes: Sequence[int] = ()) -> None:
        """For each thread, the CPUs that it may run on, and their NUMA node."""
    def trace(self, on: bool, /) -> list[TracedJob]:
        """While on, the caller runs every task and times it. Gives the jobs since the last call."""

class Probe:
    def __init__(self, isa: str, pool: Pool, size: int, /) -> None: ...
    def read(self, streams: int, ahead: int, /) -> float: ...
    def multiply(self, form: Form, /) -> float: ...
    def multiply_pairs(self) -> float: ...

class Kalman:
    def __init__(
        self, prior: list[list[float]], kept: list[float], drift: list[list[float]], noise: float, /
    ) -> None: ...
    def update(self, slopes: list[float], error: float, /) -> list[float]: ...

class SuffixIndex:
    def __init__(self, bits: int, /) -> None: ...
    def add(self, text: Sequence[int], /) -> None: ...
    def successors(self, text: Sequence[int], count: int, /) -> tuple[list[int], list[float]]: ...

class Weights:
    def __init__(self, isa: str, pool: Pool = ..., /) -> None:
        """Each matrix is divided among the NUMA nodes of the pool's threads."""
    @property
    def size(self) -> int:
        """The bytes that its matrices and codebooks take."""
    def set_codebook(self, form: Form, codes: NDArray[np.uint8], /) -> None: ...
    def add(self, form: Form, rows: int, columns: int, /) -> int: ...
    def pack(self, matrix: int, first_row: int, stored: Form, source: NDArray[np.uint8], /) -> None: ...

class Cache:
    def __init__(
        self,
        isa: str,
        layers: int,
        kv_heads: int,
        head_size: int,
        keys: Form,
        values: Form,
        window: int | None,
        latent: bool,
        /,
    ) -> None: ...
    def read_page(self, page: int, count: int, out: NDArray[np.uint8], pool: Pool, /) -> None: ...
    def write_page(self, page: int, count: int, data: NDArray[np.uint8], pool: Pool, /) -> None: ...

class States:
    def __init__(
        self,
        layers: int,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        taps: int,
        form: Form,
        cyclic: bool,
        /,
    ) -> None: ...
    def view(self, state: int, /) -> NDArray[np.uint8]: ...

class Program:
    def __init__(
        self, pool: Pool, rows: int, weights: Weights, groups: Sequence[Cache], states: States | None, /
    ) -> None: ...
    @property
    def size(self) -> int:
        """How many instructions it has."""
    def add_buffer(self, width: int, selected: bool, /) -> int: ...
    def add_constant(self, values: _Floats, selected: bool, /) -> int: ...
    def add_rope(
        self,
        frequencies: Sequence[float],
        scale: float,
        growth: float,
        period: int,
        axes: Sequence[int] = ...,
        /,
    ) -> int: ...
    def add_state_group(self, states: States, /) -> None: ...
    def embed(self, out: int, table: int, scale: float, stand_in_token: int | None = ..., /) -> None: ...
    def stand_in(self, out: int, x: int, part: int, /) -> None: ...
    def input(self, out: int, /) -> None: ...
    def norm(self, out: int, x: int, norm: _Norm, /) -> None: ...
    def layer_norm(self, out: int, x: int, norm: _Norm, bias: _Floats, /) -> None: ...
    def elementwise(
        self, out: int, x: int, how: Finish, constant: float, times: int | None, plus: int | None, /
    ) -> None: ...
    def concat(self, out: int, pieces: Sequence[tuple[int, int, int]], /) -> None: ...
    def hadamard(self, out: int, x: int, block: int, signs: Sequence[float], inverse: bool, /) -> None: ...
    def matmul(
        self, x: int, norm: _Norm | None, parts: Sequence[tuple[int, int, Finish, int]], heads: int, /
    ) -> None: ...
    def route(
        self,
        out: int,
        scores: int,
        renormalized: bool,
        factors: _Floats,
        sigmoid: bool,
        bias: _Floats,
        groups: int,
        kept: int,
        /,
    ) -> None: ...
    def experts(
        self,
        out: int,
        x: int,
        routes: int,
        stacks: Sequence[Sequence[int]],
        biases: Sequence[_Floats],
        function: Finish,
        /,
    ) -> None: ...
    def rope_cache(
        self,
        out: int,
        q: int,
        written: Sequence[int],
        cache: _Pair,
        rope: int,
        q_norm: _Norm | None = None,
        k_norm: _Norm | None = None,
        /,
    ) -> None: ...
    def attention(
        self,
        out: int,
        q: int,
        cache: _Pair,
        scale: float,
        mask: tuple[int | None, int, bool, bool],
        sinks: _Floats,
        /,
    ) -> None: ...
    def indexer(self, out: int, q: int, cache: _Pair, block: int, /) -> None: ...
    def sparse_attention(
        self, out: int, q: int, picks: int, cache: _Pair, scale: float, block: int, /
    ) -> None: ...
    def recurrent(
        self,
        out: int,
        inputs: Sequence[int],
        rule: Rule,
        layer: int,
        weights: Sequence[_Floats],
        group: int = 0,
        /,
    ) -> None: ...
    def select(self, out: int, x: int, /) -> None: ...
    def softmax(self, logits: int, k: int, /) -> tuple[_Ids, _Floats, NDArray[np.float64], _Floats]: ...
    def view(self, buffer: int, /) -> _Floats: ...
    def trace(self, on: bool, /) -> None: ...
    def times(self) -> list[tuple[float, float]]: ...
    def schedule(self, heads_outermost: bool, scan_once: bool, alignment: bool, /) -> None: ...
    def counts(self) -> tuple[int, int, int]:
        """The last step's scans, and the fix-ups and tiles that they listed."""
    def add_pages(self, group: int, count: int, order: Sequence[int], /) -> None: ...
    def copy_slots(
        self, group: int, source: Cache, sources: Sequence[int], targets: Sequence[int], /
    ) -> None: ...
    def add_states(self, count: int, /) -> None: ...
    def copy_state(self, source: int, target: int, /) -> None: ...
    def accept(self, state: int, nodes: Sequence[int], /) -> None: ...
    def run(self, batch: Sequence[_Segment], /) -> None: ...
    def discard_pages(self, group: int, pages: Sequence[int], /) -> None: ...
    def begin(self, batch: Sequence[_Segment], /) -> None: ...
    def resume(self, seconds: float, /) -> bool: ...

def usable_isas() -> list[str]: ...
def exp(x: float, /) -> float: ...
def log(x: float, /) -> float: ...
def next_key(key: int, token: int, /) -> int: ...
def gumbel(key: int, token: int, /) -> float: ...
def log_sum_exp(values: _Floats, scale: float, /) -> float: ...
def top_k(values: _Floats, k: int, /) -> tuple[_Ids, _Floats]: ...
def odds(values: _Floats, scale: float, /) -> NDArray[np.float64]: ...
def gumbel_argmax(values: _Floats, ids: _Ids | None, scale: float, key: int, /) -> int: ...
def likeliest(
    values: _Floats, ids: _Ids, noise: float, key: int, sharpness: float, count: int, /
) -> tuple[list[int], list[float]]: ...
