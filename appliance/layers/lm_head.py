"""The LM head, which turns final hidden states into logits."""

from torch import Tensor

from appliance.config.model import HEAD
from appliance.kernels.interface import Lora
from appliance.layers.env import ModelEnv
from appliance.layers.parameters import Parameters


class LMHead:
    """Computes logits in float32. The matrix is not sharded: rank 0 holds all of it."""

    def __init__(self, params: Parameters, env: ModelEnv, tied_to: Tensor | None = None) -> None:
        """With `tied_to`, the embedding table, the head has no weight of its own."""
        model = env.model
        if tied_to is None:
            self._weight = params.add(f"{HEAD}.weight", model.vocab_size, model.hidden_size)
        else:
            self._weight = tied_to
        self._scale = model.scales.logits
        self._softcap = model.scales.logit_softcap
        self._lora_index = env.lora_indices[HEAD]
        self._kernels = env.kernels

    def forward(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        out = self._kernels.logits(hidden, self._weight)
        if lora:
            vocab_size, hidden_size = self._weight.shape
            self._kernels.add_lora(out, hidden, lora, self._lora_index, (vocab_size,), hidden_size)
        if self._scale != 1:
            out *= self._scale
        if self._softcap:
            out.div_(self._softcap).tanh_().mul_(self._softcap)
        return out
