"""What a sweep takes of its machine. Control groups are folders that the tests write, and so is the list of GPUs."""

import os
import platform
from unittest import mock

import psutil
import pytest
import torch

from sweeps.cluster import machine
from sweeps.programs.runner import JobRunner
from tests.scripted import bowl_space
from tests.support import InlinePool, read_csv, sweep_inline
from trainables import SettingError
from trainables.training.parallel import Ranks

GB = 2**30
LISTING = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aaa)
  MIG 3g.20gb     Device  0: (UUID: MIG-a1)
  MIG 1g.5gb      Device  1: (UUID: MIG-a2)
  MIG 1g.5gb      Device  2: (UUID: MIG-a3)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bbb)
"""


@pytest.fixture(autouse=True)
def large_node(tmp_path, monkeypatch):
    """128 cores and 500 GB, outside any job and any control group."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(128)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: mock.Mock(available=500 * GB))
    monkeypatch.setattr(machine, "PROCESS", tmp_path)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    with mock.patch.dict(os.environ, {"PATH": f"{tmp_path}:/bin"}, clear=True):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{LISTING}'")
        (tmp_path / "nvidia-smi").chmod(0o755)
        yield


def in_groups(folder, membership, mount, files):
    (folder / "cgroup").write_text(f"{membership}\n")
    (folder / "mountinfo").write_text(f"22 1 8:1 / / rw shared:1 - ext4 /dev/a rw\n{mount.format(folder / 'sys')}\n")
    for name, content in files.items():
        (folder / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "sys" / name).write_text(f"{content}\n")


VERSION_2 = "30 22 0:26 / {} rw shared:4 - cgroup2 cgroup2 rw"


def test_without_limits_the_whole_machine_counts(tmp_path):
    assert (machine.usable_cores(), machine.available_bytes()) == (128, 500 * GB)
    files = {"user/cpu.max": "max 100000", "user/memory.max": "max", "user/memory.current": GB}
    in_groups(tmp_path, "0::/user", VERSION_2, files)
    assert (machine.usable_cores(), machine.available_bytes()) == (128, 500 * GB)


def test_the_affinity_and_the_slurm_job_each_limit_the_cores(monkeypatch):
    os.environ["SLURM_CPUS_ON_NODE"] = "8"
    assert machine.usable_cores() == 8
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {5})
    assert machine.usable_cores() == 1


@pytest.mark.parametrize(("quota", "cores"), [(850_000, 8), (50_000, 1)])
def test_the_limits_of_a_group_further_up_hold_and_cached_files_count_as_free(tmp_path, quota, cores):
    files = {"job/cpu.max": f"{quota} 100000", "job/step/cpu.max": "max 100000", "job/step/memory.max": "max"}
    files |= {"job/memory.max": 16 * GB, "job/memory.current": 15 * GB}
    files["job/memory.stat"] = f"anon {5 * GB}\nactive_file {4 * GB}\ninactive_file {6 * GB}"
    in_groups(tmp_path, "0::/job/step", VERSION_2, files)
    assert (machine.usable_cores(), machine.available_bytes()) == (cores, 11 * GB)


def test_a_container_with_the_older_kind_of_groups_sees_its_own_at_the_mount(tmp_path):
    files = {"cpu.cfs_quota_us": 400_000, "cpu.cfs_period_us": 100_000, "memory.limit_in_bytes": 4 * GB}
    files |= {"memory.usage_in_bytes": 2 * GB, "memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}"}
    in_groups(tmp_path, "4:cpu,memory:/pods/one", "30 22 0:26 /pods/one {} ro - cgroup cgroup rw,cpu,memory", files)
    assert (machine.usable_cores(), machine.available_bytes()) == (4, 3 * GB)
    (tmp_path / "sys" / "cpu.cfs_quota_us").write_text("-1")
    assert machine.usable_cores() == 128


@pytest.mark.parametrize(
    ("visible", "handed_out", "count"),
    [
        (None, "MIG-a1,MIG-a2,MIG-a3,GPU-bbb", 4),
        ("0", "MIG-a1,MIG-a2,MIG-a3", 3),
        ("MIG-a2,MIG-a3", "MIG-a2,MIG-a3", 2),
        ("1", "1", None),
        ("", "", None),
    ],
)
def test_each_visible_mig_slice_counts_as_a_gpu(visible, handed_out, count):
    os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    os.environ.update(machine.gpu_variables())
    assert (os.environ["CUDA_VISIBLE_DEVICES"], machine.gpu_count()) == (handed_out, count)


def test_only_several_workers_on_mig_slices_are_refused():
    os.environ["CUDA_VISIBLE_DEVICES"] = "MIG-a1,MIG-a2"
    machine.refuse_unusable_gpus(None, workers=1)
    machine.refuse_unusable_gpus(0, workers=2)
    with pytest.raises(SettingError, match="workers=2 cannot train on MIG slices"):
        machine.refuse_unusable_gpus(None, workers=2)
    with pytest.raises(SettingError, match="MIG"):  # on a cluster that was joined, the worker is the first to know
        machine.show_slot_gpus(1, workers=2)
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
    machine.refuse_unusable_gpus(None, workers=2)


def test_apple_silicon_has_no_gpu_to_hand_out_and_says_so_if_asked_for_one(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert machine.gpu_count() == 0
    machine.refuse_unusable_gpus(None, workers=1)
    with pytest.raises(SettingError, match="gpus=1 .* Apple Silicon"):
        machine.refuse_unusable_gpus(1, workers=1)


def test_ray_takes_the_amd_gpus_that_slurm_has_given():
    from ray._private.accelerators import AMDGPUAcceleratorManager

    os.environ.update(ROCR_VISIBLE_DEVICES="4,6", CUDA_VISIBLE_DEVICES="")
    os.environ.update(machine.gpu_variables())
    assert AMDGPUAcceleratorManager.get_current_process_visible_accelerator_ids() == ["0", "1"]


def test_on_rocm_a_workers_device_number_counts_among_the_gpus_that_hip_shows():
    os.environ.update(HIP_VISIBLE_DEVICES="3", CUDA_VISIBLE_DEVICES="2,3")  # as Ray and Ray Train leave them
    machine.show_slot_gpus(1, workers=2)
    assert os.environ["HIP_VISIBLE_DEVICES"] == "2,3"


def test_a_worker_without_gpus_sees_none_of_its_nodes():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
    machine.show_slot_gpus(0, workers=1)
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["HIP_VISIBLE_DEVICES"]) == ("", "")


def test_a_slot_opens_no_cuda_context_for_a_script(tmp_path, monkeypatch):
    """A GPU in exclusive mode has room for one, which the script needs."""
    (tmp_path / "code").mkdir()
    opened = []
    for name in ("set_device", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: opened.append(arguments))
    pool = InlinePool()
    pool.runner = JobRunner(Ranks(device=torch.device("cuda", 0)))
    folder = sweep_inline(bowl_space(tmp_path / "code"), "trials=1", pool=pool)
    assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete"] and opened == []
