"""Encodes media items between the engine's steps, and keeps the most recent outputs."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from appliance.models.interfaces import MediaEncoder
from appliance.protocol.request import MediaItem, Request
from appliance.runner.sliced_call import Budget, CallThread, SlicedCall

_CACHE_BYTES = 256 << 20
_FALLBACK_TOKENS = 512  # Between two heartbeats, where a step has to wait for the tower.
_MIN_OPERATIONS = 256  # In one slice.
_Key = tuple[object, ...]


class Encoding:
    """One item's way through the tower: a `PendingMedia`. It is dropped once nobody holds it."""

    def __init__(self, item: MediaItem) -> None:
        self.item: MediaItem | None = item  # Until it is encoded.
        self.output: Tensor | None = None
        self.is_offline = True  # No online request has asked for it.

    def done(self) -> bool:
        return self.output is not None


class EncoderCache:
    """Runs the tower on one item at a time, online first. Tenants and salts share none."""

    def __init__(self, tower: MediaEncoder, device: torch.device, token_flops: int) -> None:
        """`token_flops` is the work of one prompt token in the decoder, the unit of budgets."""
        self._tower = tower
        self._device = device
        self._token_flops = token_flops
        self._thread = CallThread()
        self._num_flushes = 0
        self._held: WeakValueDictionary[_Key, Encoding] = WeakValueDictionary()
        self._recent: OrderedDict[_Key, Encoding] = OrderedDict()  # Finished ones.
        self._num_bytes = 0  # Of those.
        self._running: tuple[_Key, SlicedCall] | None = None

    def warm_up(self) -> None:
        """Encodes a blank item, since loading the tower's libraries would stall every stream."""
        encoding = self._held[()] = Encoding(self._tower.sample_item())
        self.output(encoding, heartbeat=lambda: None)
        self.clear()

    def fetch(self, request: Request, item: MediaItem, num_flushes: int) -> Encoding:
        """Returns an item's encoding, which is queued if it is new."""
        if num_flushes != self._num_flushes:
            self._num_flushes = num_flushes
            self.clear()
        key = request.identity.tenant, request.identity.salt, item.digest
        if key in self._recent:
            self._recent.move_to_end(key)
        encoding = self._held.setdefault(key, Encoding(item))
        encoding.is_offline &= request.is_offline
        return encoding

    def advance(self, num_tokens: int) -> None:
        """Does about as much work on the queue as so many prompt tokens are."""
        # A launch takes the host about as long as a prompt token takes a GPU.
        budget = Budget(num_tokens * self._token_flops, max(num_tokens, _MIN_OPERATIONS))
        if self._running and self._running[0] not in self._held:
            self._cancel()
        while not budget.is_spent and (running := self._running or self._start_next()):
            key, call = running
            call.advance(budget)
            if call.result is not None:
                self._running = None
                self._store(key, call.result)

    def output(self, encoding: Encoding, heartbeat: Callable[[], None]) -> Tensor:
        """Returns an item's embeddings. If the scheduler did not wait for them, this does."""
        while encoding.output is None:
            self.advance(_FALLBACK_TOKENS)
            heartbeat()
        return encoding.output

    def clear(self) -> None:
        self._cancel()
        for encoding in self._held.values():
            encoding.output = None
        self._held.clear()
        self._recent.clear()
        self._num_bytes = 0

    def _start_next(self) -> tuple[_Key, SlicedCall] | None:
        for key, encoding in sorted(self._held.items(), key=lambda entry: entry[1].is_offline):
            if encoding.item:
                call = SlicedCall(
                    partial(self._tower.encode, encoding.item), self._device, self._thread
                )
                self._running = key, call
                break
        return self._running

    def _cancel(self) -> None:
        if self._running:
            self._running[1].cancel()
        self._running = None

    def _store(self, key: _Key, output: Tensor) -> None:
        encoding = self._recent[key] = self._held[key]
        encoding.item = None
        encoding.output = output
        self._num_bytes += output.nbytes
        while self._num_bytes > _CACHE_BYTES and len(self._recent) > 1:
            _, oldest = self._recent.popitem(last=False)
            assert oldest.output is not None
            self._num_bytes -= oldest.output.nbytes
