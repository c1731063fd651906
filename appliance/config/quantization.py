"""A model's quantization as data: the format of each of its linear modules."""

import re
from typing import Literal

from msgspec import Struct

ANY_EXPERT = "*"  # Stands for the number in the names of a layer's routed experts.
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
# The numbers that a quantized weight is held in. "fp8" is E4M3. "int8" is signed, and the unsigned
# integers have zero points. The last two are E2M1, with scales in E8M0 and in E4M3.
CodeType = Literal["fp8", "int8", "uint8", "uint4", "mxfp4", "nvfp4"]


def code_bits(code_type: CodeType) -> int:
    return 8 if code_type in ("fp8", "int8", "uint8") else 4


class WeightFormat(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a checkpoint stores one linear module's weight. `method` names its linear method."""

    method: Literal["fp8", "awq", "gptq", "mxfp4", "pack-quantized"]
    group_size: int = 0  # Inputs that share a scale. 0 is all.
    block_rows: int = 1  # Outputs that share a scale, in the checkpoint.
    quantize_on_load: bool = False  # The checkpoint is in 16 bits.
    desc_act: bool = False  # Act-order: a tensor `g_idx` says which inputs make a group.
    zero_point_offset: int = 0  # GPTQ's first format stores each zero point less one.
    omits_zero_points: bool = False  # The format is symmetric, and the checkpoint stores none.

    @property
    def code_type(self) -> CodeType:
        return self.method if self.method in ("fp8", "mxfp4") else "uint4"

    @property
    def bits(self) -> int:
        return code_bits(self.code_type)


class QuantSpec(Struct, frozen=True):
    """The format of each quantized module between the embeddings and the LM head.

    The supervisor has resolved the config's patterns, and checked that modules which run as one
    GEMM agree. So one name, with `ANY_EXPERT` in it, serves all routed experts of a layer.
    """

    modules: dict[str, WeightFormat]
    has_kv_scales: bool = False  # The checkpoint was calibrated for an FP8 KV cache.
    has_fp8_activations: bool = False  # The checkpoint declares them. No linear method uses that.

    @property
    def formats(self) -> list[WeightFormat]:
        """The distinct formats of the modules."""
        return list(dict.fromkeys(self.modules.values()))

    def format_of(self, module: str) -> WeightFormat | None:
        """Returns the format of the module with this full name, or None if it is not quantized."""
        return self.modules.get(_EXPERT_NUMBER.sub(ANY_EXPERT, module))
