"""Quantizes an update's matrices for a model that was quantized as it loaded.

The loader's function does the arithmetic, on the same device and from the same dtype, so the result
has the bits that a start on those weights would give.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from appliance.kernels.interface import FP8
from appliance.layers.quantization.fp8 import quantize_by_row
from appliance.models.weight_table import WeightTable
from appliance.protocol.commands import RefusedError
from appliance.weight_sync.checksum import CHUNK_ELEMENTS

_BATCH_BYTES = 1 << 26  # Small matrices, such as experts, share a check and a staging launch.


def require_updatable(weights: WeightTable) -> None:
    """Refuses an update that could not match the model, such as one quantized elsewhere."""
    if weights.update_refusal:
        raise RefusedError(weights.update_refusal)


def as_declared(weights: WeightTable, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The table's tensors for a whole one of 16 bits or more: its codes and scales, or itself.

    A tensor that does not fit the model passes through, for the caller to refuse.
    """
    scales_name = weights.scales_names.get(name)
    is_unquantized = tensor.is_floating_point() and tensor.itemsize > 1
    if not (scales_name and is_unquantized and tensor.shape == weights.global_tensors[name].shape):
        return {name: tensor}
    rows_per_chunk = max(CHUNK_ELEMENTS // tensor.shape[1], 1)
    chunks = [quantize_by_row(rows.to(weights.device)) for rows in tensor.split(rows_per_chunk)]
    return {
        name: torch.cat([chunk["weight"] for chunk in chunks]),
        scales_name: torch.cat([chunk["scales"] for chunk in chunks]),
    }


def quantize_in_batches(
    weights: WeightTable, matrices: Mapping[str, Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Yields the codes and scales of a few matrices at a time. Refuses one that is not finite."""
    names: list[str] = []
    num_bytes = 0
    for index, (name, matrix) in enumerate(matrices.items(), 1):
        names.append(name)
        num_bytes += matrix.numel()
        if num_bytes >= _BATCH_BYTES or index == len(matrices):
            yield _quantize_batch(weights, {name: matrices[name] for name in names})
            names = []
            num_bytes = 0


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The values that rows of codes stand for."""
    return codes.view(FP8).float() * scales


def not_finite_error(name: str, dtype: torch.dtype) -> RefusedError:
    return RefusedError(f"{name} holds NaN or infinite values, as {dtype}")


def _quantize_batch(weights: WeightTable, matrices: Mapping[str, Tensor]) -> dict[str, Tensor]:
    batch: dict[str, Tensor] = {}
    for name, matrix in matrices.items():
        batch |= as_declared(weights, name, matrix)
    scales = {name: batch[weights.scales_names[name]] for name in matrices}
    if not _are_rows_finite(torch.cat([*scales.values()]), weights.dtype):
        name = next(name for name in scales if not _are_rows_finite(scales[name], weights.dtype))
        raise not_finite_error(name, weights.dtype)
    return batch


def _are_rows_finite(scales: Tensor, dtype: torch.dtype) -> bool:
    """A row's largest value is its scale times the largest code. A NaN makes its scale NaN."""
    return bool((scales * torch.finfo(FP8).max).to(dtype).isfinite().all())
