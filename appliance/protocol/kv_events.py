"""What an engine's cache stores and evicts, in the form that SGLang's consumers read."""

from msgspec import Struct


class BlockStored(Struct, frozen=True, tag=True):
    """Pages in a row, each the child of the one before."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str = "GPU"


class BlockRemoved(Struct, frozen=True, tag=True):
    block_hashes: list[int]
    medium: str = "GPU"


class AllBlocksCleared(Struct, frozen=True, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared
