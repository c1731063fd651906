"""A model's quantization as data: the format of each of its linear modules."""

import re
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

ANY_EXPERT = "*"  # Stands for the number in the names of a layer's routed experts.
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
# The numbers that a quantized weight is held in. "fp8" is E4M3. "int8" is signed, and the unsigned
# integers have zero points. The last two are E2M1, with scales in E8M0 and in E4M3.
CodeType = Literal["fp8", "int8", "uint8", "uint4", "mxfp4", "nvfp4"]
# Where the scales of 8-bit activations come from: each token's own values, or the checkpoint.
ActivationScheme = Literal["dynamic", "static"]


def code_bits(code_type: CodeType) -> int:
    return 8 if code_type in ("fp8", "int8", "uint8") else 4


class WeightFormat(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a checkpoint stores one linear module's weight. `method` names its linear method."""

    method: Literal["fp8", "int8", "mxfp4", "nvfp4", "awq", "gptq", "pack-quantized"]
    int_bits: int = 4  # Of the last three methods' unsigned integers: 4 or 8.
    group_size: int = 0  # Inputs that share a scale. 0 is all.
    block_rows: int = 1  # Outputs that share a scale, in the checkpoint.
    quantize_on_load: bool = False  # The checkpoint is in 16 bits.
    desc_act: bool = False  # Act-order: a tensor `g_idx` says which inputs make a group.
    zero_point_offset: int = 0  # GPTQ's first format stores each zero point less one.
    omits_zero_points: bool = False  # The format is symmetric, and the checkpoint stores none.
    inverts_global_scale: bool = False  # compressed-tensors stores the inverse of NVFP4's.
    activations: ActivationScheme | None = None  # Set for W8A8. None is weight-only.
    activation_bound: float = 0.0  # Larger activations are clipped before they are scaled.

    @property
    def code_type(self) -> CodeType:
        if self.method in ("fp8", "int8", "mxfp4", "nvfp4"):
            return self.method
        return "uint8" if self.int_bits == 8 else "uint4"

    @property
    def bits(self) -> int:
        return code_bits(self.code_type)

    @property
    def scheme(self) -> str:
        """The arithmetic, as users see it named: "w8a8_fp8" or "w4a16_int4", for example."""
        activation_bits = 8 if self.activations else 16
        return f"w{self.bits}a{activation_bits}_{self.code_type.removeprefix('u')}"

    def weight_only(self) -> Self:
        """Returns the same weights, with activations in the model's dtype."""
        return replace(self, activations=None, activation_bound=0.0)


class QuantSpec(Struct, frozen=True):
    """The format of each quantized module between the embeddings and the LM head.

    The supervisor has resolved the config's patterns, and checked that modules which run as one
    GEMM agree. So one name, with `ANY_EXPERT` in it, serves all routed experts of a layer.
    """

    modules: dict[str, WeightFormat]
    has_kv_scales: bool = False  # The checkpoint was calibrated for an FP8 KV cache.
    requires_fp8_activations: bool = False  # A GPU without FP8 is refused, and not run weight-only.

    @property
    def formats(self) -> list[WeightFormat]:
        """The distinct formats of the modules."""
        return list(dict.fromkeys(self.modules.values()))

    @property
    def schemes(self) -> list[str]:
        """The distinct schemes of the modules."""
        return sorted({format_.scheme for format_ in self.formats})

    def with_fp8_activations(self) -> Self:
        """Returns the spec with W8A8 in every FP8 module, dynamic unless it has static scales."""
        modules = {
            name: replace(format_, activations=format_.activations or "dynamic")
            for name, format_ in self.modules.items()
            if format_.code_type == "fp8"
        }
        return replace(self, modules=self.modules | modules, requires_fp8_activations=True)

    def without_fp8_activations(self) -> Self:
        """Returns the spec with every FP8 module weight-only."""
        modules = {
            name: format_.weight_only()
            for name, format_ in self.modules.items()
            if format_.code_type == "fp8"
        }
        return replace(self, modules=self.modules | modules)

    def format_of(self, module: str) -> WeightFormat | None:
        """Returns the format of the module with this full name, or None if it is not quantized."""
        return self.modules.get(_EXPERT_NUMBER.sub(ANY_EXPERT, module))
