"""The MLP."""

from torch import Tensor

from appliance.config import layout
from appliance.config.model import MlpSpec
from appliance.kernels.interface import Projected
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.norm import InputNorm
from appliance.layers.parameters import Parameters


class DenseMLP:
    """down(activation(gate(x)) * up(x)), with the intermediate size divided among the ranks.

    With the squared ReLU it has no gate, and is down(activation(up(x))).
    """

    def __init__(self, spec: MlpSpec, norm: InputNorm, params: Parameters, env: ModelEnv) -> None:
        hidden_size = env.model.hidden_size
        self.gate_up_proj = Linear(layout.gate_up_proj(spec, hidden_size), params, env)
        self.down_proj = Linear(layout.down_proj(spec, hidden_size), params, env)
        self._norm = norm
        self._activation = spec.activation
        self._kernels = env.kernels
        self._communicator = env.communicator

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the residual stream, to which it is not yet added."""
        if self._activation.is_gated and self.down_proj.fuses_input_activation(
            len(hidden), context
        ):
            gate_up, _, residual = self._norm.project(hidden, residual, self.gate_up_proj, context)
            hidden = self.down_proj.apply_after_activation(gate_up, self._activation)
        else:
            intermediate, _, residual = self.gate_up(hidden, residual, context)
            hidden = self.down_proj.forward(intermediate, context)
        return self._communicator.all_reduce(hidden), residual

    def gate_up(self, hidden: Tensor, residual: Tensor, context: ForwardContext) -> Projected:
        """Runs the first half: the norm, the gate and up GEMM, and the activation."""
        gated = self._activation if self._activation.is_gated else None
        projected = self._norm.project(hidden, residual, self.gate_up_proj, context, gated)
        if not gated:
            projected.out.relu_().square_()
        return projected

    def forward_normed(self, normed: Tensor, context: ForwardContext) -> Tensor:
        """Returns the output for an input that the caller has normed."""
        gate_up = self.gate_up_proj.forward(normed, context)
        intermediate = self._kernels.act_and_mul(gate_up, self._activation)
        return self._communicator.all_reduce(self.down_proj.forward(intermediate, context))
