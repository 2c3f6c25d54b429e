import os
import sys
import time
from contextlib import suppress
from dataclasses import replace

import pytest
from backends import machines
from backends.machines import RecordedMachine, pairs, singles, span

from forerun import LLM
from forerun.backends.cpu.topology import (
    CoreKind,
    bind_threads,
    default_threads,
    find_topology,
    linux,
    macos,
    windows,
)


@pytest.fixture
def on_linux(tmp_path):
    return lambda machine, allowed=None: linux.topology(
        machine.write_sysfs(tmp_path), allowed or machine.cpus
    )


def on_windows(machine, allowed=None):
    return windows.topology(machine.windows_records(), allowed)


@pytest.fixture(params=["linux", "windows"])
def found(request, on_linux):
    return on_linux if request.param == "linux" else on_windows


def kinds(topology):
    return [topology.count(kind) for kind in CoreKind]


def bound(topology, threads=None):
    return [str(binding) for binding in bind_threads(topology, threads or default_threads(topology))]


def test_a_hybrid_intel_runs_on_its_performance_cores(found):
    topology = found(machines.CORE_I7_1370P)
    assert kinds(topology) == [6, 8, 0]
    assert bound(topology) == ["6 on node 0 (CPUs 0-11)"]


def test_clocks_tell_intels_kinds_apart_and_favoured_cores_are_no_kind(on_linux):
    assert bound(on_linux(machines.CORE_I7_1370P_BY_CLOCK)) == ["6 on node 0 (CPUs 0-11)"]


def test_amds_compact_cores_count_on_linux(on_linux):
    hand_built = RecordedMachine(pairs(0, 23), vendor="AuthenticAMD", megahertz=[5100] * 8 + [3300] * 16)
    assert kinds(on_linux(hand_built)) == [12, 0, 0]


@pytest.mark.parametrize("threads", [1, 2, 5, 7, 14, 20, 100])
def test_other_pools_on_a_hybrid_chip_are_left_to_the_system(found, threads):
    assert bound(found(machines.CORE_I7_1370P), threads) == []


def test_two_performance_cores_get_help_but_not_from_the_low_power_ones(found):
    topology = found(machines.CORE_ULTRA_5_225U)
    assert kinds(topology) == [2, 8, 2]
    assert bound(topology) == ["10 on node 0 (CPUs 0-11)"]


@pytest.mark.parametrize(
    ("machine", "counts", "binding"),
    [
        (machines.NVIDIA_GB10, [10, 10, 0], "10 on node 0 (CPUs 5-9,15-19)"),
        (machines.CORTEX_X3, [5, 0, 3], "5 on node 0 (CPUs 3-7)"),
    ],
)
def test_arms_big_cores_are_found_though_their_capacities_differ(on_linux, machine, counts, binding):
    topology = on_linux(machine)
    assert (kinds(topology), bound(topology)) == (counts, [binding])


@pytest.mark.parametrize("threads", [None, 1, 2, 8, 64])
def test_one_node_of_equal_cores_is_left_alone(found, threads):
    topology = found(machines.CORE_I7_1165G7)
    assert (default_threads(topology), bound(topology, threads)) == (4, [])


@pytest.mark.parametrize(("cpus", "threads"), [(2, 2), (4, 4), (6, 4), (8, 4), (10, 5), (32, 16)])
def test_a_small_virtual_machine_keeps_its_hyper_threads(found, cpus, threads):
    assert default_threads(found(RecordedMachine(pairs(0, cpus - 1)))) == threads


@pytest.mark.parametrize(
    ("threads", "shares"), [(None, (8, 8)), (4, (2, 2)), (7, (4, 3)), (32, (16, 16)), (1024, (512, 512))]
)
def test_two_sockets_share_the_threads(found, threads, shares):
    wanted = [f"{shares[0]} on node 0 (CPUs 0-7,16-23)", f"{shares[1]} on node 1 (CPUs 8-15,24-31)"]
    assert bound(found(machines.XEON_4108), threads) == wanted


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_small_pool_on_two_sockets_is_left_to_the_system(found, threads):
    assert bound(found(machines.XEON_4108), threads) == []


def test_nodes_whose_cpus_alternate(on_linux):
    bindings = bind_threads(on_linux(machines.XEON_6230), 40)
    assert [(x.threads, x.node, len(x.cpus)) for x in bindings] == [(10, node, 20) for node in range(4)]
    assert all(cpu % 4 == x.node for x in bindings for cpu in x.cpus)


def test_nodes_keep_their_numbers_and_those_without_cpus_are_ignored(on_linux):
    assert bound(on_linux(machines.POWER9)) == ["4 on node 0 (CPUs 0-15)", "4 on node 8 (CPUs 88-103)"]


def test_firmware_that_lists_each_cpu_in_each_node_gives_one_node(on_linux):
    assert on_linux(machines.XEON_E5472).nodes == [0]


@pytest.mark.parametrize(
    ("machine", "allowed", "threads", "bindings"),
    [
        (machines.XEON_4108, span(8, 15) + span(24, 31), 8, []),
        (machines.XEON_4108, span(18, 25), 8, ["6 on node 0 (CPUs 18-23)", "2 on node 1 (CPUs 24-25)"]),
        (machines.XEON_4108, [3, 19], 2, []),
        (machines.CORE_I7_1370P, span(12, 19), 8, []),
        (machines.CORE_I7_1370P, span(0, 11), 6, []),
        (machines.CORE_ULTRA_5_225U, [12, 13], 2, []),
    ],
)
def test_only_the_cpus_of_the_affinity_count(found, machine, allowed, threads, bindings):
    topology = found(machine, set(allowed))
    assert (topology.cpus, default_threads(topology), bound(topology)) == (allowed, threads, bindings)


def test_a_node_that_spans_windows_groups_is_bound_group_by_group():
    hand_built = RecordedMachine(pairs(0, 47) + pairs(64, 111))
    assert bound(on_windows(hand_built)) == ["24 on node 0 (CPUs 0-47)", "24 on node 0 (CPUs 64-111)"]
    sockets = replace(hand_built, nodes={0: span(0, 47), 1: span(64, 111)})
    assert bound(on_windows(sockets)) == ["24 on node 0 (CPUs 0-47)", "24 on node 1 (CPUs 64-111)"]


@pytest.mark.parametrize(
    ("sysctl", "counts", "threads"),
    [
        (machines.APPLE_M1, [4, 4, 0], 4),
        (machines.APPLE_M4, [4, 6, 0], 4),
        (machines.APPLE_M4_PRO, [10, 4, 0], 10),
        (machines.APPLE_M5_MAX, [18, 0, 0], 18),
        (machines.sysctl_of(physicalcpu=6, logicalcpu=12), [6, 0, 0], 6),  # an Intel Mac, built by hand
    ],
)
def test_a_mac_counts_its_performance_cores_and_binds_nothing(sysctl, counts, threads):
    topology = macos.topology(sysctl)
    assert (kinds(topology), default_threads(topology), bound(topology)) == (counts, threads, [])


def test_a_sandbox_that_hides_sysfs_has_a_core_for_each_cpu(tmp_path):
    topology = linux.topology(tmp_path, set(range(8)))
    assert (kinds(topology), bound(topology)) == ([8, 0, 0], [])


@pytest.mark.parametrize("capacity", [[0] * 4, [1024, 1024, "", 300], [1024, "<unknown>", 300, 300]])
def test_speeds_that_some_cpu_lacks_are_not_used(on_linux, capacity):
    assert kinds(on_linux(RecordedMachine(singles(0, 3), capacity=capacity))) == [4, 0, 0]


def test_this_machine_has_the_cpus_that_python_counts():
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    assert len(set(find_topology().cpus)) == cpus


@pytest.mark.skipif(sys.platform != "linux", reason="it reads each thread's affinity from Linux")
def test_a_models_workers_are_bound_and_no_other_thread_stays_so(tiny_folder, monkeypatch):
    everywhere, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    if len(everywhere) < 2:
        pytest.skip("it needs two CPUs")
    first, last = machines.pretend_two_nodes(monkeypatch)

    def narrowed():
        found = []
        for thread in set(os.listdir("/proc/self/task")) - before:
            with suppress(ProcessLookupError):  # one of the loader's has just ended
                found.append(os.sched_getaffinity(int(thread)))
        return sorted(sorted(cpus) for cpus in found if cpus != everywhere)

    with LLM(tiny_folder, threads=5, draft="off") as llm:
        llm.score([3, 4, 5, 6])
        wanted, deadline = [[first]] * 2 + [[last]] * 2, time.monotonic() + 30
        while narrowed() != wanted and time.monotonic() < deadline:  # a worker binds itself as it starts
            time.sleep(0.01)
        assert narrowed() == wanted
        assert os.sched_getaffinity(0) == everywhere
