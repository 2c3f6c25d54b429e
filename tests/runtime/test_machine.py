import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from forerun.runtime.machine import free_memory, usable_cpus, usable_threads

GB = 1 << 30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Lays out the files of a machine with 64 cores and 100 GB free."""
    if sys.platform != "linux":
        pytest.skip("cgroups are Linux's")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)

    def lay_out(membership, limits):
        files = {
            "proc/self/cgroup": membership,
            "proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {100 << 20} kB",
        }
        for name, content in (files | {f"sys/fs/cgroup/{name}": x for name, x in limits.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return lay_out


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "limits", "threads"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "290000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/a:b", {"pod/cpu.max": "300000 100000", "pod/a:b/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/job", quota("cpu/job", 200000), 2),
        ("3:cpu,cpuacct:/job", quota("cpu,cpuacct/job", 200000), 2),
        ("3:cpu:/seen/only/by/the/host\n0::/", quota("cpu", 400000), 4),
        ("3:cpu:/", quota("cpu", -1), 64),
        ("3:cpuset:/job\n2:cpu:/", quota("cpu/job", 100000), 64),
        ("nonsense\n0::/", {"cpu.max": "1 0"}, 64),
    ],
)
def test_threads_follow_the_quota(host, membership, limits, threads):
    assert usable_threads(host(membership, limits)) == threads


@pytest.mark.parametrize(
    ("membership", "limits", "free"),
    [
        ("0::/", {"memory.max": "max"}, 100),
        ("0::/", {"memory.max": 8 * GB, "memory.stat": f"anon {GB}\nfile {5 * GB}\nanon_thp {GB}"}, 7),
        ("0::/", {"memory.max": 8 * GB, "memory.stat": f"anon {GB}\nshmem {2 * GB}"}, 5),
        ("0::/", {"memory.max": "max", "memory.high": 3 * GB}, 3),
        ("0::/", {"memory.max": GB, "memory.stat": f"anon {2 * GB}"}, 0),
        ("0::/pod/job", {"pod/memory.max": 4 * GB, "pod/job/memory.max": 6 * GB}, 4),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 100),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 4 * GB, "memory/memory.stat": f"total_rss {GB}"}, 3),
    ],
)
def test_free_memory_follows_the_limit(host, membership, limits, free):
    assert free_memory(host(membership, limits)) == free * GB


def test_a_system_without_proc_still_gives_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path / "proc"), raising=False)
    assert usable_threads(tmp_path) >= 1
    assert free_memory(tmp_path) > 0


def test_on_a_mac_free_memory_is_what_is_available_and_not_the_total(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GB, available=5 * GB))
    assert free_memory(tmp_path) == 5 * GB


@pytest.mark.parametrize(("limit", "threads", "cpus"), [("max", 32, 64), (4000000, 32, 40), (800000, 8, 8)])
def test_hyper_threads_are_not_counted_under_any_quota(host, limit, threads, cpus):
    root = host("0::/", {"cpu.max": f"{limit} 100000"})
    for cpu in range(64):
        (folder := root / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 32},{cpu % 32 + 32}\n")
    assert (usable_threads(root), usable_cpus(root)) == (threads, cpus)
