"""How the cache's events travel, and how a front follows them."""

from collections.abc import AsyncIterator

import msgspec
import zmq
import zmq.asyncio
from msgspec import Struct

from appliance.protocol.kv_events import Event

END_OF_REPLAY = (-1).to_bytes(8, signed=True)


class EventBatch(Struct, frozen=True, array_like=True):
    time: float
    events: list[Event]
    dp_rank: int


class LoadMetrics(Struct, frozen=True):
    request_active_slots: int
    request_total_slots: int
    kv_active_blocks: int
    kv_total_blocks: int
    num_requests_waiting: int
    gpu_cache_usage_perc: float
    gpu_prefix_cache_hit_rate: float
    data_parallel_rank: int


def private_addresses(engine_address: str) -> tuple[str, str]:
    """Where fronts hear the events of the engine at that address, and ask for earlier ones."""
    return f"{engine_address}-events", f"{engine_address}-replay"


async def subscribe_to_events(
    engine_address: str, start: int
) -> AsyncIterator[tuple[int, EventBatch]]:
    """Batches with their numbers: those from `start` on that the engine still has, then new ones.

    It never ends. A restarted engine has another address, and counts from 0.
    """
    decode, (events, replays) = (
        msgspec.msgpack.Decoder(EventBatch).decode,
        private_addresses(engine_address),
    )
    context = zmq.asyncio.Context.instance()
    with context.socket(zmq.SUB) as news, context.socket(zmq.DEALER) as replay:
        news.linger = replay.linger = 0
        news.subscribe(b"")
        news.connect(events)
        replay.connect(replays)
        while True:  # A subscriber can miss a batch, so news only tell us when to ask.
            await replay.send_multipart([b"", start.to_bytes(8)])
            while (frames := await replay.recv_multipart())[-2] != END_OF_REPLAY:
                start = int.from_bytes(frames[-2]) + 1
                yield start - 1, decode(frames[-1])
            await news.poll(1000)
            while await news.poll(0):
                await news.recv_multipart()
