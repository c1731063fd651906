import pytest
import torch

from appliance.config.errors import StartError
from appliance.config.host_memory import cgroup_memory
from appliance.runner import memory


def test_a_containers_limit_is_read(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 100\nfile 900\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert cgroup_memory(tmp_path) is None
    (tmp_path / "memory.max").write_text("5000\n")
    assert cgroup_memory(tmp_path) == (5000, 100)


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
