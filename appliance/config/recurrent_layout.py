"""The recurrent mixers' linear modules and convolutions: their names, sizes and sharding."""

from msgspec.structs import replace

from appliance.config.linear import LinearSpec, column_parallel, row_parallel
from appliance.config.parallel import ParallelConfig
from appliance.config.recurrent import (
    GatedDeltaSpec,
    Mamba2Spec,
    RecurrentSpec,
    ScanShape,
    ShortConvSpec,
)
from appliance.config.sharding import Section


def conv_sections(spec: RecurrentSpec) -> tuple[Section, ...]:
    """Declares the channels of the convolution, in the checkpoint's order."""
    if isinstance(spec, ShortConvSpec):
        return (Section(spec.conv_channels),)
    keys = Section(spec.scan.key_size, spec.scan.num_key_heads)
    values = Section(spec.scan.value_size, spec.scan.num_heads)
    return (keys, keys, values) if isinstance(spec, GatedDeltaSpec) else (values, keys, keys)


def in_proj(spec: RecurrentSpec, hidden_size: int) -> LinearSpec:
    """Declares the GEMM that gives the convolution's input, and the output's gate."""
    conv = conv_sections(spec)
    if isinstance(spec, ShortConvSpec):
        return _column_parallel({"in_proj": conv * 3}, hidden_size, bias=spec.bias)
    scan = spec.scan
    gate = Section(scan.value_size, scan.num_heads)
    if isinstance(spec, Mamba2Spec):
        time_steps = Section(scan.num_heads)
        return _column_parallel({"in_proj": (gate, *conv, time_steps)}, hidden_size, bias=spec.bias)
    if spec.has_fused_inputs:
        by_key_head = Section(scan.input_size + gate.size, scan.num_key_heads)
        return _column_parallel({"in_proj_qkvz": (by_key_head,)}, hidden_size)
    return _column_parallel({"in_proj_qkv": conv, "in_proj_z": (gate,)}, hidden_size)


def delta_gates_proj(spec: GatedDeltaSpec, hidden_size: int) -> LinearSpec:
    """Declares the GEMM for each head's write strength (b) and decay (a).

    Quantized checkpoints keep it in 16 bits, so only without quantization does it join `in_proj`.
    """
    heads = Section(spec.scan.num_heads)
    if spec.has_fused_inputs:
        by_key_head = Section(2 * heads.size, spec.scan.num_key_heads)
        return _column_parallel({"in_proj_ba": (by_key_head,)}, hidden_size)
    return _column_parallel({"in_proj_b": (heads,), "in_proj_a": (heads,)}, hidden_size)


def out_proj(spec: RecurrentSpec, hidden_size: int) -> LinearSpec:
    input_size = spec.scan.value_size if spec.scan else spec.conv_channels
    module = row_parallel("out_proj", "attention", input_size, hidden_size)
    return LinearSpec((module,), bias=not isinstance(spec, GatedDeltaSpec) and spec.bias)


def recurrent_linears(spec: RecurrentSpec, hidden_size: int) -> list[LinearSpec]:
    """Returns all GEMMs of a recurrent mixer."""
    gates = [delta_gates_proj(spec, hidden_size)] if isinstance(spec, GatedDeltaSpec) else []
    return [in_proj(spec, hidden_size), *gates, out_proj(spec, hidden_size)]


def local_recurrent(spec: RecurrentSpec, parallel: ParallelConfig) -> RecurrentSpec:
    """Returns the spec with one rank's heads or channels."""
    if isinstance(spec, ShortConvSpec):
        return replace(spec, conv_channels=spec.conv_channels // parallel.attn_tp.size)
    return replace(spec, scan=local_scan(spec.scan, parallel))


def local_scan(scan: ScanShape, parallel: ParallelConfig) -> ScanShape:
    num_ranks = parallel.attn_tp.size
    return scan._replace(
        num_heads=scan.num_heads // num_ranks, num_key_heads=max(scan.num_key_heads // num_ranks, 1)
    )


def _column_parallel(
    outputs: dict[str, tuple[Section, ...]], input_size: int, *, bias: bool = False
) -> LinearSpec:
    modules = (column_parallel(name, "attention", input_size, *outputs[name]) for name in outputs)
    return LinearSpec(tuple(modules), bias)
