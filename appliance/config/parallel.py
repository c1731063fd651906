"""How one model is divided among ranks, and how those ranks find one another."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace


class GroupRank(NamedTuple):
    """A rank's index in a group of ranks that divide something evenly, and that group's size."""

    rank: int = 0
    size: int = 1


class ParallelConfig(Struct, frozen=True, kw_only=True):
    """One rank, and the parallel sizes of its engine.

    Ranks are numbered stage by stage. Rank 0 also schedules, embeds, drafts and samples.
    """

    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1
    ep_size: int = 1  # It divides `tp_size`.
    attn_dp_size: int = 1  # It divides `tp_size`. Each part attends to sequences of its own.
    num_redundant_experts: int = 0  # In each MoE layer.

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
    def tp(self) -> GroupRank:
        """Among all ranks of its pipeline stage, which divide a dense MLP."""
        return GroupRank(self.rank % self.tp_size, self.tp_size)

    @property
    def attn_tp(self) -> GroupRank:
        """Among the ranks that divide attention's heads."""
        size = self.tp_size // self.attn_dp_size
        return GroupRank(self.rank % size, size)

    @property
    def moe_ep(self) -> GroupRank:
        """Among the ranks that hold different routed experts."""
        return GroupRank(self.tp.rank // self.moe_tp.size, self.ep_size)

    @property
    def moe_tp(self) -> GroupRank:
        """Among the ranks that divide the width of the same routed experts."""
        size = self.tp_size // self.ep_size
        return GroupRank(self.rank % size, size)

    def with_rank(self, rank: int) -> "ParallelConfig":
        return replace(self, rank=rank)

    def stage_layers(self, num_layers: int) -> range:
        """The layers of this rank's pipeline stage.

        The first stage has the output head too, and so no more layers than any other.
        """
        start = num_layers * self.pp_rank // self.pp_size
        stop = num_layers * (self.pp_rank + 1) // self.pp_size
        return range(start, stop)


SINGLE_RANK = ParallelConfig()


class RendezvousConfig(Struct, frozen=True, kw_only=True):
    """Where an engine's ranks find one another."""

    address: str = ""  # A Unix socket's path; or with several machines, HOST:PORT.
    is_remote: bool = False
    timeout_seconds: float = 1800  # Of the rendezvous, and of each collective.
    shares_gpu: bool = False
    num_local_ranks: int = 1  # Those of all engines that share this machine.


class BalanceConfig(Struct, frozen=True, kw_only=True):
    """The settings of expert load balancing, and of the recorder of the experts' loads."""

    folder: str = ""  # For the recorder's dumps.
    interval: int = 0  # The steps between two rounds of rebalancing. With 0, it only counts.
    threshold: float = 1.0  # No expert moves while the balance is above this.
