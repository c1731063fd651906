"""What the runner tells a model about one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from appliance.distributed.dp_attention import DPTokenSelection
from appliance.kernels.interface import LayerCache, Lora


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardBuffers:
    """The optional tensors that every forward pass reads or fills.

    The runner allocates them once, since CUDA graphs hold their addresses. Layers are numbered
    through the whole model, and each pipeline stage fills the part of its own layers.
    """

    # [max tokens, len(aux_layers), hidden]: filled with the inputs of those layers, for a draft
    # head. The layer after the last stands for the final hidden states.
    aux_hidden_states: Tensor | None = None
    aux_layers: tuple[int, ...] = ()
    # [max tokens, layers, top_k] of int16: filled with each token's experts.
    routed_experts: Tensor | None = None
    # [3, max tokens] of int32: added to the positions, to give M-RoPE's times, rows and columns.
    mrope_deltas: Tensor | None = None
    # With DP attention: the tokens that this rank attends for.
    dp_tokens: DPTokenSelection | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardContext:
    """All that a forward pass needs beside the weights and the hidden states."""

    layer_caches: Sequence[LayerCache]  # One for each of this pipeline stage's layers.
    # Turns `batch.queries` into `batch.attended`, given an index into `layer_caches`. Attention is
    # the one operation whose shape differs between steps of one size, so CUDA graphs are cut here.
    attend: Callable[[int], None]
    lora: Lora | None = None  # The LoRA mapping: which adapter each token has.
    # If given, only these tokens go on past the last layer's attention, under `lora.by_row`.
    last_token_indices: Tensor | None = None
    buffers: ForwardBuffers = ForwardBuffers()
