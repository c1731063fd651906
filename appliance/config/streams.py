"""The specs of several residual streams, and of the n-gram embeddings that are added to them."""

from itertools import accumulate

from msgspec import Struct

from appliance.config.linear import LinearModule, LinearSpec
from appliance.protocol.plan import cdiv

FINAL_MIXER = "model.hyper_connection_mixer"
CONNECTIONS = ("attn_hyper_connection", "mlp_hyper_connection")
NGRAM_MODULE = "ple"
NGRAM_LOOKUP = "ple.ple_embedding"


class StreamsSpec(Struct, frozen=True, kw_only=True):
    """Hyper-connections: a sublayer reads a gated mean of the streams, and adds to each of them."""

    count: int
    rank: int  # Of the projection that gives the gates.


class NgramSpec(Struct, frozen=True, kw_only=True):
    """A layer's embeddings of the n-grams that end at each token, from a hashed table.

    Each order from 2 on has the same number of heads, and each head has rows of its own.
    """

    multipliers: tuple[int, ...]  # Of a token and those before it, in the hash.
    head_rows: tuple[int, ...]
    num_rows: int  # With padding.
    num_shards: int  # The checkpoint has the table in so many tensors.
    size: int  # Of all heads' embeddings together.
    boundary_id: int  # No n-gram reaches back past this token. It also stands before the first.
    conv_width: int
    is_fp8: bool = False  # The table has FP8 codes, and one scale.

    @property
    def head_offsets(self) -> tuple[int, ...]:
        return tuple(accumulate(self.head_rows[:-1], initial=0))

    @property
    def shard_rows(self) -> int:
        """The rows of each shard but the last."""
        return cdiv(self.num_rows, self.num_shards)

    @property
    def dilation(self) -> int:
        return len(self.multipliers)

    @property
    def conv_span(self) -> int:
        """The tokens from the first that the dilated convolution sees, to the last."""
        return (self.conv_width - 1) * self.dilation + 1


def gate_linears(spec: StreamsSpec, hidden_size: int) -> tuple[LinearSpec, LinearSpec]:
    """Declares the GEMMs down to the rank, and up to the gates of a sublayer's input."""
    width = spec.count * hidden_size
    down = LinearModule("input_mix_weight_down", width, spec.rank)
    up = LinearModule("input_mix_weight_up", spec.rank, width)
    return LinearSpec((down,)), LinearSpec((up,))


def share_linear(spec: StreamsSpec, hidden_size: int) -> LinearSpec:
    """Declares the GEMM that gives each stream's share of a sublayer's output."""
    return LinearSpec((LinearModule("block_inject_weight", spec.count * hidden_size, spec.count),))


def ngram_linear(spec: NgramSpec, streams: StreamsSpec, hidden_size: int) -> LinearSpec:
    """Declares the GEMM from the n-grams' embeddings to a key for each stream, and one value."""
    keys = LinearModule("key_proj", spec.size, streams.count * hidden_size)
    return LinearSpec((keys, LinearModule("value_proj", spec.size, hidden_size)))
