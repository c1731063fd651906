"""A function that `torch.compile` compiles once, for any number of tokens."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

Tensors = tuple[Tensor, ...]
# Inputs that the compiled code does not fit run eagerly, so no request waits for the compiler.
_SERVING_STANCE = "eager_on_recompile"


class CompiledFunction:
    """A function of a module and of tensors with a row for each token. Its first call compiles it.

    The weights are inputs of the compiled code. So all modules of one shape share that code, and it
    outlasts weight updates and sleep. A `TorchFunctionMode` sees a call as one operation.
    """

    def __init__(self, function: Callable[..., Tensors], token_flops: int) -> None:
        self.token_flops = token_flops
        self._function = torch.compile(function, fullgraph=True, dynamic=False)
        self._is_compiled = False

    def __call__(self, module: nn.Module, *inputs: Tensor) -> Tensors:
        if has_torch_function(inputs):
            outputs: Tensors = handle_torch_function(self, inputs, module, *inputs)
            return outputs
        # Compiled code is specific to its inputs' strides, and to the tensors that they view.
        inputs = tuple(tensor.contiguous().detach() for tensor in inputs)
        if not self._is_compiled:
            return self._compile(module, inputs)
        with torch.compiler.set_stance(_SERVING_STANCE):
            return self._function(module, *inputs)

    def _compile(self, module: nn.Module, inputs: Tensors) -> Tensors:
        from torch._inductor import config

        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        # With more threads, Inductor starts a pool of processes, which stays.
        with config.patch({"compile_threads": 1, "triton.autotune_pointwise": False}):
            outputs = self._function(module, *inputs)
        self._is_compiled = True
        return outputs
