"""The declarations of the layers' parameters, and the shards that follow from them."""

import pytest
import torch

from appliance.config.layout import adaptable_modules
from appliance.config.model import AttentionSpec, DecoderSpec, LayerSpec, MLASpec, MlpSpec, MoESpec
from appliance.config.parallel import ParallelConfig
from appliance.config.sharding import (
    Section,
    Sharding,
    shard_shape,
    split_vocabulary,
    vocabulary_shard_size,
)
from appliance.layers.lm_head import join_logits
from appliance.layers.shards import take_shard, write_shard


@pytest.mark.parametrize("dim", [0, 1])
def test_each_section_is_divided_by_itself_and_too_few_heads_are_repeated(dim):
    sharding = Sharding("attention", dim, (Section(4), Section(6, num_heads=2)))
    tensor = torch.arange(10).repeat(3, 1).transpose(1, dim)
    expected = [[0, 4, 5, 6], [1, 4, 5, 6], [2, 7, 8, 9], [3, 7, 8, 9]]
    joined = torch.full_like(tensor, -1)
    for rank, indices in enumerate(expected):
        parallel = ParallelConfig(rank=rank, tp_size=4)
        shard = take_shard(tensor, sharding, parallel)
        assert shard.transpose(1, dim).tolist() == [indices] * 3
        assert shard.shape == shard_shape(tensor.shape, sharding, parallel)
        write_shard(joined, shard, sharding, parallel)
    assert torch.equal(joined, tensor)


@pytest.mark.parametrize("vocab_size", [5, 40, 361, 384])
@pytest.mark.parametrize("tp_size", [2, 3, 8])
def test_a_vocabulary_of_any_size_has_equal_shards_that_join(vocab_size, tp_size):
    ids = torch.arange(vocab_size)
    ranks = [ParallelConfig(rank=rank, tp_size=tp_size) for rank in range(tp_size)]
    shards = [take_shard(ids, split_vocabulary(vocab_size), rank) for rank in ranks]
    assert {len(shard) for shard in shards} == {vocabulary_shard_size(vocab_size, ranks[0])}
    assert len(shards[0]) < vocab_size / tp_size + 16
    assert torch.equal(join_logits([shard[None] for shard in shards], vocab_size), ids[None])


def test_adaptable_modules_keep_the_order_that_stored_adapters_have_hashed():
    mla = MLASpec(kv_lora_rank=6, q_lora_rank=5, qk_nope_head_dim=3, v_head_dim=7)
    layer = LayerSpec(
        mixer=AttentionSpec(2, 1, 8, mla=mla), mlp=MoESpec(4, 2, 9, shared_expert=MlpSpec(11))
    )
    spec = DecoderSpec(vocab_size=20, hidden_size=4, layers=(layer,), max_positions=1)
    assert list(adaptable_modules(spec).items()) == [
        ("model.embed_tokens", (20, 4)),
        ("lm_head", (4, 20)),
        ("model.layers.0.self_attn.q_b_proj", (5, 10)),
        ("model.layers.0.self_attn.q_a_proj", (4, 5)),
        ("model.layers.0.self_attn.kv_a_proj_with_mqa", (4, 8)),
        ("model.layers.0.self_attn.o_proj", (14, 4)),
        ("model.layers.0.mlp.shared_experts.gate_proj", (4, 11)),
        ("model.layers.0.mlp.shared_experts.up_proj", (4, 11)),
        ("model.layers.0.mlp.shared_experts.down_proj", (11, 4)),
    ]
