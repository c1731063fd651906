"""What all encoders share: their inputs, their weight table and their plainest layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import EncoderSpec
from appliance.kernels.interface import Norm
from appliance.layers.parameters import Declaration, Parameters
from appliance.models.weight_table import WeightTable

_UNUSED_HEADS = ("pooler.", "cls.", "lm_head.", "head.", "decoder.")


class PackedPrompts(NamedTuple):
    """A step's prompts, one after the other. Each tensor has an int32 for each token."""

    ids: Tensor
    positions: Tensor
    token_types: Tensor
    starts: Tensor  # Where its prompt begins among the tokens,
    ends: Tensor  # and where the next one does.


class Encoder(ABC):
    """An encoder, with any classifier head."""

    def __init__(self, spec: EncoderSpec) -> None:
        self.spec = spec
        self.after_pooling: list[Callable[[Tensor], Tensor]] = []  # Each takes [prompts, size].

    @abstractmethod
    def forward(self, prompts: PackedPrompts, kept: Tensor | None = None) -> Tensor:
        """Returns the hidden states of all tokens, or of those whose indices are `kept`."""


class EncoderWeights(WeightTable):
    """The parameters of an `Encoder`."""

    def table_name(self, name: str) -> str | None:
        name = name.removeprefix("bert.").removeprefix("roberta.").removeprefix("model.")
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(".beta", ".bias")
        is_optional = name.startswith(_UNUSED_HEADS) or name.endswith("_ids")
        return None if is_optional and name not in self.tensors else name


class StackedLinear:
    """Linear modules with the same input, which run as one GEMM."""

    def __init__(
        self,
        params: Parameters,
        input_size: int,
        output_sizes: dict[str, int],
        *,
        bias: bool = True,
    ) -> None:
        sizes = output_sizes.items()
        self._weight = params.add_stacked(
            [Declaration(f"{name}.weight", (size, input_size)) for name, size in sizes]
        )
        biases = [Declaration(f"{name}.bias", (size,)) for name, size in sizes]
        self._bias = params.add_stacked(biases) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self._weight.dtype), self._weight, self._bias)


def layer_norm(spec: EncoderSpec, params: Parameters, *, bias: bool = True) -> Norm:
    """Declares a layer norm over the hidden size."""
    weight = params.add("weight", spec.hidden_size)
    offsets = params.add("bias", spec.hidden_size) if bias else torch.zeros_like(weight)
    return Norm(weight, spec.norm_eps, offsets)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Applies RoPE to [tokens, heads, head_dim], given each token's cosines and then sines."""
    cos, sin = angles[:, None].chunk(2, dim=2)
    first, second = heads.chunk(2, dim=2)
    halves = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    return torch.cat(halves, dim=2).to(heads.dtype)
