"""GPTQ's 4-bit and 8-bit weights, with act-order (`desc_act`) or without."""

import torch
from torch import Tensor

from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.unsigned_int import UnsignedIntMethod


class GPTQMethod(UnsignedIntMethod):
    """Reads matrices of [inputs, outputs], with neighbouring inputs packed into each int32."""

    scale_dtype = torch.float16

    @property
    def checkpoint_tensors(self) -> set[str]:
        packed = {"qweight", "qzeros", "scales"}
        return packed | {"g_idx"} if self.format.desc_act else packed

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        codes = self.unpack(tensors["qweight"].T)
        zeros = self.unpack(tensors["qzeros"]).T + self.format.zero_point_offset
        zeros &= 2**self.format.bits - 1
        converted = {"scales": tensors["scales"].T, "zeros": zeros}
        return converted | self.pack_codes(module, codes, tensors.get("g_idx"))
