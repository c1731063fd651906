"""AWQ's 4-bit weights, in its GEMM layout."""

import torch
from torch import Tensor

from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.unsigned_int import UnsignedIntMethod

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of eight neighbours lies in their int32.


class AWQMethod(UnsignedIntMethod):
    """Reads matrices of [inputs, outputs], with eight outputs packed into each int32."""

    scale_dtype = torch.float16

    @property
    def checkpoint_tensors(self) -> set[str]:
        return {"qweight", "qzeros", "scales"}

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        codes = self.unpack(tensors["qweight"], _NIBBLES).T
        return self.pack_codes(module, codes, g_idx=None) | {
            "scales": tensors["scales"].T,
            "zeros": self.unpack(tensors["qzeros"], _NIBBLES).T,
        }
