"""The expert maps that load balancing chooses."""

import numpy as np
import pytest

from appliance.distributed.expert_map import initial_expert_map, logical_to_physical, rebalance


def peak_load(expert_map, loads, ranks):
    """The load of the busiest rank."""
    load_per_copy = loads / np.bincount(expert_map)
    return load_per_copy[expert_map].reshape(ranks, -1).sum(1).max()


@pytest.mark.parametrize(
    ("experts", "redundant", "ranks"), [(8, 0, 2), (4, 4, 2), (7, 5, 4), (256, 32, 8)]
)
def test_every_expert_keeps_a_slot_and_no_round_makes_it_worse(experts, redundant, ranks):
    rng = np.random.default_rng(0)
    expert_map = initial_expert_map(experts, redundant)
    for _ in range(30):
        loads = rng.zipf(1.5, experts).clip(max=500) * rng.integers(0, 2, experts)
        new = rebalance(expert_map, loads, ranks)
        assert set(new) == set(range(experts))
        assert all(len(set(held)) == len(held) for held in new.reshape(ranks, -1))
        assert peak_load(new, loads, ranks) <= peak_load(expert_map, loads, ranks)
        slots = logical_to_physical(new, experts)
        assert (new[slots] == np.arange(experts)[:, None]).all()
        assert set(slots.flatten()) == set(range(len(new)))
        expert_map = new


def test_a_skewed_load_is_evened_and_an_even_one_moves_nothing():
    first = initial_expert_map(64, 8)
    loads = (10_000 / np.arange(1, 65)).astype(int)
    assert loads.sum() / 8 / peak_load(first, loads, 8) < 0.45
    assert loads.sum() / 8 / peak_load(rebalance(first, loads, 8), loads, 8) > 0.97
    plain = initial_expert_map(64, 0)
    assert (rebalance(plain, np.full(64, 9), 8) == plain).all()
