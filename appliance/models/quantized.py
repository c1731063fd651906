"""From the tensors of a checkpoint to those of `Quantized` matrices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from appliance.config.errors import StartError, first_line
from appliance.config.model import QuantSpec
from appliance.kernels.interface import FP8, Quantized
from appliance.kernels.reference.quantized import dequantize
from appliance.models.weight_table import NamedTensors

_SCALES = ("weight_scale", "weight_scale_inv")  # Two names for the same factor.
_PACKED = ("qweight", "qzeros", "scales")
# Activations stay in 16 bits, and KV has no scales.
_SPARE = ("input_scale", "activation_scale", "k_scale", "v_scale", "kv_scale")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of eight neighbours lies in their word.


def quantize(
    tensors: Iterable[tuple[str, Tensor]],
    spec: QuantSpec,
    table: Mapping[str, Tensor],
    device: torch.device,
) -> NamedTensors:
    """A module's tensors wait here until all of them have been read."""
    waiting: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    needed = {"awq": {*_PACKED}, "gptq": {*_PACKED}, "fp8": {"weight", "scale"}}[spec.method]
    needed |= {"g_idx"} if spec.desc_act else set()
    orders: dict[int, Tensor] = {}  # Of joined modules, by the identity of the one that they share.
    for name, tensor in tensors:
        module, _, part = name.rpartition(".")
        part = "scale" if part in _SCALES else part
        if part in _SPARE or (part == "g_idx" and not spec.desc_act):
            continue
        if part == "bias" and name not in table and not tensor.any():
            continue  # AutoGPTQ saved zeros for layers without one.
        # MLA multiplies by this one head by head, and so keeps it in 16 bits.
        is_restored = (
            module.endswith("kv_b_proj") and spec.covers(module) and not spec.quantize_on_load
        )
        is_restored &= f"{module}.weight" in table
        if not (is_restored or f"{module}.scales" in table) or part not in needed:
            yield name, tensor
            continue
        parts, codes = waiting[module], table[f"{module}.weight"]
        parts[part] = tensor.to(device)
        if spec.quantize_on_load or parts.keys() == needed:
            shape = len(codes), codes.shape[1] * (1 if is_restored else 8 // spec.bits)
            try:
                made = _convert(waiting.pop(module), spec, shape)
            except (RuntimeError, IndexError, ValueError) as error:
                raise StartError(
                    f"{module} is not in the {spec.method} format that config.json names "
                    f"({first_line(error)[:120]}): check that the two belong together"
                ) from None
            if is_restored:
                matrix = made["weight"], made["scales"], made.get("zeros"), None
                made = {
                    "weight": dequantize(Quantized(*matrix, shape[1], spec.group_size), slice(None))
                }
            if (order := made.get("order")) is not None:
                first = orders.setdefault(id(table[f"{module}.order"]), order)
                if not torch.equal(first, order):
                    raise StartError(f"{module} has another g_idx than the layers beside it")
            yield from ((f"{module}.{key}", value) for key, value in made.items())


def _convert(
    parts: dict[str, Tensor], spec: QuantSpec, shape: tuple[int, int]
) -> dict[str, Tensor]:
    if spec.quantize_on_load:
        return to_fp8(parts["weight"])
    return _from_fp8(parts, spec, shape) if spec.method == "fp8" else _from_int4(parts, spec)


def to_fp8(weight: Tensor) -> dict[str, Tensor]:
    """With a scale for each row."""
    if weight.itemsize == 1:
        raise ValueError("it is quantized already")
    weight, limit = weight.float(), torch.finfo(FP8).max
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / limit
    codes = (weight / scales).clamp(-limit, limit).to(FP8)
    return {"weight": codes.view(torch.uint8), "scales": scales}


def _from_fp8(
    parts: dict[str, Tensor], spec: QuantSpec, shape: tuple[int, int]
) -> dict[str, Tensor]:
    """The scales are one for all, one for each row, or one for each block."""
    weight, scales = parts["weight"], parts["scale"].float()
    if weight.dtype != FP8:
        raise ValueError(f"its weight is {weight.dtype}")
    if spec.group_size:
        scales = scales.repeat_interleave(spec.block_rows, dim=0)[: shape[0]]
    else:
        scales = scales.reshape(-1, 1).expand(shape[0], 1)
    return {"weight": weight.view(torch.uint8), "scales": scales}


def _from_int4(parts: dict[str, Tensor], spec: QuantSpec) -> dict[str, Tensor]:
    """Both are [inputs, outputs], with eight values in a word: AWQ's run along the outputs, and
    GPTQ's along the inputs."""
    made = {"scales": parts["scales"].T}
    if spec.method == "awq":
        codes, zeros = (_unpack(parts[name], _AWQ_NIBBLES).T for name in ("qweight", "qzeros"))
    else:
        codes, zeros = _unpack(parts["qweight"].T, range(8)), _unpack(parts["qzeros"], range(8)).T
        zeros = (zeros + spec.zero_point_offset) & 15
    if spec.desc_act:  # Sorted, a group's columns are neighbours.
        groups, order = parts["g_idx"].sort(stable=True)
        size = spec.group_size or len(groups)
        if not torch.equal(groups.long(), torch.arange(len(groups), device=groups.device) // size):
            raise ValueError("its groups differ in size")
        codes, made["order"] = codes[:, order], order
    return made | {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "zeros": zeros}


def _unpack(words: Tensor, nibbles: Iterable[int]) -> Tensor:
    if words.dtype != torch.int32:
        raise ValueError(f"it is packed in {words.dtype}")
    return torch.stack([(words >> 4 * at & 15).to(torch.uint8) for at in nibbles], -1).flatten(1)
