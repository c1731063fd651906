"""The ZMQ stream of an engine's KV events, and a frontend's subscription to it."""

from collections.abc import AsyncIterator

import msgspec
import zmq
import zmq.asyncio
from msgspec import Struct

from appliance.protocol.kv_events import Event

END_OF_REPLAY = (-1).to_bytes(8, signed=True)  # In place of a sequence number.
_POLL_MILLISECONDS = 1000


class EventBatch(Struct, frozen=True, array_like=True):
    """The KV events that an engine publishes together, under one sequence number."""

    time: float
    events: list[Event]
    dp_rank: int


class LoadMetrics(Struct, frozen=True):
    """An engine's load, as it is published to KV-aware routers. The field names are theirs."""

    request_active_slots: int
    request_total_slots: int
    kv_active_blocks: int
    kv_total_blocks: int
    num_requests_waiting: int
    gpu_cache_usage_perc: float
    gpu_prefix_cache_hit_rate: float
    data_parallel_rank: int


def private_addresses(engine_address: str) -> tuple[str, str]:
    """The addresses at which an engine publishes its events to frontends, and replays them."""
    return f"{engine_address}-events", f"{engine_address}-replay"


async def subscribe_to_events(
    engine_address: str, start: int
) -> AsyncIterator[tuple[int, EventBatch]]:
    """Yields batches with their sequence numbers: those buffered from `start` on, then new ones.

    The stream never ends. A restarted engine has another address, and counts from 0.
    """
    decoder = msgspec.msgpack.Decoder(EventBatch)
    publish_address, replay_address = private_addresses(engine_address)
    context = zmq.asyncio.Context.instance()
    with context.socket(zmq.SUB) as subscriber, context.socket(zmq.DEALER) as replay:
        subscriber.linger = replay.linger = 0
        subscriber.subscribe(b"")
        subscriber.connect(publish_address)
        replay.connect(replay_address)
        while True:
            await replay.send_multipart([b"", start.to_bytes(8)])
            while True:
                *_, number_frame, payload = await replay.recv_multipart()
                if number_frame == END_OF_REPLAY:
                    break
                sequence_number = int.from_bytes(number_frame)
                start = sequence_number + 1
                yield sequence_number, decoder.decode(payload)
            # A subscriber can miss a batch, so a published one only prompts the next replay.
            await subscriber.poll(_POLL_MILLISECONDS)
            while await subscriber.poll(0):
                await subscriber.recv_multipart()
