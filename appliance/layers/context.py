"""What the runner tells a model about one forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

from appliance.distributed.dp_attention import DPTokenSelection
from appliance.kernels.interface import LayerCache, Lora
from appliance.kernels.recurrent import LayerState, Recurrence


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardBuffers:
    """The optional tensors that every forward pass reads or fills.

    The runner allocates them once, since CUDA graphs hold their addresses. Layers are numbered
    through the whole model, and each pipeline stage fills the part of its own layers.
    """

    # [max tokens, len(aux_layers), hidden]: filled with the inputs of those layers, for a draft
    # head. The layer after the last stands for the final hidden states, or for all final streams.
    aux_hidden_states: Tensor | None = None
    aux_layers: tuple[int, ...] = ()
    # [max tokens, layers, top_k] of int16: filled with each token's experts.
    routed_experts: Tensor | None = None
    # [3, max tokens] of int32: added to the positions, to give M-RoPE's times, rows and columns.
    # With an indexer, three more rows have those of the first token of each token's block.
    mrope_deltas: Tensor | None = None
    # [max tokens, DeepStack's layers, hidden]: added to those layers' outputs. 0 but for images.
    deepstack: Tensor | None = None
    # [max tokens, layers with n-grams, size]: their embeddings, which rank 0 looks up.
    ngram_embeddings: Tensor | None = None
    # [max tokens, streams, hidden]: takes several residual streams from one stage to the next.
    streams: Tensor | None = None
    # With DP attention: the tokens that this rank attends for.
    dp_tokens: DPTokenSelection | None = None

    def save_aux_hidden_states(self, layer: int, states: Tensor) -> None:
        """Keeps a copy of a layer's input, if a draft head reads it."""
        if self.aux_hidden_states is None:
            return
        for column, aux_layer in enumerate(self.aux_layers):
            if aux_layer == layer:
                self.aux_hidden_states[: len(states), column] = states

    def save_routed_experts(self, layer: int, topk_ids: Tensor) -> None:
        """Keeps a copy of the experts that a layer has selected, if they are recorded."""
        if self.routed_experts is not None:
            self.routed_experts[: len(topk_ids), layer] = topk_ids


class MRopeTables(NamedTuple):
    """One pass's cosines and sines, with a row for each token in place of each position."""

    by_token: Tensor
    by_block: Tensor | None  # Those of the first token of its block, for an indexer.
    rows: Tensor  # 0, 1, 2 and so on.


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardContext:
    """All that a forward pass needs beside the weights and the hidden states."""

    layer_caches: Mapping[int, LayerCache]  # By layer, for those of this stage that attend.
    # Turns `batch.queries` into `batch.attended`, for a layer. Attention is the one operation whose
    # launches differ between steps of one size, so CUDA graphs are cut here.
    attend: Callable[[int], None]
    layer_states: Mapping[int, LayerState]  # Likewise, for the recurrent layers.
    recurrence: Recurrence | None  # Their kernels.
    lora: Lora | None = None  # The LoRA mapping: which adapter each token has.
    # If given, only these tokens go on past the last layer's attention, under `lora.by_row`.
    last_token_indices: Tensor | None = None
    buffers: ForwardBuffers = ForwardBuffers()
    # The decoder makes these two for its layers.
    mrope: MRopeTables | None = None
    per_layer_inputs: Tensor | None = None  # [tokens, layers, size]

    @property
    def positions(self) -> Tensor:
        """Each token's position. The stage must have a layer that attends."""
        return next(iter(self.layer_caches.values())).batch.positions

    @property
    def ids(self) -> Tensor:
        """Likewise each token's id. With DP attention too, these are of all ranks' tokens."""
        return next(iter(self.layer_caches.values())).batch.ids

    def of_kept_tokens(self, by_token: Tensor, num_kept: int) -> Tensor:
        """Returns a tensor's rows of those tokens that are left after a layer's mixer."""
        if self.last_token_indices is None or num_kept == len(by_token):
            return by_token
        return by_token.index_select(0, self.last_token_indices)

    def for_last_tokens(self) -> Self:
        """Returns the context of what runs once only `last_token_indices` are left."""
        return replace(self, lora=self.lora.by_row) if self.lora else self
