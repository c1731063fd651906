"""Chooses the replica that serves a request."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import count
from typing import Literal

from msgspec import Struct

from appliance.protocol.request import Request

_BLOCK = 64  # Tokens.
_REMEMBERED = 1 << 17  # Blocks.
# A replica is passed over, whatever it has cached, if its load exceeds the least by both of these.
_SLACK, _RATIO = 8, 1.5


class ReplicaRouting(Struct, frozen=True):
    method: Literal["cache_aware", "least_load", "round_robin"] = "cache_aware"
    is_shared: bool = False  # Other fronts route too, and we do not see what they send.


class ReplicaRouter:
    def __init__(self, routing: ReplicaRouting) -> None:
        self._routing = routing
        self._turns = count()
        self._sent: OrderedDict[int, int] = OrderedDict()  # From a prefix's hash to its replica.

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """`loads` has the sequences of each replica that takes requests."""
        replicas = list(loads)
        turn = next(self._turns) % len(replicas)
        if self._routing.method == "round_robin":
            return replicas[turn]
        chosen = min(replicas[turn:] + replicas[:turn], key=loads.__getitem__)
        if self._routing.method == "least_load" or not (prefixes := _prefixes(request)):
            return chosen
        known = (self._sent[prefix] for prefix in reversed(prefixes) if prefix in self._sent)
        agreed = replicas[prefixes[0] % len(replicas)] if self._routing.is_shared else chosen
        home, least = next(known, agreed), loads[chosen]
        if home in loads and loads[home] <= max(least + _SLACK, least * _RATIO):
            chosen = home
        for prefix in reversed(prefixes):
            self._sent[prefix] = chosen
            self._sent.move_to_end(prefix)
        while len(self._sent) > _REMEMBERED:
            self._sent.popitem(last=False)
        return chosen


def _prefixes(request: Request) -> list[int]:
    """Python hashes numbers alike in every process, but not text."""
    identity, prompt, hashes = request.identity, request.prompt, list[int]()
    last = hash(tuple(repr(identity).encode()))
    for start in range(0, len(prompt) - _BLOCK + 1, _BLOCK):
        hashes.append(last := hash((last, *prompt[start : start + _BLOCK])))
    return hashes
