"""Selection of the ISA and the thread count."""

import math
import os

import pytest
import torch

from toolkit_kernels.cpu import NumbaKernels, host


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b\n", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        (
            "3:cpu,cpuacct:/x\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        (
            "3:cpu:/\n2:memory:/\n",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            math.inf,
        ),
    ],
)
def test_cpu_quota_is_the_minimum_over_the_cgroup_hierarchy(tmp_path, groups, files, cores):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.get_cpu_quota(tmp_path) == cores


def test_thread_count_defaults_to_affinity_and_quota(monkeypatch):
    monkeypatch.delenv("TOKENGLASS_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9000, 9006)), raising=False)
    for quota, threads in [(math.inf, 6), (2.5, 2), (0.2, 1)]:
        monkeypatch.setattr(host, "get_cpu_quota", lambda quota=quota: quota)
        assert host.resolve_num_threads(None) == threads
    monkeypatch.setenv("TOKENGLASS_THREADS", " 7 ")
    assert (host.resolve_num_threads(None), host.resolve_num_threads(3)) == (7, 3)


@pytest.mark.parametrize(
    ("features", "default", "portable"),
    [
        ("avx2 fma f16c", "avx2int16", "avx2"),
        ("avx2 fma f16c avx512f avx512bw", "avx512int16", "avx512"),
        ("avx2 fma f16c avx512f avx512bw avx512bf16", "avx512bf16", "avx512"),
    ],
)
def test_isa_selection_follows_cpu_features(monkeypatch, features, default, portable):
    monkeypatch.delenv("TOKENGLASS_TILE", raising=False)
    monkeypatch.setattr(host.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(host, "get_cpu_features", lambda: set(features.split()))
    assert host.select_isa(None) == default
    monkeypatch.setenv("TOKENGLASS_TILE", "Portable")
    assert host.select_isa(None) == portable


@pytest.mark.parametrize(
    ("features", "message"), [("avx2 fma f16c", "not 'avx512bf16'"), ("sse2", 'backend="torch"')]
)
def test_unsupported_isa_raises(monkeypatch, features, message):
    monkeypatch.setattr(host.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(host, "get_cpu_features", lambda: set(features.split()))
    with pytest.raises(ValueError, match=message):
        host.select_isa("avx512bf16")


@pytest.mark.parametrize("name", ["TOKENGLASS_THREADS", "TOKENGLASS_TILE"])
@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "99999"])
def test_invalid_environment_variable_error_names_it(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .*{value}"):
        NumbaKernels(torch.bfloat16)
