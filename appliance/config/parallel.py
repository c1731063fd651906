"""How one model is divided among ranks."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace


class Share(NamedTuple):
    """One of `size` equal parts."""

    number: int = 0
    size: int = 1


class ParallelConfig(Struct, frozen=True):
    """One rank. Rank 0 also schedules, embeds, drafts and samples."""

    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1
    ep_size: int = 1
    attn_dp_size: int = 1  # Parts of `tp`, each of which attends to sequences of its own.
    redundant: int = 0  # Copies of experts in each layer.

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def attn_dp_rank(self) -> int:
        return self.rank % self.tp_size // (self.tp_size // self.attn_dp_size)

    @property
    def mlp(self) -> Share:
        return Share(self.rank % self.tp_size, self.tp_size)

    @property
    def heads(self) -> Share:
        return Share(self.rank % (size := self.tp_size // self.attn_dp_size), size)

    @property
    def experts(self) -> Share:
        """Which of them it holds,"""
        return Share(self.rank % self.tp_size // (self.tp_size // self.ep_size), self.ep_size)

    @property
    def expert_width(self) -> Share:
        """and which part of each."""
        return Share(self.rank % (size := self.tp_size // self.ep_size), size)

    def at(self, rank: int) -> "ParallelConfig":
        return replace(self, rank=rank)

    def layers(self, total: int) -> range:
        """The first stage has the output head too, and so no more layers than any other."""
        return range(
            total * self.pp_rank // self.pp_size, total * (self.pp_rank + 1) // self.pp_size
        )


SINGLE_RANK = ParallelConfig()


class RendezvousConfig(Struct, frozen=True):
    """Where an engine's ranks find one another."""

    address: str = ""  # A Unix socket's path; or with several machines, HOST:PORT.
    is_remote: bool = False
    seconds: float = 1800
    shares_gpu: bool = False
    neighbours: int = 1  # Ranks of all engines that share this machine.


class BalanceConfig(Struct, frozen=True):
    folder: str = ""  # For the recorder's dumps.
    interval: int = 0  # Steps between two rounds of moves; 0 only counts.
    threshold: float = 1.0
