"""Which expert lies in which slot. Each rank has an equal run of slots, and no expert twice."""

import numpy as np
from numpy.typing import NDArray

ExpertMap = NDArray[np.int64]  # The expert in each slot of one layer.
TURNS = 64  # Tokens take an expert's copies in turn, by their index in the step modulo this.
_PASSES = 3  # A spare copy may first have to leave a rank that has the busy expert already.
_LEAST_GAIN = 0.01  # Of the busiest rank's load, for a change to be worth its copies.


def initial_expert_map(experts: int, redundant: int) -> ExpertMap:
    return np.arange(experts + redundant) % experts


def slots_by_turn(expert_map: ExpertMap, experts: int) -> NDArray[np.int64]:
    """[experts, turns]: the slot that a token goes to."""
    copies = np.bincount(expert_map, minlength=experts)
    turns = np.arange(TURNS if len(expert_map) > experts else 1)
    first = np.cumsum(copies) - copies
    indices = first[:, None] + turns % copies[:, None]
    return np.array(np.argsort(expert_map, kind="stable")[indices], np.int64)


def rebalance(expert_map: ExpertMap, loads: NDArray[np.int64], ranks: int) -> ExpertMap:
    """Improves on the placement that there is, so that few experts move."""
    better = expert_map.reshape(ranks, -1).copy()
    for _ in range(_PASSES):
        _copy_the_busiest(better, loads)
        while _swap_once(better, loads):
            pass
    before, after = (
        _slot_loads(p.reshape(ranks, -1), loads).sum(1).max() for p in (expert_map, better)
    )
    return better.flatten() if after < before * (1 - _LEAST_GAIN) else expert_map


def _slot_loads(held: ExpertMap, loads: NDArray[np.int64]) -> NDArray[np.float64]:
    shares: NDArray[np.float64] = loads / np.bincount(held.flatten(), minlength=len(loads))
    return shares[held]


def _copy_the_busiest(held: ExpertMap, loads: NDArray[np.int64]) -> None:
    """`held` is [ranks, slots]. Spare copies of quiet experts become copies of busy ones."""
    wanted = np.ones_like(loads)
    for _ in range(held.size - len(loads)):
        wanted[np.argmax(np.where(wanted < len(held), loads / wanted, -1))] += 1
    for expert in np.argsort(-loads, kind="stable"):
        while (surplus := np.bincount(held.flatten()) - wanted)[expert] < 0:
            is_spare = (surplus[held] > 0) & ~(held == expert).any(1, keepdims=True)
            if not is_spare.any():
                break
            totals = _slot_loads(held, loads).sum(1, keepdims=True)
            held.flat[np.argmin(np.where(is_spare, totals, np.inf))] = expert


def _swap_once(held: ExpertMap, loads: NDArray[np.int64]) -> bool:
    """Of one of the busiest rank's experts with the one elsewhere that helps most."""
    each = _slot_loads(held, loads)
    totals = each.sum(1)
    top = int(totals.argmax())
    shift = each[top][:, None, None] - each  # [its slots, ranks, slots]
    peaks = np.maximum(totals[top] - shift, totals[:, None] + shift)
    is_there = (held[top][:, None, None] == held).any(2, keepdims=True)
    peaks[is_there | np.isin(held, held[top])] = np.inf
    slot, *other = np.unravel_index(peaks.argmin(), peaks.shape)
    if peaks.min() >= totals[top] * (1 - _LEAST_GAIN / 10):
        return False
    held[top, slot], held[*other] = held[*other], held[top, slot]
    return True
