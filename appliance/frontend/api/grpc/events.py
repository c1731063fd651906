"""SubscribeKvEvents: the stream of changes to the prefix cache, for a gateway's routing."""

import asyncio
import time
from collections.abc import AsyncGenerator
from types import MappingProxyType
from typing import Any

from smg_grpc_proto.generated import common_pb2

from appliance.access.keys import Scope
from appliance.frontend.api.grpc.methods import Rpc
from appliance.frontend.api.sglang.info import attention_dp_size
from appliance.protocol.kv_event_stream import EventBatch, subscribe_to_events
from appliance.protocol.kv_events import BlockRemoved, BlockStored, Event
from appliance.web.errors import ApiError, unavailable

_TICK_SECONDS = 0.1
_REPLAY_SECONDS = 5
_CACHE_LEVELS = MappingProxyType({"GPU": 0, "CPU_PINNED": 1, "DISK": 2})


async def subscribe(message: Any, rpc: Rpc) -> AsyncGenerator[Any]:
    """Streams the engines' batches of KV events, from a sequence number on.

    OUT_OF_RANGE and DATA_LOSS tell a gateway to forget what it knows, and to start from 0.
    """
    start = message.start_sequence_number
    addresses = rpc.frontend.service.engine.supervisor_status.engines
    _check_can_subscribe(rpc, start, num_engines=len(addresses))
    batches: asyncio.Queue[tuple[int, EventBatch]] = asyncio.Queue(1)

    async def read(address: str) -> None:
        # One more, which shows whether this engine has come that far and has lost nothing.
        async for item in subscribe_to_events(address, max(start - 1, 0)):
            await batches.put(item)

    readers = [asyncio.create_task(read(address)) for address in addresses]
    is_resuming = start > 0
    deadline = time.monotonic() + _REPLAY_SECONDS
    cannot_resume = f"the engine has no batch {start:,} to go on from: start from 0"
    try:
        while True:
            try:
                async with asyncio.timeout(_TICK_SECONDS):
                    number, batch = await batches.get()
            except TimeoutError:
                _check_still_valid(rpc, addresses)
                if is_resuming and time.monotonic() > deadline:
                    raise ApiError(416, cannot_resume) from None
                continue
            _check_still_valid(rpc, addresses)
            if is_resuming and number > start:
                raise ApiError(416, cannot_resume)
            is_resuming = False
            if number >= start:
                yield common_pb2.KvEventBatch(
                    sequence_number=number,
                    timestamp=batch.time,
                    dp_rank=batch.dp_rank,
                    events=map(_event, batch.events),
                )
    finally:
        for reader in readers:
            reader.cancel()


def _check_can_subscribe(rpc: Rpc, start: int, num_engines: int) -> None:
    config = rpc.frontend.config
    if reason := rpc.frontend.service.unavailable_reason:
        raise unavailable(reason)
    if config.model.is_encoder or config.public_settings["disable_radix_cache"]:
        raise ApiError(501, "this engine has no prefix cache to tell of")
    if attention_dp_size(config.public_settings) > 1:
        raise ApiError(501, "DP attention publishes no KV events")
    if start and num_engines > 1:
        raise ApiError(416, "each replica numbers its own batches: start from 0")


def _check_still_valid(rpc: Rpc, addresses: list[str]) -> None:
    """Ends the stream if its key was revoked, or if the cache that it tells of is gone."""
    rpc.request.app.state.authenticator.admit(rpc.request, [Scope.ADMIN])
    if rpc.frontend.service.is_draining:
        raise ApiError(410, "the server is shutting down, and its cache ends with it")
    if rpc.frontend.service.engine.supervisor_status.engines != addresses:
        raise ApiError(410, "an engine has died, and its cache with it: start from 0")


def _event(event: Event) -> dict[str, Any]:
    if not isinstance(event, BlockStored | BlockRemoved):
        return {"cleared": {}}
    level = _CACHE_LEVELS[event.medium]
    tier_fields = {"medium": event.medium, "tier": level + 1}
    if isinstance(event, BlockRemoved):
        return {
            "removed": {"block_hashes": event.block_hashes, "cache_level": level, **tier_fields}
        }
    size = event.block_size
    blocks = [
        {
            "block_hash": block_hash,
            "token_ids": [max(token, 0) for token in event.token_ids[i * size : (i + 1) * size]],
            "block_size": size,
            "lora_id": event.lora_id,
            "cache_level": level,
        }
        for i, block_hash in enumerate(event.block_hashes)
    ]
    return {
        "stored": {"blocks": blocks, "parent_block_hash": event.parent_block_hash, **tier_fields}
    }
