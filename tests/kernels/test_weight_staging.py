"""Staging of weight updates through the Triton kernel, against staging in plain torch."""

import pytest
import torch

from appliance.layers.quantization.fp8 import quantize_by_row
from appliance.protocol.commands import RefusedError
from appliance.weight_sync.checksum import tensor_checksum
from appliance.weight_sync.staging import Staging
from tests.kernels.states import DEVICE, randn
from tests.unit.test_staging import Table, fp8_table

stage_weights = pytest.importorskip("appliance.kernels.cuda.staging").stage_weights
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16
SIZES = 1, 6, 16 * 300, 16 * 300 + 1, 20_003, 50_000


def stage(tensors, kernel, pages=7):
    """Stages and commits named tensors. Returns the weights and their checksums, by name."""
    table = {name: torch.zeros_like(tensor, dtype=DTYPE) for name, tensor in tensors}
    kv = torch.zeros(1, 2, 12, 16, 3, 100, dtype=DTYPE, device=DEVICE)
    staging = Staging(Table(table), kv, kernel=kernel)
    staging.borrow([9, 2, 5, 11, 1, 3, 7][:pages])
    try:
        staging.put_all(tensors)
    finally:
        assert kv.isfinite().all()
    for name, staged in staging.tensors.items():
        staged.write(table[name])
    return table, {name: staged.checksum for name, staged in staging.tensors.items()}


@pytest.mark.parametrize("pages", [7, 2])
def test_values_and_checksums_are_the_same(pages):
    tensors = [(str(size), randn(size + 1, dtype=DTYPE)[1:]) for size in SIZES]
    tensors += [("wide", randn(7, dtype=torch.float32))]
    calls = []

    def recorded_kernel(*args):
        calls.append(args)
        return stage_weights(*args)

    table, checksums = stage(tensors, recorded_kernel, pages)
    assert len(calls) == 1
    assert checksums == stage(tensors, None, pages)[1]
    assert all(torch.equal(table[name], tensor.to(DTYPE)) for name, tensor in tensors)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_refused_by_name(value):
    tensors = [(name, randn(5000, dtype=DTYPE)) for name in "abc"]
    tensors[1][1][-1] = value
    with pytest.raises(RefusedError, match="b holds NaN"):
        stage(tensors, stage_weights)


def test_codes_and_scales_are_staged_as_bytes():
    shapes = {"a": (70, 300), "odd": (3, 5), "c": (2, 4801)}
    sent = {name: randn(*shape, dtype=DTYPE) for name, shape in shapes.items()}
    table = fp8_table(shapes, DTYPE, DEVICE)
    kv = torch.zeros(1, 2, 12, 16, 3, 100, dtype=DTYPE, device=DEVICE)
    num_tensors = []

    def recorded_kernel(tensors, *args):
        num_tensors.append(len(tensors))
        return stage_weights(tensors, *args)

    staging = Staging(table, kv, kernel=recorded_kernel)
    staging.borrow([9, 2, 5, 11, 1])
    staging.put_all([(f"{name}.weight", tensor) for name, tensor in sent.items()])
    assert num_tensors == [5]  # All but the codes with an odd number of bytes.
    for module, tensor in sent.items():
        for suffix, expected in quantize_by_row(tensor).items():
            name = f"{module}.{suffix}"
            staging.tensors[name].write(table.tensors[name])
            assert torch.equal(table.tensors[name], expected)
            assert staging.tensors[name].checksum == tensor_checksum(expected)
    staging.give_up_pages()
    assert not kv.view(torch.uint8).any()
