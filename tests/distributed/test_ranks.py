"""Each parallel layout against one process, with gloo and a process for each rank."""

import pytest
import torch

from appliance.config.errors import StartError
from appliance.config.parallel import BalanceConfig, ParallelConfig
from appliance.models.builder import count_weight_bytes
from appliance.weight_sync.staging import combine
from tests.support.compressed import INT4, SCHEMES, save_compressed
from tests.support.drafters import add_mtp, save_eagle, save_lookalike
from tests.support.engine import (
    ask,
    counter_value,
    engine_config,
    generate,
    random_prompt,
    start_engine,
)
from tests.support.families import FAMILIES, save_family
from tests.support.media import MediaModel, media_requests
from tests.support.models import save_model
from tests.support.quantized import FORMATS, MIXED_FORMATS, save_quantized, weight_only_flags
from tests.support.ranks import (
    assert_same,
    compare_with_one_rank,
    mixed_requests,
    start_ranks,
    with_adapter,
)
from tests.support.vision import media_model

long = pytest.mark.long
EIGHT_HEADS = {"hidden_size": 64, "num_attention_heads": 8, "intermediate_size": 48}
MODELS = {
    "dense": ("qwen2 with windows", EIGHT_HEADS | {"num_key_value_heads": 2}),
    "moe": ("qwen3 moe", EIGHT_HEADS | {"num_experts": 8, "moe_intermediate_size": 24}),
    "mla": ("deepseek v3", EIGHT_HEADS | {"num_key_value_heads": 8, "moe_intermediate_size": 24}),
}
LAYOUTS = [
    {"tp_size": 2},
    {"tp_size": 4},
    {"pp_size": 3},
    {"tp_size": 2, "pp_size": 2},
    {"tp_size": 2, "attn_dp_size": 2},
    {"tp_size": 4, "attn_dp_size": 2},
    {"tp_size": 2, "pp_size": 2, "attn_dp_size": 2},
]
EP_LAYOUTS = [
    {"tp_size": 2, "ep_size": 2},
    {"tp_size": 4, "ep_size": 2},
    {"tp_size": 2, "ep_size": 2, "attn_dp_size": 2},
    {"tp_size": 2, "ep_size": 2, "pp_size": 2, "num_redundant_experts": 2},
]
QUICK = [("dense", {"tp_size": 4}), ("moe", EP_LAYOUTS[3]), ("mla", EP_LAYOUTS[2])]
QUICK_WITH_DRAFTS = "EAGLE3", {"tp_size": 2, "pp_size": 2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for kind, (family, sizes) in MODELS.items():
        save_family(folder / kind, family, **sizes)
    return folder


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param(
            kind, layout, marks=[] if (kind, layout) in QUICK else [long], id=f"{kind} {layout}"
        )
        for kind in MODELS
        for layout in (LAYOUTS if kind == "dense" else LAYOUTS + EP_LAYOUTS)
    ],
)
def test_each_layout_gives_the_tokens_of_one_process_with_an_adapter_too(
    models, tmp_path, kind, layout
):
    modules = {
        "dense": "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj embed_tokens lm_head",
        "moe": "q_proj v_proj o_proj",
        "mla": "q_a_proj q_b_proj kv_a_proj_with_mqa o_proj",
    }
    digest, options = with_adapter(models / kind, tmp_path, modules[kind].split())
    requests = mixed_requests(digest)
    has_experts = kind != "dense"
    requests[0]["returns_routed_experts"] = has_experts
    options["records_routed_experts"] = has_experts
    replies = compare_with_one_rank(layout, models / kind, requests, **options)
    assert any(reply.last.cached_tokens for reply in replies)


@long
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_over_two_ranks_in_two_stages(name, tmp_path):
    save_family(tmp_path, name)
    pp_size = 1 if name == "gemma4 small" else 2  # Its layers share KV.
    compare_with_one_rank({"tp_size": 2, "pp_size": pp_size}, tmp_path, mixed_requests())


@long
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3 vl", {"tp_size": 2, "pp_size": 3}),
        ("qwen3 vl", {"tp_size": 2, "attn_dp_size": 2}),
        ("gemma4 moe", {"tp_size": 2, "pp_size": 2}),
        ("gemma4 moe", {"tp_size": 2, "attn_dp_size": 2}),
        ("gemma4 small", {"tp_size": 2, "attn_dp_size": 2}),
    ],
    ids=str,
)
def test_deepstack_and_images_that_see_ahead(kind, layout, tmp_path):
    requests = list(media_requests(tmp_path, media_model(tmp_path, kind)))
    compare_with_one_rank(layout, tmp_path, requests)


@long
def test_an_adapter_of_fused_projections(tmp_path):
    base = tmp_path / "base"
    save_family(base, "phi3")
    digest, options = with_adapter(base, tmp_path, ["qkv_proj", "gate_up_proj", "down_proj"])
    compare_with_one_rank({"tp_size": 2}, base, mixed_requests(digest), **options)


@long
@pytest.mark.parametrize("layout", [{"tp_size": 4}, {"tp_size": 2, "attn_dp_size": 2}], ids=str)
def test_a_qk_norm_over_all_heads(layout, tmp_path):
    save_family(base := tmp_path / "base", "olmo2", **EIGHT_HEADS)
    digest, options = with_adapter(base, tmp_path, ["q_proj", "k_proj", "down_proj"])
    compare_with_one_rank(layout, base, mixed_requests(digest), **options)


def test_a_qk_norm_over_all_heads_is_refused_where_dp_attention_shards_them(tmp_path):
    save_family(tmp_path, "olmo2")
    config = engine_config(tmp_path, parallel=ParallelConfig(tp_size=4, attn_dp_size=2))
    with pytest.raises(StartError, match="a QK norm over all heads"):
        count_weight_bytes(config, torch.float32)


@long
@pytest.mark.parametrize("name", FORMATS)
def test_each_quantized_format(name, tmp_path):
    base = save_model(tmp_path / "base", "qwen2", intermediate_size=128)
    packed, _ = save_quantized(base, tmp_path, FORMATS[name])
    layout = (
        {"pp_size": 2} if (FORMATS[name] or {}).get("desc_act") else {"tp_size": 2, "pp_size": 2}
    )
    compare_with_one_rank(layout, packed, mixed_requests(), flags=weight_only_flags(name))


@long
@pytest.mark.parametrize("name", MIXED_FORMATS)
def test_each_config_of_mixed_formats(name, tmp_path):
    base = save_model(tmp_path / "base", "qwen2", intermediate_size=128)
    packed, _ = save_quantized(base, tmp_path, *MIXED_FORMATS[name])
    compare_with_one_rank(
        {"pp_size" if name == "gptq dynamic" else "tp_size": 2},
        packed,
        mixed_requests(),
        flags=weight_only_flags(name),
    )


@pytest.mark.parametrize(
    ("name", "ep_size"),
    [
        ("several groups", 1),
        pytest.param("several groups", 2, marks=long),
        *(pytest.param(name, 1, marks=long) for name in SCHEMES if name != "several groups"),
    ],
)
def test_compressed_tensors_with_experts_and_an_adapter(name, ep_size, tmp_path):
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 64, "mlp_only_layers": [0]}
    base = save_model(tmp_path / "base", "qwen3_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    packed, _ = save_compressed(base, tmp_path, SCHEMES[name])
    digest, options = with_adapter(base, tmp_path, ["q_proj", "v_proj", "o_proj"])
    compare_with_one_rank(
        {"tp_size": 2, "ep_size": ep_size}, packed, mixed_requests(digest), **options
    )


@long
@pytest.mark.parametrize(
    ("name", "ep_size"), [("fp8 by tensor", 1), ("fp8 by tensor", 2), ("fp8 by block", 1)]
)
def test_8_bit_activations_on_two_ranks_and_after_experts_move(name, ep_size, tmp_path):
    """The requests are short, so that a value which noise rounds the other way spoils only one."""
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    base = save_model(tmp_path / "base", "qwen3_moe", head_dim=32, **sizes)
    packed, _ = save_quantized(base, tmp_path, FORMATS[name])
    requests = [ask(random_prompt(2, seed), 3) for seed in range(10)]
    expected = generate(start_engine(packed), requests)
    layout = {"tp_size": 2, "ep_size": ep_size}
    options = {}
    if ep_size > 1:
        layout["num_redundant_experts"] = 2
        options["balance"] = BalanceConfig(interval=2)
    with start_ranks(layout, packed, **options) as engine:
        for _ in range(3):
            replies = zip(generate(engine, requests), expected, strict=True)
            assert sum(a.logprobs == pytest.approx(b.logprobs, abs=1e-3) for a, b in replies) >= 8
        assert ep_size == 1 or counter_value(engine.metrics.expert_moves) > 0


@long
def test_act_order_in_column_parallel_modules(tmp_path):
    groups = [{"targets": ["re:.*(q|k|v|gate|up)_proj"], "weights": INT4}]
    packed, _ = save_compressed(save_model(tmp_path / "base"), tmp_path, groups, has_g_idx=True)
    compare_with_one_rank({"tp_size": 2}, packed, mixed_requests())


@long
@pytest.mark.parametrize("layout", [{"tp_size": 2, "attn_dp_size": 2}, {"pp_size": 2}], ids=str)
def test_images(layout, tmp_path):
    compare_with_one_rank(
        layout,
        tmp_path,
        list(media_requests(tmp_path, MediaModel(tmp_path, "qwen vl"))),
        max_total_tokens=1024,
    )


@long
def test_random_weights_are_the_same_in_any_layout(models):
    compare_with_one_rank(
        {"tp_size": 2, "ep_size": 2, "pp_size": 2},
        models / "moe",
        [ask([5] * 9, 0, prompt_from=0)],
        dummy_weights=True,
    )


@pytest.mark.parametrize(
    ("algorithm", "layout"),
    [
        pytest.param(
            algorithm,
            layout,
            marks=[] if (algorithm, layout) == QUICK_WITH_DRAFTS else [long],
            id=f"{algorithm} {layout}",
        )
        for algorithm in ("NGRAM", "STANDALONE", "EAGLE3", "NEXTN")
        for layout in ({"tp_size": 2, "pp_size": 2}, {"tp_size": 2, "attn_dp_size": 2})
    ],
)
def test_drafts_change_nothing(algorithm, layout, tmp_path):
    model = tmp_path / "main"
    draft = tmp_path / "draft" if algorithm in ("STANDALONE", "EAGLE3") else None
    if algorithm == "NEXTN":
        add_mtp(model, save_family(model, "deepseek v3").model)
    else:
        save_model(model, num_hidden_layers=8)
    if algorithm == "STANDALONE":
        save_lookalike(model, draft, noise=0.03)
    if algorithm == "EAGLE3":
        save_eagle(draft)
    requests = [
        *mixed_requests(),
        ask([9], 30, logit_bias={7: 30.0}),
        ask([8], 40, temperature=5.0, seed=1),
    ]
    replies = compare_with_one_rank(layout, model, requests, algorithm, draft)
    assert 0 < sum(r.accepted for r in replies) < sum(r.drafts for r in replies)


def update(engine, tensors):
    """Commits tensors, half staged in KV pages and half on the host. Returns what was staged."""
    weights = engine.registry.global_weights
    staging = weights.new_staging(engine.runner.kv_pool, is_broadcast=False)
    staging.borrow(engine.scheduler.kv.lend(staging.pages_for(list(tensors)) // 2, 0))
    weights.open(staging)
    for item in tensors.items():
        staging.put(*item)
    staged = combine([staging])
    before = {name: weights.read(name, staged) for name in staged}
    engine.registry.commit(engine.registry.first, staged, [staging])
    weights.drop([staging])
    engine.scheduler.kv.take_back(staging.pages)
    engine.scheduler.flush()
    assert all(torch.equal(weights.read(name, {}), before[name]) for name in staged)
    return before


@pytest.mark.long
def test_balancing_evens_a_skewed_load_and_changes_no_output(tmp_path):
    sizes = MODELS["mla"][1] | {"n_group": 1, "topk_group": 1}
    model = save_family(tmp_path, "deepseek v3", **sizes).model
    for layer in model.model.layers[1:]:  # The second rank's experts are everyone's favourites.
        layer.mlp.gate.e_score_correction_bias[4:7] += 0.5
    tensors = model.state_dict()
    single_rank = start_engine(tmp_path)
    layout = {"tp_size": 4, "ep_size": 4, "num_redundant_experts": 4}
    balance = BalanceConfig(folder=str(tmp_path / "dumps"), interval=40)
    requests = [ask(random_prompt(9, i), 38, temperature=1.0, seed=i) for i in range(8)]
    with start_ranks(layout, tmp_path, balance=balance) as engine:
        assert engine.registry.tensor_checksums({}) == single_rank.registry.tensor_checksums({})
        values = update(engine, tensors)
        assert all(map(torch.equal, values.values(), update(single_rank, tensors).values()))
        expected = generate(single_rank, requests)
        moves = engine.metrics.expert_moves
        engine.expert_balancer.record("start")
        assert_same(generate(engine, requests), expected)
        before = engine.expert_balancer.balance[0]
        (name,) = engine.expert_balancer.record("dump")
        assert counter_value(moves) == 0
        for _ in range(2):
            assert_same(generate(engine, requests), expected)
        after = engine.expert_balancer.balance[0]
        print(f"balance {before:.2f} before, {after:.2f} after, {counter_value(moves)} moves")
        assert counter_value(moves) > 0 and after > before + 0.15

        for tensor in tensors.values():  # Updates find the experts where they have gone.
            tensor += torch.randn_like(tensor) / 30
        update(engine, tensors)
        update(single_rank, tensors)
        assert_same(generate(engine, requests[:2]), generate(single_rank, requests[:2]))
    counts = torch.load(tmp_path / "dumps" / name)["logical_count"]
    assert counts.shape == (38, 3, 12)
    assert counts.sum(2)[:2].tolist() == [[0, 216, 216], [0, 24, 24]]


@long
def test_no_expert_moves_while_the_balance_is_above_the_threshold(models):
    balance = BalanceConfig(interval=5, threshold=0.5)
    with start_ranks({"tp_size": 2, "ep_size": 2}, models / "moe", balance=balance) as engine:
        generate(engine, mixed_requests())
        assert counter_value(engine.metrics.expert_moves) == 0
        assert 0.5 < engine.expert_balancer.balance[2] < 0.95
