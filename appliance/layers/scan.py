"""The scan of the gated delta net and of Mamba2."""

import torch
from torch import Tensor

from appliance.config.recurrent import GatedDeltaSpec, Mamba2Spec
from appliance.config.sharding import split
from appliance.kernels.recurrent import ScanInputs, ScanWeights
from appliance.layers.context import ForwardContext
from appliance.layers.parameters import Parameters


class Scan:
    """Writes each token into its head's matrix, which decays, and reads that with its query."""

    def __init__(self, spec: GatedDeltaSpec | Mamba2Spec, params: Parameters) -> None:
        assert params.layer is not None
        num_heads = spec.scan.num_heads

        def by_head(name: str) -> Tensor:
            sharding = split("attention", num_heads)
            return params.add(name, num_heads, sharding=sharding, dtype=torch.float32)

        self._weights = ScanWeights(
            log_rates=by_head("A_log"),
            step_bias=by_head("dt_bias"),
            skip=by_head("D") if isinstance(spec, Mamba2Spec) else None,
        )
        self._layer = params.layer

    def forward(self, inputs: ScanInputs, context: ForwardContext) -> Tensor:
        assert context.recurrence
        return context.recurrence.scan(inputs, self._weights, context.layer_states[self._layer])
