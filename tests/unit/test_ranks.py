"""Parallel sizes that cannot work end the start, with the reason."""

import pytest

from appliance.config.errors import StartError
from appliance.config.parallel_checks import check_model
from appliance.config.ranks import local_ranks
from appliance.config.sources import read_settings
from appliance.frontend.startup.model import read_model
from tests.support.server import ROOT


def ranks_of(line, shape="llama-3.1-8b"):
    settings, _ = read_settings(
        [*line.split(), "--skip-tokenizer-init", "--load-format", "dummy"], {}
    )
    ranks = local_ranks(settings)
    model, _ = read_model(str(ROOT / "ops/benchmarks/shapes" / shape), settings)
    check_model(model.spec, ranks[0].parallel, settings)
    return [(rank.name, rank.gpu_id) for rank in ranks]


def test_each_rank_has_a_name_and_a_gpu():
    assert ranks_of("--tp 2 --dp 2 --base-gpu-id 4") == [
        ("engine", 4),
        ("engine-rank1", 5),
        ("engine-dp1", 6),
        ("engine-dp1-rank1", 7),
    ]
    line = (
        "--tp 2 --pp 2 --dp 2 --enable-dp-attention --nnodes 2 --node-rank 1 --dist-init-addr a:1"
    )
    assert ranks_of(line) == [("engine-rank2", 0), ("engine-rank3", 1)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--tp 3", "3 ranks do not divide the 32 heads"),
        ("--pp 33", "more than the 32 layers"),
        ("--tp 2 --ep 2", "has no experts"),
        ("--tp 4 --attn-dp-size 3", "3 attention groups"),
        ("--tp 2 --nnodes 2", "needs --dist-init-addr"),
        ("--tp 2 --nnodes 3", "does not divide the 2 ranks"),
        ("--node-rank 1", "not below --nnodes"),
        ("--eplb-min-rebalancing-utilization-threshold 0.5", "need --enable-eplb"),
        ("--enable-eplb", "needs --tp-size"),
        ("--hicache-storage-backend file", "need --enable-hierarchical-cache"),
        ("--enable-hierarchical-cache --disable-hierarchical-cache", "contradicts"),
        ("--disaggregation-mode decode", "needs --disaggregation-peer"),
        ("--disaggregation-mode prefill --disable-radix-cache", "need the cache"),
        ("--disaggregation-decode-enable-offload-kvcache", "offloading needs"),
        ('--kv-events-config {"publisher":"kafka"}', "--kv-events-config"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(line, words):
    with pytest.raises(StartError, match=words):
        ranks_of(line)


def test_experts_and_their_copies_must_divide_among_the_ranks():
    assert len(ranks_of("--tp 8 --enable-eplb --ep-num-redundant-experts 8", "qwen3-30b-a3b")) == 8
    with pytest.raises(StartError, match="does not divide the 131 experts"):
        ranks_of("--tp 8 --enable-eplb --ep-num-redundant-experts 3", "qwen3-30b-a3b")
