"""GPTQ's 4-bit weights, with act-order (`desc_act`) or without."""

import torch
from torch import Tensor

from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.int4 import Int4Method, unpack_int4


class GPTQMethod(Int4Method):
    """Reads matrices of [inputs, outputs], with eight inputs packed into each int32."""

    scale_dtype = torch.float16

    @property
    def checkpoint_tensors(self) -> set[str]:
        packed = {"qweight", "qzeros", "scales"}
        return packed | {"g_idx"} if self.format.desc_act else packed

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        codes = unpack_int4(tensors["qweight"].T)
        zeros = (unpack_int4(tensors["qzeros"]).T + self.format.zero_point_offset) & 15
        converted = {"scales": tensors["scales"].T, "zeros": zeros}
        return converted | self.pack_codes(module, codes, tensors.get("g_idx"))
