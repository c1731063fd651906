import pytest
import torch

from appliance.config.errors import StartError
from appliance.config.host_memory import cgroup_folders, cgroup_memory
from appliance.runner import memory


def test_a_containers_limit_is_read(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 100\nfile 900\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert cgroup_memory(tmp_path) is None
    (tmp_path / "memory.max").write_text("5000\n")
    assert cgroup_memory(tmp_path) == (5000, 100)
    (tmp_path / "memory.stat").write_text("anon 100\nfile 900\nshmem 30\n")
    assert cgroup_memory(tmp_path) == (5000, 130)


def test_a_limit_is_found_above_the_processs_own_cgroup(tmp_path):
    job = tmp_path / "memory/slurm/job"
    (job / "step").mkdir(parents=True)
    (job / "memory.limit_in_bytes").write_text("7000\n")
    (job / "memory.stat").write_text("total_rss 200\ntotal_shmem 5\ntotal_cache 900\n")
    membership = tmp_path / "cgroup"
    membership.write_text("5:pids:/other\n4:memory:/slurm/job/step\n0::/system.slice/a.service\n")
    folders = cgroup_folders(tmp_path, membership)
    assert list(filter(None, map(cgroup_memory, folders))) == [(7000, 205)]
    assert {tmp_path, tmp_path / "system.slice", tmp_path / "system.slice/a.service"} < {*folders}


def test_the_pool_is_sized_from_what_is_free(monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setattr(memory, "free_and_total", lambda device: (1000, 2000))
    assert memory.kv_budget(cpu, weights=100, working=100, fraction=None) == 200
    assert memory.kv_budget(cpu, weights=100, working=100, fraction=0.25) == 400
    assert memory.kv_budget(cpu, weights=100, working=100, fraction=1.0) == 800
    assert memory.kv_budget(cpu, weights=100, working=100, fraction=None, utilization=0.25) == 300
    for weights, fraction in (950, None), (100, 0.01):
        with pytest.raises(StartError, match="too little memory"):
            memory.kv_budget(cpu, weights, 100, fraction)
