"""Staging through the GPU's one launch, against staging without it."""

import pytest
import torch

from appliance.protocol.commands import RefusedError
from appliance.weight_sync.staging import Staging
from tests.kernels.states import DEVICE, noise
from tests.unit.test_staging import Table

stash = pytest.importorskip("appliance.kernels.cuda.staging").stage_weights
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16
SIZES = 1, 6, 16 * 300, 16 * 300 + 1, 20_003, 50_000


def staged(tensors, kernel, pages=7):
    table = {name: torch.zeros_like(tensor, dtype=DTYPE) for name, tensor in tensors}
    kv = torch.zeros(1, 2, 12, 16, 3, 100, dtype=DTYPE, device=DEVICE)
    staging = Staging(Table(table), kv, stash=kernel)
    staging.borrow([9, 2, 5, 11, 1, 3, 7][:pages])
    try:
        staging.put_all(tensors)
    finally:
        assert kv.isfinite().all()
    for name, one in staging.tensors.items():
        one.write(table[name])
    return table, {name: one.checksum for name, one in staging.tensors.items()}


@pytest.mark.parametrize("pages", [7, 2])
def test_values_and_checksums_are_the_same(pages):
    tensors = [(str(size), noise(size + 1, dtype=DTYPE)[1:]) for size in SIZES]
    tensors += [("wide", noise(7, dtype=torch.float32))]
    calls = []
    table, sums = staged(tensors, lambda *given: calls.append(given) or stash(*given), pages)
    assert len(calls) == 1
    assert sums == staged(tensors, None, pages)[1]
    assert all(torch.equal(table[name], tensor.to(DTYPE)) for name, tensor in tensors)


@pytest.mark.parametrize("fault", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_refused_by_name(fault):
    tensors = [(name, noise(5000, dtype=DTYPE)) for name in "abc"]
    tensors[1][1][-1] = fault
    with pytest.raises(RefusedError, match="b holds NaN"):
        staged(tensors, stash)
