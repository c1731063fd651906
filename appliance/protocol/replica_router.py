"""Chooses the data-parallel replica that serves a request."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import count
from typing import Literal

from msgspec import Struct

from appliance.protocol.request import Request

_BLOCK_TOKENS = 64
_MAX_REMEMBERED_BLOCKS = 1 << 17
# A replica is passed over, whatever it has cached, if its load exceeds the idlest's by both.
_MAX_EXTRA_SEQUENCES = 8
_MAX_LOAD_RATIO = 1.5


class ReplicaRouting(Struct, frozen=True):
    """The load-balancing policy across replicas."""

    method: Literal["cache_aware", "least_load", "round_robin"] = "cache_aware"
    is_shared: bool = False  # Other frontends route too, and we do not see what they send.


class ReplicaRouter:
    """One frontend's load balancer.

    `cache_aware` sends a request where its longest prefix went before, unless that replica is
    much busier than the idlest.
    """

    def __init__(self, routing: ReplicaRouting) -> None:
        self._routing = routing
        self._request_counter = count()
        self._replica_by_prefix: OrderedDict[int, int] = OrderedDict()  # An LRU, by hash.

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """Chooses among the keys of `loads`, which has each replica's number of sequences."""
        replicas = list(loads)
        start = next(self._request_counter) % len(replicas)
        if self._routing.method == "round_robin":
            return replicas[start]
        rotated = replicas[start:] + replicas[:start]  # So that ties go round-robin.
        idlest = min(rotated, key=lambda replica: loads[replica])
        if self._routing.method == "least_load":
            return idlest
        prefix_hashes = _prefix_hashes(request)
        if not prefix_hashes:
            return idlest

        preferred = self._find_longest_prefix(prefix_hashes)
        if preferred is None and self._routing.is_shared:
            preferred = replicas[prefix_hashes[0] % len(replicas)]  # All frontends agree on it.
        max_load = max(loads[idlest] + _MAX_EXTRA_SEQUENCES, loads[idlest] * _MAX_LOAD_RATIO)
        chosen = idlest
        if preferred is not None and preferred in loads and loads[preferred] <= max_load:
            chosen = preferred
        self._remember(prefix_hashes, chosen)
        return chosen

    def _find_longest_prefix(self, prefix_hashes: list[int]) -> int | None:
        """The replica that last got the longest of these prefixes, if any did."""
        for prefix_hash in reversed(prefix_hashes):
            if prefix_hash in self._replica_by_prefix:
                return self._replica_by_prefix[prefix_hash]
        return None

    def _remember(self, prefix_hashes: list[int], replica: int) -> None:
        for prefix_hash in reversed(prefix_hashes):  # So that the longest is forgotten first.
            self._replica_by_prefix[prefix_hash] = replica
            self._replica_by_prefix.move_to_end(prefix_hash)
        while len(self._replica_by_prefix) > _MAX_REMEMBERED_BLOCKS:
            self._replica_by_prefix.popitem(last=False)


def _prefix_hashes(request: Request) -> list[int]:
    """The hash of the prompt up to the end of each full block.

    Only numbers are hashed, since Python's hash of a string differs between processes.
    """
    prompt = request.prompt
    prefix_hash = hash(tuple(repr(request.identity).encode()))
    hashes = []
    for start in range(0, len(prompt) - _BLOCK_TOKENS + 1, _BLOCK_TOKENS):
        prefix_hash = hash((prefix_hash, *prompt[start : start + _BLOCK_TOKENS]))
        hashes.append(prefix_hash)
    return hashes
