"""Which ranks this machine runs, and whether the flags and the model allow them."""

from typing import NamedTuple

from appliance.config.errors import StartError
from appliance.config.model import DecoderSpec
from appliance.config.parallel import ParallelConfig
from appliance.config.settings import Settings


class Rank(NamedTuple):
    replica: int
    parallel: ParallelConfig
    gpu_id: int

    @property
    def name(self) -> str:
        replica, rank = self.replica, self.parallel.rank
        return "engine" + f"-dp{replica}" * bool(replica) + f"-rank{rank}" * bool(rank)


def local_ranks(settings: Settings) -> list[Rank]:
    s = settings
    attn_dp_size = s.attn_dp_size or (s.dp_size if s.enable_dp_attention else 1)
    ep_size = s.ep_size or (s.tp_size if s.enable_eplb else 1)
    replicas, ranks = s.replicas, s.tp_size * s.pp_size
    has_tiers = s.enable_hierarchical_cache or s.disaggregation_mode != "null"
    has_events = s.kv_events_config.publisher != "null"
    tunes_eplb = s.ep_num_redundant_experts or s.eplb_min_rebalancing_utilization_threshold < 1
    offloads, has_disk = s.disaggregation_decode_enable_offload_kvcache, s.hicache_storage_backend
    is_decoder = s.disaggregation_mode == "decode"
    _refuse(
        (
            s.tp_size % attn_dp_size,
            f"{attn_dp_size} attention groups do not divide --tp-size {s.tp_size}",
        ),
        (s.tp_size % ep_size, f"--ep-size {ep_size} does not divide --tp-size {s.tp_size}"),
        (ranks % s.nnodes, f"--nnodes {s.nnodes} does not divide the {ranks} ranks"),
        (s.node_rank >= s.nnodes, f"--node-rank {s.node_rank} is not below --nnodes {s.nnodes}"),
        (s.nnodes > 1 and not s.dist_init_addr, "--nnodes needs --dist-init-addr HOST:PORT"),
        (s.nnodes > 1 and replicas > 1, "--dp-size is for one machine: put a gateway before more"),
        (
            s.enable_eplb and ep_size == 1,
            "--enable-eplb needs --tp-size and --ep-size of 2 or more",
        ),
        (tunes_eplb and not s.enable_eplb, "redundant experts and a threshold need --enable-eplb"),
        (attn_dp_size > 1 and has_tiers, "DP attention has no lower tiers, and hands no KV over"),
        (attn_dp_size > 1 and has_events, "DP attention publishes no KV events"),
        (
            s.disable_radix_cache and (has_tiers or has_events),
            "tiers, handovers and KV events need the cache: remove --disable-radix-cache",
        ),
        (
            (has_disk or s.hicache_size) and not has_tiers,
            "--hicache-size and --hicache-storage-backend need --enable-hierarchical-cache",
        ),
        (
            offloads and not (is_decoder and has_disk),
            "offloading needs --disaggregation-mode decode and --hicache-storage-backend file",
        ),
        (is_decoder and not s.disaggregation_peer, "a decode worker needs --disaggregation-peer"),
    )
    here = ranks // s.nnodes
    return [
        Rank(
            replica,
            ParallelConfig(
                s.node_rank * here + i,
                s.tp_size,
                s.pp_size,
                ep_size,
                attn_dp_size,
                s.ep_num_redundant_experts,
            ),
            s.base_gpu_id + (replica * here + i) * s.gpu_id_step,
        )
        for replica in range(replicas)
        for i in range(here)
    ]


def check_model(spec: DecoderSpec, parallel: ParallelConfig, settings: Settings) -> None:
    attention, experts, size = spec.attention, spec.experts, parallel.heads.size
    counts_experts = settings.enable_eplb or settings.expert_distribution_recorder_mode
    moves_kv = settings.enable_hierarchical_cache or settings.disaggregation_mode != "null"
    _refuse(
        (not experts and (parallel.ep_size > 1 or counts_experts), "this model has no experts"),
        (spec.encoder and moves_kv, "an encoder has no KV to keep or to hand over"),
        (
            parallel.world_size > 1 and (spec.encoder or spec.uses_transformers_backend),
            "encoders, and models that `transformers` runs, take one rank: use --dp-size",
        ),
        (
            parallel.pp_size > spec.layers,
            f"--pp-size {parallel.pp_size} is more than the {spec.layers} layers",
        ),
        (attention.heads % size, f"{size} ranks do not divide the {attention.heads} heads"),
        (
            attention.kv_heads % size and size % attention.kv_heads,
            f"{size} ranks neither divide nor repeat the {attention.kv_heads} KV heads",
        ),
    )
    value_dim = attention.latent.value_dim if attention.latent else attention.head_dim
    widths = [(attention.heads * value_dim, size)]  # The inputs that are divided, and by what.
    if not experts or experts.dense_layers:
        widths.append((spec.mlp.width, parallel.tp_size))
    if experts:
        widths += [
            (experts.shared_width, parallel.tp_size),
            (experts.width, parallel.expert_width.size),
        ]
        total = experts.count + parallel.redundant
        _refuse(
            (
                total % parallel.ep_size,
                f"--ep-size {parallel.ep_size} does not divide the {total} experts",
            ),
            (
                total > experts.count * parallel.ep_size,
                "that is more than each expert on each rank",
            ),
        )
    quantization = spec.quantization
    for index, (width, parts) in enumerate(widths):
        is_plain = not quantization or (quantization.method == "mxfp4" and index < len(widths) - 1)
        group = 1 if is_plain or not quantization else quantization.group or 8 // quantization.bits
        whole = f" into groups of {group}" if group > 1 else ""
        _refuse(
            (
                parts > 1 and width % (parts * group),
                f"{parts} ranks do not divide a width of {width:,}{whole}: "
                "choose another --tp-size, or use --ep-size or --pp-size",
            )
        )
    is_reordered = quantization and quantization.is_reordered
    _refuse(
        (
            is_reordered and parallel.tp_size > 1,
            "GPTQ with desc_act cannot be divided: use --pp-size",
        )
    )


def _refuse(*faults: tuple[object, str]) -> None:
    for is_fault, reason in faults:
        if is_fault:
            raise StartError(reason)
