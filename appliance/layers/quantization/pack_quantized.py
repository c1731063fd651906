"""The integer weights of compressed-tensors (W4A16 and W8A16), in its `pack-quantized` format."""

from types import MappingProxyType

import torch
from torch import Tensor

from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.unsigned_int import UnsignedIntMethod


class PackQuantizedMethod(UnsignedIntMethod):
    """Reads matrices of [outputs, inputs], with neighbouring inputs packed into each int32.

    Zero points have neighbouring outputs in each int32. Both are padded to whole words, and are
    signed numbers that are stored with half their range added.
    """

    scale_dtype = None  # The checkpoint has them in its model's dtype, often bfloat16.
    aliases = MappingProxyType({"weight_g_idx": "g_idx"})

    @property
    def checkpoint_tensors(self) -> set[str]:
        names = {"weight_packed", "weight_scale", "weight_shape"}
        if not self.format.omits_zero_points:
            names.add("weight_zero_point")
        if self.format.desc_act:
            names.add("g_idx")
        return names

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        shape = tensors["weight_shape"].tolist()
        if shape != list(module.shape):
            raise ValueError(f"its shape is {shape}")
        num_outputs, num_inputs = module.shape
        codes = self._unpack_rows(tensors["weight_packed"], num_inputs)
        scales = tensors["weight_scale"]
        if self.format.omits_zero_points:
            zeros = torch.full_like(scales, self.max_code, dtype=torch.uint8)
        else:
            zeros = self._unpack_rows(tensors["weight_zero_point"].T, num_outputs).T
        converted = {"scales": scales, "zeros": zeros}
        return converted | self.pack_codes(module, codes, tensors.get("g_idx"))

    def _unpack_rows(self, words: Tensor, length: int) -> Tensor:
        """Unpacks rows of `length` values, and drops their padding."""
        values = self.unpack(words)
        if not 0 <= values.shape[1] - length < 32 // self.format.bits:
            raise ValueError(f"it packs {length} values into {words.shape[1]} words")
        return values[:, :length]
