"""An 8-bit copy of the LM head, for a draft head that has none of its own."""

import torch
from torch import Tensor

from appliance.kernels.interface import Kernels, Lora, Quantized
from appliance.layers.lm_head import LMHead

_ZERO = 128
_MAX_CODE = 127
_ROWS_AT_ONCE = 2048  # This bounds the memory that quantizing takes.


class DraftLMHead:
    """Computes nearly the target model's logits, from half the bytes.

    The LM head is most of what a draft token reads. The target model verifies with its own, so
    rounding can only cost an accepted draft now and then.
    """

    def __init__(self, head: LMHead, kernels: Kernels) -> None:
        vocab_size, hidden_size = head.weight.shape
        codes = head.weight.new_empty(vocab_size, hidden_size, dtype=torch.uint8)
        scales = head.weight.new_empty(vocab_size, 1)
        zeros = codes.new_empty(vocab_size, 1)
        self.tensors = [codes, scales, zeros]
        self._weight = Quantized(
            code_type="uint8", codes=codes, scales=scales, zeros=zeros, inputs=hidden_size, group=0
        )
        self._head = head
        self._kernels = kernels

    def fill(self) -> None:
        """Quantizes the LM head, once that is loaded."""
        codes, scales, zeros = self.tensors
        for start in range(0, len(codes), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values = self._head.weight[rows].float()
            largest = values.abs().amax(dim=1, keepdim=True)
            scales[rows] = (largest / _MAX_CODE).clamp_(min=torch.finfo(scales.dtype).tiny)
            codes[rows] = (values / scales[rows]).round_().clamp_(-_MAX_CODE, _MAX_CODE) + _ZERO
        zeros.fill_(_ZERO)
        self._weight = self._kernels.repack(self._weight, 1)

    def forward(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        """Returns all logits. Drafts take no adapter."""
        products = self._kernels.quantized_linear(hidden, self._weight, None)
        return self._head.scale_and_cap(products.float())
