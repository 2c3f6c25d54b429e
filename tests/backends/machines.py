"""Real machines' cores, in our own words, and the form in which each system reports them.

The Linux facts are from recordings in the test suites of hwloc and util-linux (lscpu), and the Apple ones
from sysctl output that the machines' owners published. The Windows records are built by hand, after
Microsoft's description of SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX.
"""

import struct
from dataclasses import dataclass, field, replace

from forerun.backends.cpu.topology import Topology, find_topology
from forerun.backends.cpu.topology.cores import PhysicalCore


def span(first, last):
    return list(range(first, last + 1))


def pairs(first, last):
    return [[cpu, cpu + 1] for cpu in range(first, last, 2)]


def singles(first, last):
    return [[cpu] for cpu in span(first, last)]


@dataclass(frozen=True)
class RecordedMachine:
    cores: list  # each one's CPUs
    nodes: dict = field(default_factory=dict)
    vendor: str = ""
    small: list = field(default_factory=list)  # Intel's Atom cores
    uncached: list = field(default_factory=list)  # outside the third-level cache
    megahertz: list = field(default_factory=list)
    capacity: list = field(default_factory=list)

    @property
    def cpus(self):
        return {cpu for core in self.cores for cpu in core}

    def write_sysfs(self, root):
        files = {"proc/cpuinfo": f"vendor_id\t: {self.vendor}"}
        if self.small:
            files["sys/devices/cpu_atom/cpus"] = listed(self.small)
        for node, cpus in self.nodes.items():
            files[f"sys/devices/system/node/node{node}/cpulist"] = listed(cpus)
        for cpu, core in ((cpu, x) for x in self.cores for cpu in x):
            folder = f"sys/devices/system/cpu/cpu{cpu}"
            files[f"{folder}/topology/thread_siblings_list"] = listed(core)
            if cpu not in self.uncached:
                files[f"{folder}/cache/index3/level"] = 3
            if self.megahertz:
                files[f"{folder}/cpufreq/cpuinfo_max_freq"] = 1000 * self.megahertz[cpu]
            if self.capacity:
                files[f"{folder}/cpu_capacity"] = self.capacity[cpu]
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{content}\n")
        return root

    def windows_records(self):
        def record(relation, head, cpus, counted=True):
            groups = sorted({cpu // 64 for cpu in cpus})
            body = head + struct.pack("<H", len(groups) if counted or groups[1:] else 0)
            for group in groups:
                body += struct.pack("<QH6x", sum(1 << cpu % 64 for cpu in cpus if cpu // 64 == group), group)
            return struct.pack("<II", relation, 8 + len(body)) + body

        def cache(level, cpus):
            return record(2, struct.pack("<BBHII18x", level, 8, 64, 1 << 20, 0), cpus, counted=False)

        records = record(3, bytes(22), self.cpus)  # the package
        for core in self.cores:
            rank = bool(self.small) and core[0] not in self.small
            records += record(0, struct.pack("<BB20x", len(core) > 1, rank), core) + cache(2, core)
        for node, cpus in (self.nodes or {0: self.cpus}).items():
            records += record(1, struct.pack("<I18x", node), cpus, counted=False)
        return records + cache(3, self.cpus - set(self.uncached))


def listed(cpus):
    starts, ends = [x for x in cpus if x - 1 not in cpus], [x for x in cpus if x + 1 not in cpus]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def pretend_two_nodes(patch):
    """Pools will take this machine's first and last CPU for a node each. Returns those CPUs."""
    cpus = find_topology().cpus
    cores = PhysicalCore((cpus[0],), node=0), PhysicalCore((cpus[-1],), node=1)
    patch.setattr("forerun.backends.cpu.backend.find_topology", lambda: Topology(cores))
    return cpus[0], cpus[-1]


# hwloc. Two of its performance cores are favoured. The recording has the clocks, and not cpu_atom.
CORE_I7_1370P_BY_CLOCK = RecordedMachine(
    pairs(0, 11) + singles(12, 19),
    {0: span(0, 19)},
    "GenuineIntel",
    megahertz=[5000] * 4 + [5200] * 2 + [5000] * 2 + [5200] * 2 + [5000] * 2 + [3900] * 8,
)
CORE_I7_1370P = replace(CORE_I7_1370P_BY_CLOCK, small=span(12, 19), megahertz=[])
# hwloc, from a recording of CPUID.
CORE_ULTRA_5_225U = RecordedMachine(
    pairs(0, 3) + singles(4, 13), vendor="GenuineIntel", small=span(4, 13), uncached=[12, 13]
)
# hwloc. Two sockets each.
XEON_4108 = RecordedMachine(
    [[cpu, cpu + 16] for cpu in range(16)], {0: span(0, 7) + span(16, 23), 1: span(8, 15) + span(24, 31)}
)
XEON_6230 = RecordedMachine(
    [[cpu, cpu + 40] for cpu in range(40)], {node: list(range(node, 80, 4)) for node in range(4)}
)
# hwloc. Most CPUs are offline, and the last nodes are GPUs' memory.
POWER9 = RecordedMachine(
    [span(cpu, cpu + 3) for cpu in (0, 4, 8, 12, 88, 92, 96, 100)],
    {0: span(0, 87), 8: span(88, 175), **{node: [] for node in span(250, 255)}},
)
# hwloc. Its firmware puts every CPU in every node.
XEON_E5472 = RecordedMachine(singles(0, 7), {node: span(0, 7) for node in range(8)})
# hwloc.
NVIDIA_GB10 = RecordedMachine(
    singles(0, 19), capacity=[718] * 5 + [997] * 5 + [731] * 5 + [1017] * 4 + [1024]
)
# util-linux. A phone: Cortex-A510, A710 and A715, X3.
CORTEX_X3 = RecordedMachine(singles(0, 7), capacity=[280] * 3 + [855] * 4 + [1024])
# util-linux.
CORE_I7_1165G7 = RecordedMachine(
    [[cpu, cpu + 4] for cpu in range(4)], {}, "GenuineIntel", megahertz=[4700] * 8
)


def sysctl_of(*levels, **others):
    """Each level is a name, or None before macOS 13, and a number of cores."""
    entries = {f"hw.{name}": value for name, value in others.items()}
    for level, (name, cores) in enumerate(levels):
        entries["hw.nperflevels"] = len(levels)
        entries |= {f"hw.perflevel{level}.{key}": cores for key in ("physicalcpu", "logicalcpu")}
        if name:
            entries[f"hw.perflevel{level}.name"] = name
    packed = {
        k: f"{x}\0".encode() if isinstance(x, str) else struct.pack("=i", x) for k, x in entries.items()
    }
    return lambda name: packed.get(name, b"")


APPLE_M1 = sysctl_of((None, 4), (None, 4))
APPLE_M4 = sysctl_of(("Performance", 4), ("Efficiency", 6))
APPLE_M4_PRO = sysctl_of(("Performance", 10), ("Efficiency", 4))
APPLE_M5_MAX = sysctl_of(("Super", 6), ("Performance", 12))
