"""Expert maps, which say which logical expert lies in each physical slot of a layer.

Each expert-parallel rank has an equal run of slots, and no expert twice. With redundant experts,
there are more slots than experts, and the copies of an expert share its tokens.
"""

import numpy as np
from numpy.typing import NDArray

ExpertMap = NDArray[np.int64]
# Tokens go to an expert's copies round-robin, by their index in the step modulo this.
_ROUND_ROBIN_PERIOD = 64
_NUM_PASSES = 3  # A spare copy may first have to leave a rank that has the busy expert already.
_MIN_GAIN = 0.01  # Of the busiest rank's load, for a new map to be worth its copies.
_MIN_SWAP_GAIN = _MIN_GAIN / 10


def initial_expert_map(num_experts: int, num_redundant: int) -> ExpertMap:
    return np.arange(num_experts + num_redundant) % num_experts


def logical_to_physical(expert_map: ExpertMap, num_experts: int) -> NDArray[np.int64]:
    """The slot that takes a token, as [experts, the token's index modulo the number of columns]."""
    period = _ROUND_ROBIN_PERIOD if len(expert_map) > num_experts else 1
    num_copies = np.bincount(expert_map, minlength=num_experts)
    slots_by_expert = np.argsort(expert_map, kind="stable")
    first_copy = np.cumsum(num_copies) - num_copies
    chosen_copy = np.arange(period) % num_copies[:, None]
    return np.array(slots_by_expert[first_copy[:, None] + chosen_copy], np.int64)


def rebalance(expert_map: ExpertMap, loads: NDArray[np.int64], num_ranks: int) -> ExpertMap:
    """A map that lowers the busiest rank's load, given each expert's, or else the same map.

    It starts from the present map, so that few experts move.
    """
    present = expert_map.reshape(num_ranks, -1)
    candidate = present.copy()
    for _ in range(_NUM_PASSES):
        _replicate_busiest(candidate, loads)
        while _swap_once(candidate, loads):
            pass
    peak_before = _slot_loads(present, loads).sum(axis=1).max()
    peak_after = _slot_loads(candidate, loads).sum(axis=1).max()
    return candidate.flatten() if peak_after < peak_before * (1 - _MIN_GAIN) else expert_map


def _slot_loads(by_rank: ExpertMap, loads: NDArray[np.int64]) -> NDArray[np.float64]:
    """The load of each slot. Like `by_rank`, it is [ranks, slots of a rank]."""
    num_copies = np.bincount(by_rank.flatten(), minlength=len(loads))
    load_per_copy: NDArray[np.float64] = loads / num_copies
    return load_per_copy[by_rank]


def _replicate_busiest(by_rank: ExpertMap, loads: NDArray[np.int64]) -> None:
    """Turns spare copies of quiet experts into copies of busy ones, in place."""
    num_ranks = len(by_rank)
    wanted_copies = np.ones_like(loads)
    for _ in range(by_rank.size - len(loads)):
        load_per_copy = np.where(wanted_copies < num_ranks, loads / wanted_copies, -1)
        wanted_copies[np.argmax(load_per_copy)] += 1

    for expert in np.argsort(-loads, kind="stable"):
        while True:
            surplus = np.bincount(by_rank.flatten()) - wanted_copies
            if surplus[expert] >= 0:
                break
            rank_has_expert = (by_rank == expert).any(axis=1, keepdims=True)
            is_usable = (surplus[by_rank] > 0) & ~rank_has_expert
            if not is_usable.any():
                break
            rank_loads = _slot_loads(by_rank, loads).sum(axis=1, keepdims=True)
            slot_on_idlest_rank = np.argmin(np.where(is_usable, rank_loads, np.inf))
            by_rank.flat[slot_on_idlest_rank] = expert


def _swap_once(by_rank: ExpertMap, loads: NDArray[np.int64]) -> bool:
    """Makes the best swap between the busiest rank and another, in place, if any helps enough."""
    slot_loads = _slot_loads(by_rank, loads)
    rank_loads = slot_loads.sum(axis=1)
    busiest = int(rank_loads.argmax())

    # These have an entry for each swap: [slots of the busiest rank, ranks, slots of a rank].
    moved_load = slot_loads[busiest][:, None, None] - slot_loads
    peaks = np.maximum(rank_loads[busiest] - moved_load, rank_loads[:, None] + moved_load)
    other_has_expert = (by_rank[busiest][:, None, None] == by_rank).any(axis=2, keepdims=True)
    busiest_has_expert = np.isin(by_rank, by_rank[busiest])
    peaks[other_has_expert | busiest_has_expert] = np.inf

    if peaks.min() >= rank_loads[busiest] * (1 - _MIN_SWAP_GAIN):
        return False
    slot, other_rank, other_slot = np.unravel_index(peaks.argmin(), peaks.shape)
    expert = by_rank[busiest, slot]
    by_rank[busiest, slot] = by_rank[other_rank, other_slot]
    by_rank[other_rank, other_slot] = expert
    return True
