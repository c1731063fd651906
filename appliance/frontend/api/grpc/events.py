"""SubscribeKvEvents"""

import asyncio
import time
from collections.abc import AsyncGenerator
from types import MappingProxyType
from typing import Any

from smg_grpc_proto.generated import common_pb2

from appliance.access.keys import Scope
from appliance.frontend.api.grpc.methods import Rpc
from appliance.frontend.api.sglang.info import attention_groups
from appliance.protocol.kv_event_stream import EventBatch, subscribe_to_events
from appliance.protocol.kv_events import BlockRemoved, BlockStored, Event
from appliance.web.errors import ApiError, unavailable

_TICK_SECONDS = 0.1
_REPLAY_SECONDS = 5
_LEVELS = MappingProxyType({"GPU": 0, "CPU_PINNED": 1, "DISK": 2})


async def subscribe(asked: Any, rpc: Rpc) -> AsyncGenerator[Any]:
    """OUT_OF_RANGE and DATA_LOSS tell a gateway to forget what it knows, and to start from 0."""
    service, start = rpc.frontend.service, asked.start_sequence_number
    settings = rpc.frontend.config.public_settings
    if unavailable_reason := service.unavailable_reason:
        raise unavailable(unavailable_reason)
    if rpc.frontend.config.model.is_encoder or settings["disable_radix_cache"]:
        raise ApiError(501, "this engine has no prefix cache to tell of")
    if attention_groups(settings) > 1:
        raise ApiError(501, "DP attention publishes no KV events")
    addresses = service.engine.supervisor_status.engines
    if start and addresses[1:]:
        raise ApiError(416, "each replica numbers its own batches: start from 0")
    batches: asyncio.Queue[tuple[int, EventBatch]] = asyncio.Queue(1)

    async def read(address: str) -> None:
        # One more, which shows whether this engine has come that far and has lost nothing.
        async for item in subscribe_to_events(address, max(start - 1, 0)):
            await batches.put(item)

    readers = [asyncio.create_task(read(address)) for address in addresses]
    is_resuming, deadline = bool(start), time.monotonic() + _REPLAY_SECONDS
    try:
        while True:
            try:
                async with asyncio.timeout(_TICK_SECONDS):
                    number, batch = await batches.get()
            except TimeoutError:
                number, batch = -1, None
            _check_still_valid(rpc, addresses)
            if is_resuming and (number > start if batch else time.monotonic() > deadline):
                raise ApiError(
                    416, f"the engine has no batch {start:,} to go on from: start from 0"
                )
            is_resuming = is_resuming and not batch
            if batch and number >= start:
                yield common_pb2.KvEventBatch(
                    sequence_number=number,
                    timestamp=batch.time,
                    dp_rank=batch.dp_rank,
                    events=map(_event, batch.events),
                )
    finally:
        for reader in readers:
            reader.cancel()


def _check_still_valid(rpc: Rpc, addresses: list[str]) -> None:
    rpc.request.app.state.authenticator.admit(rpc.request, [Scope.ADMIN])
    if rpc.frontend.service.is_draining:
        raise ApiError(410, "the server is shutting down, and its cache ends with it")
    if rpc.frontend.service.engine.supervisor_status.engines != addresses:
        raise ApiError(410, "an engine has died, and its cache with it: start from 0")


def _event(event: Event) -> dict[str, Any]:
    if not isinstance(event, BlockStored | BlockRemoved):
        return {"cleared": {}}
    level = _LEVELS[event.medium]
    place = {"medium": event.medium, "tier": level + 1}
    if isinstance(event, BlockRemoved):
        return {"removed": {"block_hashes": event.block_hashes, "cache_level": level, **place}}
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
    return {"stored": {"blocks": blocks, "parent_block_hash": event.parent_block_hash, **place}}
