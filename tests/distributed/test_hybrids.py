"""Hybrid models on several ranks, and their snapshots in host memory and on disk."""

import pytest

from appliance.config.cache_groups import StateLimits
from appliance.config.kv_sharing import OffloadConfig
from appliance.protocol.commands import FlushCache
from tests.support.engine import counter_value, start_engine
from tests.support.hybrids import add_mtp, save_hybrid
from tests.support.offloading import (
    OTHER,
    SMALL,
    assert_same,
    on_disk,
    page_files,
    reply_to,
)
from tests.support.ranks import compare_with_one_rank, mixed_requests, start_ranks, with_adapter

long = pytest.mark.long


@pytest.mark.parametrize(
    ("name", "layout", "algorithm"),
    [
        ("qwen3.5", {"tp_size": 2, "pp_size": 2}, "NEXTN"),
        pytest.param("qwen3-next", {"tp_size": 2}, "NEXTN", marks=long),
        pytest.param("qwen4 moe", {"tp_size": 2, "pp_size": 3}, "NEXTN", marks=long),
        pytest.param("granite-h dense", {"tp_size": 2}, "NGRAM", marks=long),
        pytest.param("nemotron-h latent", {"tp_size": 2, "pp_size": 3}, "NEXTN", marks=long),
        pytest.param("lfm3", {"tp_size": 2, "pp_size": 2}, "NGRAM", marks=long),
        pytest.param("lfm2 moe", {"pp_size": 3}, None, marks=long),
    ],
    ids=str,
)
def test_ranks_reply_as_one_process_does(name, layout, algorithm, tmp_path):
    base = tmp_path / "base"
    reference = save_hybrid(base, name)
    if algorithm == "NEXTN":
        add_mtp(base, reference.model)
    modules = {"qwen3.5": ["in_proj_qkv", "in_proj_a", "out_proj"], "qwen3-next": ["in_proj_qkvz"]}
    modules["qwen4 moe"] = ["input_mix_weight_up", "index_qk_proj", "key_proj"]
    digest, options = with_adapter(base, tmp_path, ["q_proj", *modules.get(name, ["in_proj"])])
    options["max_total_tokens"] = 96  # So few that some request is preempted, in any layout.
    replies = compare_with_one_rank(layout, base, mixed_requests(digest), algorithm, **options)
    assert any(reply.last.preemptions for reply in replies)
    assert any(reply.drafts for reply in replies) == bool(algorithm)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen4 moe", "lfm3"])
def test_an_evicted_snapshot_comes_back_from_the_host(name, tmp_path):
    save_hybrid(tmp_path, name)
    one_snapshot = {"state_limits": StateLimits(max_states=2), "slots": 1}
    engine = start_engine(tmp_path, offload=OffloadConfig(ratio=4), **SMALL | one_snapshot)
    first = reply_to(engine)
    reply_to(engine, OTHER)
    assert_same(reply_to(engine), first, 80)
    assert counter_value(engine.metrics.offload_pages["restored"]) >= 4
    engine.offloader.flush(FlushCache(""))
    reply_to(engine, OTHER)
    assert reply_to(engine).last.cached_tokens == 0


def test_a_snapshot_outlasts_the_engine_on_disk_and_a_missing_part_is_a_miss(tmp_path):
    model = tmp_path / "model"
    save_hybrid(model, "nemotron-h")
    options = on_disk(tmp_path / "cache") | SMALL
    first = reply_to(start_engine(model, **options))
    assert_same(reply_to(start_engine(model, **options)), first, 80)
    files = page_files(tmp_path / "cache")
    parts = [file for file in files if len(file.name) > min(len(each.name) for each in files)]
    assert len(parts) > 1
    max(parts).unlink()
    assert_same(reply_to(start_engine(model, **options)), first, 0)
    assert_same(reply_to(start_engine(model, **options)), first, 80)
    assert reply_to(start_engine(model, "NGRAM", **options)).last.cached_tokens == 0


@long
def test_a_stage_with_no_attention_offloads_its_state(tmp_path):
    model = tmp_path / "model"
    save_hybrid(model, "qwen3.5")
    replies = []
    for _ in range(2):
        with start_ranks({"pp_size": 3}, model, **on_disk(tmp_path / "cache") | SMALL) as engine:
            replies.append(reply_to(engine))
    assert_same(replies[1], replies[0], 80)
