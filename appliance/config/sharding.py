"""The terms in which a layer declares how tensor parallelism divides its parameters."""

from typing import Literal, NamedTuple

from appliance.config.parallel import GroupRank, ParallelConfig

# The ranks that divide a tensor. Attention's are fewer than the MLP's under DP attention, and a
# routed expert's are fewer under expert parallelism.
RankGroup = Literal["attention", "mlp", "expert"]


def rank_in(group: RankGroup, parallel: ParallelConfig) -> GroupRank:
    """Returns the rank's index in its group, and the size of that group."""
    groups = {"attention": parallel.attn_tp, "mlp": parallel.tp, "expert": parallel.moe_tp}
    return groups[group]


class Section(NamedTuple):
    """A stretch of a sharded dimension, which the ranks divide evenly."""

    size: int
    # A head is never cut. With more ranks than heads, neighbouring ranks hold the same head.
    num_heads: int | None = None


class Sharding(NamedTuple):
    """How one dimension of a tensor is divided. A rank's shard joins its part of each section."""

    group: RankGroup
    dim: int
    sections: tuple[Section, ...]

    def ranges(self, parallel: ParallelConfig) -> list[range]:
        """Returns the indices along `dim` that the rank holds, section by section."""
        rank, num_ranks = rank_in(self.group, parallel)
        ranges = []
        section_start = 0
        for section in self.sections:
            num_units = section.num_heads or section.size
            unit_size = section.size // num_units
            start = section_start + (rank * num_units // num_ranks) * unit_size
            ranges.append(range(start, start + max(num_units // num_ranks, 1) * unit_size))
            section_start += section.size
        return ranges


def split(group: RankGroup, size: int, dim: int = 0) -> Sharding:
    """Returns the sharding that cuts a dimension of `size` into equal parts."""
    return Sharding(group, dim, (Section(size),))


def shard_shape(
    shape: tuple[int, ...], sharding: Sharding | None, parallel: ParallelConfig
) -> tuple[int, ...]:
    """Returns the shape of the rank's shard. With no sharding, the tensor is replicated."""
    if not sharding or parallel.tp_size == 1:  # A shortcut, since MoE models have many tensors.
        return tuple(shape)
    sizes = list(shape)
    sizes[sharding.dim] = sum(map(len, sharding.ranges(parallel)))
    return tuple(sizes)
