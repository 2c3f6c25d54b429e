"""How many threads a machine gets, and where they run.

A thread is bound to a set of cores and never to one CPU. No pool knows of the others, in this process or
another, so the system's scheduler must stay free to move their threads apart.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby

from forerun.backends.cpu.topology.cores import CoreKind, Topology

_FEW = 4  # so few cores cannot keep the memory busy


@dataclass(frozen=True)
class ThreadBinding:
    """Neighbouring threads of a pool, and the CPUs that they share."""

    threads: int
    cpus: tuple[int, ...]
    node: int

    def __str__(self) -> str:
        runs = ([cpu for _, cpu in run] for _, run in groupby(enumerate(self.cpus), lambda x: x[1] - x[0]))
        listed = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
        return f"{self.threads} on node {self.node} (CPUs {listed})"


def default_threads(machine: Topology) -> int:
    """One for each core of the fastest kind.

    A few such cores are joined by the efficiency cores, if those are twice as many. Fewer than that count
    their hyper-threads too: a virtual machine's two CPUs are often one core.
    """
    chosen = _fastest(machine)
    wider = machine.down_to(CoreKind.EFFICIENCY)
    if len(chosen.cores) <= _FEW and len(wider.cores) >= 3 * len(chosen.cores):
        chosen = wider
    return max(len(chosen.cores), min(len(chosen.cpus), _FEW))


def bind_threads(machine: Topology, threads: int) -> list[ThreadBinding]:
    """Where a pool's threads run, node by node. Empty if that is best left to the system."""
    if not machine.binds or threads == 1:
        return []
    tiers = (machine.down_to(kind) for kind in CoreKind)
    chosen = next((tier for tier in tiers if len(tier.cores) >= threads), machine)
    domains: defaultdict[tuple[int, int], list[tuple[int, ...]]] = defaultdict(list)
    for core in chosen.cores:
        domains[core.node, core.group].append(core.cpus)
    if len(domains) == 1:
        # Small pools stay free: many of them would crowd the fast cores while the others idle.
        if chosen == machine or threads < len(_fastest(machine).cores):
            return []
    elif threads < 2 * len(domains):
        return []  # or every small pool would begin on the first nodes
    # Each domain's share follows its cores, so that none has two threads on a core while another has none.
    shares = Counter[tuple[int, int]]()
    for _ in range(threads):
        shares[min(domains, key=lambda x: ((shares[x] + 1) / len(domains[x]), x))] += 1
    return [
        ThreadBinding(count, tuple(sorted(cpu for core in domains[x] for cpu in core)), x[0])
        for x, count in sorted(shares.items())
    ]


def _fastest(machine: Topology) -> Topology:
    return machine.down_to(min(core.kind for core in machine.cores))
