"""The `Dense` module of sentence-transformers."""

import torch
from torch import Tensor, nn

from appliance.config.model import DenseSpec
from appliance.layers.parameters import Parameters
from appliance.models.encoders.base import StackedLinear
from appliance.models.weight_table import WeightTable


class DenseModule(WeightTable):
    """A linear layer in float32 on pooled vectors, and the table for its own checkpoint."""

    def __init__(self, spec: DenseSpec, device: torch.device) -> None:
        super().__init__(Parameters(torch.float32, device))
        outputs = {"linear": spec.output_size}
        self._linear = StackedLinear(self.params, spec.input_size, outputs, bias=spec.bias)
        self._activation = getattr(nn, spec.activation)()

    def table_name(self, name: str) -> str:
        return name

    def forward(self, pooled: Tensor) -> Tensor:
        output: Tensor = self._activation(self._linear.forward(pooled))
        return output
