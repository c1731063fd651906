"""KV events: the blocks that the prefix cache stores and evicts.

This is SGLang's wire format, so the names of the classes and the order of the fields are fixed.
"""

from msgspec import Struct


class BlockStored(Struct, frozen=True, tag=True):
    """Consecutive blocks entered the cache, each the child of the one before."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str = "GPU"


class BlockRemoved(Struct, frozen=True, tag=True):
    """Blocks were evicted from the cache."""

    block_hashes: list[int]
    medium: str = "GPU"


class AllBlocksCleared(Struct, frozen=True, tag=True):
    """The cache was emptied."""


Event = BlockStored | BlockRemoved | AllBlocksCleared
