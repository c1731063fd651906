"""The specs of recurrent mixers, which keep a state of fixed size in place of a KV cache."""

from typing import ClassVar, NamedTuple

from msgspec import Struct


class ScanShape(NamedTuple):
    """The heads of a scan, each of which has a [value_dim, key_dim] matrix as its state."""

    num_heads: int
    num_key_heads: int  # Neighbouring heads share their queries and keys.
    key_dim: int
    value_dim: int

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def input_size(self) -> int:
        """A token's queries, keys and values."""
        return 2 * self.key_size + self.value_size


class ShortConvSpec(Struct, frozen=True, kw_only=True, tag="short_conv"):
    """LFM's mixer: a short causal convolution between two gates."""

    module_name: ClassVar[str] = "conv"
    scan: ClassVar[None] = None
    conv_channels: int
    conv_width: int  # The tokens that each output sees, its own included.
    bias: bool = False


class GatedDeltaSpec(Struct, frozen=True, kw_only=True, tag="gated_delta"):
    """Qwen's gated delta net: a convolution, and then a scan by the delta rule."""

    module_name: ClassVar[str] = "linear_attn"
    scan: ScanShape
    conv_width: int
    # The checkpoint has `in_proj_qkvz` and `in_proj_ba`, whose outputs go by key head.
    has_fused_inputs: bool = False
    has_sigmoid_gate: bool = False  # The output's gate, which is otherwise SiLU.

    @property
    def conv_channels(self) -> int:
        return self.scan.input_size


class Mamba2Spec(Struct, frozen=True, kw_only=True, tag="mamba2"):
    """Mamba2: a convolution, and then a selective scan.

    Its B, C and x are the scan's keys, queries and values, and its groups are the key heads.
    """

    module_name: ClassVar[str] = "mamba"
    scan: ScanShape
    conv_width: int
    bias: bool = False
    conv_bias: bool = True
    min_time_step: float = 0.0
    max_time_step: float | None = None

    @property
    def conv_channels(self) -> int:
        return self.scan.input_size


RecurrentSpec = ShortConvSpec | GatedDeltaSpec | Mamba2Spec
