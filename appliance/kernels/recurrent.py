"""The interface of the kernels for recurrent layers, and the tensors that they work on.

A state is what all recurrent layers remember of one sequence. State 0 is the null page's, then come
the snapshots by their pages, and then a state for each slot.

Drafts are taken back by length here too. A slot's matrix stops at its last certain token, and the
inputs of the drafts after that are kept. The next step first replays those that were accepted.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from appliance.config.recurrent import GatedDeltaSpec, Mamba2Spec, RecurrentSpec

TILE_TOKENS = 64  # A prefill is scanned in tiles of up to so many tokens.
L2_NORM_EPS = 1e-6  # The delta rule scales queries and keys to a length of 1.


class LayerState(NamedTuple):
    """One layer's part of all states, in float32. A ring's entry is a position modulo its size."""

    conv: Tensor  # [states, ring, channels]: the convolution's latest inputs.
    matrix: Tensor | None = None  # [states, heads, value_dim, key_dim]
    drafts: Tensor | None = None  # [states, ring, a scan's inputs, then decays, then strengths]
    ngram_conv: Tensor | None = None  # As `conv`, for the convolution of n-gram embeddings.


@dataclass(frozen=True, slots=True, kw_only=True)
class StateBatch:
    """What the recurrent layers read of a step's batch. Graphs hold the addresses."""

    slots: Tensor  # This and the next two are `Batch`'s.
    ends: Tensor
    positions: Tensor
    # [tokens]: where the state after a token goes, if it is the last of a page other than null.
    locations: Tensor
    pages: Tensor  # [slots, max pages]: the page table that those come from.
    num_pending: Tensor  # [rows]: the accepted drafts that a decode row must replay.
    first_slot_state: int
    max_drafts: int


class Tile(NamedTuple):
    """Some tokens of a prefill row. A tile ends wherever a snapshot is taken."""

    row: int
    first_token: int  # In the batch.
    num_tokens: int
    row_offset: int  # The row's tokens before it.
    row_length: int
    num_until_cut: int  # From its first token to the next snapshot, or else to the row's end.


class Columns(NamedTuple):
    """The column of an input that holds each channel."""

    indices: Tensor  # [channels] of int32
    run: int  # They come in runs of so many neighbours, each of which begins at a multiple of it.


class ScanInputs(NamedTuple):
    """What each token brings to a scan.

    The two gates have the same strides, of which only the last must be 1. Their heads may lie in
    several parts, as [tokens, parts, heads of a part].
    """

    mixed: Tensor  # [tokens, input_size]: the convolution's output, as `input_offsets` divides it.
    decays: Tensor  # [tokens, heads], before the bias and the softplus that make it a time step.
    strengths: Tensor | None  # [tokens, heads], before the sigmoid. Mamba2 takes the time step.


class ScanWeights(NamedTuple):
    """A scan's parameters, each of [heads] in float32."""

    log_rates: Tensor  # `A_log`. A token decays the matrix by exp(-rate * time step).
    step_bias: Tensor  # `dt_bias`
    skip: Tensor | None  # Mamba2's `D`: so much of a token's value is added to its output.


class InputOffsets(NamedTuple):
    """Where the parts of `ScanInputs.mixed` begin."""

    queries: int
    keys: int
    values: int


def input_offsets(spec: GatedDeltaSpec | Mamba2Spec) -> InputOffsets:
    scan = spec.scan
    if isinstance(spec, GatedDeltaSpec):
        return InputOffsets(queries=0, keys=scan.key_size, values=2 * scan.key_size)
    return InputOffsets(queries=scan.value_size + scan.key_size, keys=scan.value_size, values=0)


def has_activation(spec: RecurrentSpec) -> bool:
    """Whether SiLU follows the convolution."""
    return spec.scan is not None


class Recurrence(Protocol):
    """The operations that read and advance the states, for all recurrent layers of a model.

    A sequence's state counts as zero at its first token. Padding touches no state. A result may lie
    in a buffer, which the next call of the same operation overwrites.
    """

    def plan(self, num_decode_rows: int, tiles: list[Tile], *, is_mixed: bool) -> None:
        """Prepares a step, for all its layers. `tiles` cover the rows after the decodes, in order.

        The launches depend only on the number of tokens and on `is_mixed`, so any graph can hold
        them. Without `is_mixed`, every token is a decode row.
        """

    def conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: LayerState,
        columns: Columns | None = None,
    ) -> Tensor:  # fmt: skip
        """Returns the depthwise causal convolution of `x`, whose rows may have any stride.

        `weight` is [channels, 1, width]. The channels are the first columns of `x`, or `columns`.
        """

    def scan(self, inputs: ScanInputs, weights: ScanWeights, state: LayerState) -> Tensor:
        """Returns each token's matrix times its query, as [tokens, heads * value_dim].

        A token first decays the matrix, and then adds the outer product of an update and its key.
        Mamba2's update is the value times the strength. The delta rule's takes from the value what
        the matrix already gives for that key.
        """
