"""The linear layer: one GEMM in any weight format, with LoRA."""

from torch import Tensor

from appliance.config.linear import LinearModule, LinearSpec
from appliance.config.model import Activation
from appliance.config.sharding import rank_in, shard_shape
from appliance.kernels.interface import Norm, Projected
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.parameters import Declaration, Parameters
from appliance.layers.quantization import choose_method


class Linear:
    """One or more of the checkpoint's linear modules, stacked into one matrix.

    A row-parallel one gives this rank's partial sum, which the caller must all-reduce.
    """

    def __init__(self, spec: LinearSpec, params: Parameters, env: ModelEnv) -> None:
        self.method = choose_method(env.model.quantization, spec.modules, params)
        self.weight = self.method.create_weight(spec.modules, params)
        self.bias = _create_bias(spec.modules, params) if spec.bias else None
        params.after_loading.append(self._process_after_loading)
        self._kernels = env.kernels
        self._num_experts = len(spec.modules) // _modules_per_expert(spec)
        # The modules are neighbours in the adapters' table. One that no adapter has, such as a
        # draft head's, never runs under a LoRA mapping.
        self._lora_index = env.lora_indices.get(params.prefix + spec.modules[0].name, -1)
        self._output_sizes = tuple(
            shard_shape(module.shape, module.sharding, params.parallel)[0]
            for module in spec.modules
        )

    def apply(self, x: Tensor) -> Tensor:
        """Multiplies by the base weights alone."""
        return self.method.apply(self._kernels, x, self.weight, self.bias)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        out = self.method.apply(self._kernels, x, self.weight, self.bias)
        if lora := context.lora:
            self._kernels.add_lora(out, x, lora, self._lora_index, self._output_sizes, x.shape[1])
        return out

    def forward_after_norm(
        self,
        hidden: Tensor,
        residual: Tensor,
        norm: Norm,
        scale: float,
        context: ForwardContext,
        activation: Activation | None,
    ) -> Projected:
        """Runs the residual add, the norm, the GEMM and any activation, fused where possible."""
        kernels = self._kernels
        if not context.lora:
            return self.method.apply_after_norm(
                kernels, hidden, residual, norm, scale, self.weight, self.bias, activation
            )
        normed = kernels.add_norm(hidden, residual, norm, scale)
        if not activation:
            out = self.forward(normed, context)
        elif len(self._output_sizes) == 2:  # Separate gate and up modules have a fused kernel.
            base = self.apply(normed)
            out = kernels.gated_lora(base, normed, context.lora, self._lora_index, activation)
        else:
            out = kernels.act_and_mul(self.forward(normed, context), activation)
        return Projected(out, normed, residual)

    def fuses_input_activation(self, num_tokens: int, context: ForwardContext) -> bool:
        """Says whether to call `apply_after_activation`. LoRA needs the activated input itself."""
        return not context.lora and self.method.fuses_input_activation(self.weight, num_tokens)

    def apply_after_activation(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Runs a gated activation, and multiplies by the base weights alone."""
        return self.method.apply_after_activation(
            self._kernels, gate_up, activation, self.weight, self.bias
        )

    def _process_after_loading(self) -> None:
        self.weight = self.method.process_after_loading(
            self._kernels, self.weight, self._num_experts
        )


def _create_bias(modules: tuple[LinearModule, ...], params: Parameters) -> Tensor | None:
    """Declares the bias. Row-parallel results are summed, so only their first rank has it."""
    row_sharding = modules[0].input_sharding
    if row_sharding and rank_in(row_sharding.group, params.parallel).rank > 0:
        return None
    return params.add_stacked(
        [
            Declaration(
                f"{module.name}.bias", (module.output_size,), module.output_sharding, module.expert
            )
            for module in modules
        ]
    )


def _modules_per_expert(spec: LinearSpec) -> int:
    """Counts the modules of one routed expert, or all of a dense layer's."""
    return len({module.name.rpartition(".")[2] for module in spec.modules})
