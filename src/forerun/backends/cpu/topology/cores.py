"""A machine's cores, in the same terms on every system."""

from dataclasses import dataclass
from enum import IntEnum


class CoreKind(IntEnum):
    """Fastest first."""

    PERFORMANCE = 0
    EFFICIENCY = 1
    LOW_POWER = 2  # outside the shared cache, or under half as fast: a step would only wait for it


@dataclass(frozen=True)
class PhysicalCore:
    cpus: tuple[int, ...]  # those of its hyper-threads that this process may use
    kind: CoreKind = CoreKind.PERFORMANCE
    node: int = 0  # NUMA node, by the system's number
    group: int = 0  # Windows' processor group; a thread is bound within one


@dataclass(frozen=True)
class Topology:
    cores: tuple[PhysicalCore, ...]
    binds: bool = True  # whether the system lets a thread choose its CPUs

    @property
    def cpus(self) -> list[int]:
        return sorted(cpu for core in self.cores for cpu in core.cpus)

    @property
    def nodes(self) -> list[int]:
        return sorted({core.node for core in self.cores})

    def count(self, kind: CoreKind) -> int:
        return sum(core.kind == kind for core in self.cores)

    def down_to(self, kind: CoreKind) -> "Topology":
        """The cores of this kind and the faster ones."""
        return Topology(tuple(core for core in self.cores if core.kind <= kind), self.binds)
