"""The depthwise causal convolution with which every recurrent mixer begins."""

from torch import Tensor

from appliance.config.recurrent import RecurrentSpec
from appliance.config.recurrent_layout import conv_sections
from appliance.config.sharding import Sharding
from appliance.kernels.recurrent import Columns
from appliance.layers.context import ForwardContext
from appliance.layers.parameters import Parameters


class CausalConv:
    """Mixes each channel over a sequence's last few tokens, which its state remembers."""

    def __init__(self, spec: RecurrentSpec, params: Parameters, *, has_bias: bool) -> None:
        assert params.layer is not None
        channels = spec.conv_channels
        sharding = Sharding("attention", 0, conv_sections(spec))
        self._weight = params.add("weight", channels, 1, spec.conv_width, sharding=sharding)
        self._bias = params.add("bias", channels, sharding=sharding) if has_bias else None
        self._layer = params.layer

    def forward(self, x: Tensor, context: ForwardContext, columns: Columns | None = None) -> Tensor:
        assert context.recurrence
        state = context.layer_states[self._layer]
        return context.recurrence.conv(x, self._weight, self._bias, state, columns)
