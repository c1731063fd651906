"""AWQ's 4-bit weights, in its GEMM layout."""

import torch
from torch import Tensor

from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.int4 import Int4Method, unpack_int4

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of eight neighbours lies in their int32.


class AWQMethod(Int4Method):
    """Reads matrices of [inputs, outputs], with eight outputs packed into each int32."""

    scale_dtype = torch.float16

    @property
    def checkpoint_tensors(self) -> set[str]:
        return {"qweight", "qzeros", "scales"}

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        codes = unpack_int4(tensors["qweight"], _NIBBLES).T
        return self.pack_codes(module, codes, g_idx=None) | {
            "scales": tensors["scales"].T,
            "zeros": unpack_int4(tensors["qzeros"], _NIBBLES).T,
        }
