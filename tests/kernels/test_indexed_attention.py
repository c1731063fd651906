"""The kernels of indexed attention against the reference."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from appliance.config.model import AttentionSpec, IndexerSpec
from appliance.kernels import reference
from appliance.kernels.interface import IndexCache
from tests.kernels.states import DEVICE, DTYPE, assert_near, gpu_only, int32_tensor, randn

cuda = pytest.importorskip("appliance.kernels.cuda")
launch = pytest.importorskip("appliance.kernels.cuda.indexed.launch")

SMALL = AttentionSpec(
    6, 2, 24, indexer=IndexerSpec(num_heads=3, head_dim=10, block_size=4, num_blocks=9)
)
PUBLISHED = AttentionSpec(
    16, 2, 256, indexer=IndexerSpec(num_heads=4, head_dim=256, block_size=4, num_blocks=512)
)


@pytest.mark.parametrize(
    ("spec", "decodes", "prefills"),
    [
        (SMALL, [1, 39, 0, 40, 150], []),
        (SMALL, [83], [(4, 3), (3, 42)]),
        *gpu_only((PUBLISHED, [1, 2051, 0, 2052, 20_000], [(700, 700), (300, 9000)])),
    ],
)
def test_decodes_and_prefills(spec, decodes, prefills, monkeypatch):
    """`decodes` are lengths, and 0 is padding. `prefills` are tokens in the step, and lengths."""
    if spec is SMALL:  # So that it too needs several launches, and several tiles of scores.
        monkeypatch.setattr(launch, "MAX_INDEX_SCORES", 100)
        monkeypatch.setattr(launch, "_SCORES_PER_TILE", 16)
        monkeypatch.setattr(launch, "_SCORING_PROGRAMS", 2)
    torch.manual_seed(0)
    rows = [(1, end) for end in decodes] + [(min(count, end), end) for count, end in prefills]
    counts, ends = map(list, zip(*rows, strict=True))
    num_pages = len(rows) * (max(ends) // 16 + 1)
    slots = SimpleNamespace(
        pages=int32_tensor(torch.randperm(num_pages).tolist()).view(len(rows), -1)
    )
    positions = [max(at, 0) for count, end in rows for at in range(end - count, end)]
    kv = randn(2, num_pages, 16, spec.num_kv_heads, spec.head_dim)
    queries = randn(len(positions), spec.num_heads, spec.head_dim)

    def small_integers(*shape):  # Their scores are exact, and often tie.
        return torch.randint(-1, 2, (*shape, spec.indexer.head_dim), device=DEVICE).to(DTYPE)

    index = IndexCache(
        small_integers(len(positions), spec.indexer.num_heads), small_integers(num_pages, 16)
    )
    outputs = []
    for kernels in cuda, reference:
        batch = SimpleNamespace(
            slots=int32_tensor(range(len(rows))).flip(0),
            ends=int32_tensor(ends),
            last=int32_tensor(list(accumulate(counts))) - 1,
            positions=int32_tensor(positions),
            queries=queries,
            attended=torch.ones_like(queries),
        )
        attention = kernels.indexed_attention(slots, batch, spec)
        attention.plan(len(decodes), counts[len(decodes) :], ends[len(decodes) :], [], [])
        attention.run(kv, index)
        outputs.append(batch.attended)
    assert_near(*outputs)
