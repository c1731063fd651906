"""AWQ's 4-bit weights, in its GEMM layout."""

import torch
from torch import Tensor

from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.weight_only import WeightOnlyMethod, pack_int4, unpack_int4

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of eight neighbours lies in their int32.


class AWQMethod(WeightOnlyMethod):
    """Reads matrices of [inputs, outputs], with eight outputs packed into each int32."""

    scale_dtype = torch.float16
    has_zero_points = True

    @property
    def checkpoint_tensors(self) -> set[str]:
        return {"qweight", "qzeros", "scales"}

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "weight": pack_int4(unpack_int4(tensors["qweight"], _NIBBLES).T),
            "scales": tensors["scales"].T,
            "zeros": unpack_int4(tensors["qzeros"], _NIBBLES).T,
        }
