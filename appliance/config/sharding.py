"""The terms in which a layer declares how tensor parallelism divides its parameters."""

from typing import Literal, NamedTuple

from appliance.config.parallel import GroupRank, ParallelConfig
from appliance.protocol.plan import cdiv

# The ranks that divide a tensor. Attention's are fewer than the MLP's under DP attention, and a
# routed expert's are fewer under expert parallelism.
RankGroup = Literal["attention", "mlp", "expert", "vocabulary"]
_VOCABULARY_ALIGNMENT = 16  # cuBLAS has its fastest kernels for such widths.


def rank_in(group: RankGroup, parallel: ParallelConfig) -> GroupRank:
    """Returns the rank's index in its group, and the size of that group."""
    groups = {
        "attention": parallel.attn_tp,
        "mlp": parallel.tp,
        "expert": parallel.moe_tp,
        "vocabulary": parallel.tp,
    }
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
    is_whole_on_rank_0: bool = False  # Only a vocabulary may be.

    def ranges(self, parallel: ParallelConfig) -> list[range]:
        """Returns the indices along `dim` that the rank holds, section by section."""
        if self.group == "vocabulary":
            return [self._vocabulary_range(parallel)]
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

    def _vocabulary_range(self, parallel: ParallelConfig) -> range:
        """Shards are equal whatever the vocabulary's size, so the last may overlap another."""
        vocab_size = self.sections[0].size
        if self.is_whole_on_rank_0 and parallel.rank == 0:
            return range(vocab_size)
        size = vocabulary_shard_size(vocab_size, parallel)
        start = min(parallel.tp.rank * size, vocab_size - size)
        return range(start, start + size)


def split(group: RankGroup, size: int, dim: int = 0) -> Sharding:
    """Returns the sharding that cuts a dimension of `size` into equal parts."""
    return Sharding(group, dim, (Section(size),))


def split_vocabulary(vocab_size: int, *, is_whole_on_rank_0: bool = False) -> Sharding:
    """Returns the sharding of a matrix that has a row for each token id."""
    return Sharding("vocabulary", 0, (Section(vocab_size),), is_whole_on_rank_0)


def vocabulary_shard_size(vocab_size: int, parallel: ParallelConfig) -> int:
    """Returns the number of token ids whose logits each tensor-parallel rank computes."""
    num_blocks = cdiv(vocab_size, parallel.tp_size * _VOCABULARY_ALIGNMENT)
    return min(num_blocks * _VOCABULARY_ALIGNMENT, vocab_size)


def shard_shape(
    shape: tuple[int, ...], sharding: Sharding | None, parallel: ParallelConfig
) -> tuple[int, ...]:
    """Returns the shape of the rank's shard. With no sharding, the tensor is replicated."""
    if not sharding or parallel.tp_size == 1:  # A shortcut, since MoE models have many tensors.
        return tuple(shape)
    sizes = list(shape)
    sizes[sharding.dim] = sum(map(len, sharding.ranges(parallel)))
    return tuple(sizes)
