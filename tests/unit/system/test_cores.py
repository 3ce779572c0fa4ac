"""Counting cores, under invented cgroups."""

import os

import pytest

from handrail.system.cores import usable_cores
from tests.support.servers import write_files

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/pod/box\n"
V2 = "0::/pod/box\n"


def v1_quota(group, quota_us):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": f"{quota_us}\n", f"{folder}/cpu.cfs_period_us": "50000\n"}


@pytest.fixture(autouse=True)
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V2, {"pod/box/cpu.max": "max 100000\n"}, 8),
        (V2, {"pod/box/cpu.max": "390000 100000\n"}, 3),
        (V2, {"pod/box/cpu.max": "10000 100000\n"}, 1),
        (V2, {"pod/box/cpu.max": "6400000 100000\n"}, 8),
        (V2, {"pod/box/cpu.max": "400000 100000\n", "pod/cpu.max": "200000 100000\n"}, 2),
        (V2, {"cpu.max": "200000 100000\n", "other/cpu.max": "100000 100000\n"}, 2),
        (V1, v1_quota("pod/box", -1), 8),
        (V1, v1_quota("pod/box", -1) | v1_quota("pod", 200000), 4),
        (V1, v1_quota(".", 100000) | v1_quota("other", 50000), 2),
    ],
)
def test_the_lowest_quota_above_a_process_counts_in_whole_cores(tmp_path, groups, files, cores):
    write_files(tmp_path, {"proc/self/cgroup": groups})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert usable_cores(tmp_path) == cores


def test_without_cgroups_affinity_decides(tmp_path):
    assert usable_cores(tmp_path) == 8
