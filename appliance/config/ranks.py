"""Works out which ranks this machine runs, and refuses flags that do not go together."""

from typing import NamedTuple

from appliance.config.errors import StartError
from appliance.config.parallel import ParallelConfig
from appliance.config.settings import Settings


class Rank(NamedTuple):
    """One engine process: its data-parallel replica, its rank within that, and its GPU."""

    replica: int
    parallel: ParallelConfig
    gpu_id: int

    @property
    def name(self) -> str:
        """The process's name in logs and /status, such as `engine` or `engine-dp1-rank3`."""
        name = "engine"
        if self.replica:
            name += f"-dp{self.replica}"
        if self.parallel.rank:
            name += f"-rank{self.parallel.rank}"
        return name


def local_ranks(settings: Settings) -> list[Rank]:
    """The ranks of all replicas on this machine."""
    parallel = ParallelConfig(
        tp_size=settings.tp_size,
        pp_size=settings.pp_size,
        ep_size=settings.ep_size or (settings.tp_size if settings.enable_eplb else 1),
        attn_dp_size=settings.attn_dp_size
        or (settings.dp_size if settings.enable_dp_attention else 1),
        num_redundant_experts=settings.ep_num_redundant_experts,
    )
    _check_parallel_flags(settings, parallel)
    _check_eplb_flags(settings, parallel)
    _check_kv_flags(settings, parallel)

    ranks_per_node = parallel.world_size // settings.nnodes
    first_rank = settings.node_rank * ranks_per_node
    ranks: list[Rank] = []
    for replica in range(settings.replicas):
        for rank in range(first_rank, first_rank + ranks_per_node):
            gpu_id = settings.base_gpu_id + len(ranks) * settings.gpu_id_step
            ranks.append(Rank(replica, parallel.with_rank(rank), gpu_id))
    return ranks


def _check_parallel_flags(settings: Settings, parallel: ParallelConfig) -> None:
    tp_size = parallel.tp_size
    num_nodes = settings.nnodes
    if tp_size % parallel.attn_dp_size:
        raise StartError(
            f"{parallel.attn_dp_size} attention groups do not divide --tp-size {tp_size}"
        )
    if tp_size % parallel.ep_size:
        raise StartError(f"--ep-size {parallel.ep_size} does not divide --tp-size {tp_size}")
    if parallel.world_size % num_nodes:
        raise StartError(f"--nnodes {num_nodes} does not divide the {parallel.world_size} ranks")
    if settings.node_rank >= num_nodes:
        raise StartError(f"--node-rank {settings.node_rank} is not below --nnodes {num_nodes}")
    if num_nodes > 1 and not settings.dist_init_addr:
        raise StartError("--nnodes needs --dist-init-addr HOST:PORT")
    if num_nodes > 1 and settings.replicas > 1:
        raise StartError("--dp-size is for one machine: put a gateway in front of several")


def _check_eplb_flags(settings: Settings, parallel: ParallelConfig) -> None:
    if settings.enable_eplb and parallel.ep_size == 1:
        raise StartError("--enable-eplb needs --tp-size and --ep-size of 2 or more")
    has_threshold = settings.eplb_min_rebalancing_utilization_threshold < 1
    if (settings.ep_num_redundant_experts or has_threshold) and not settings.enable_eplb:
        raise StartError("redundant experts and a threshold need --enable-eplb")


def _check_kv_flags(settings: Settings, parallel: ParallelConfig) -> None:
    """Checks the flags of KV offloading, prefill/decode disaggregation and KV events."""
    publishes_events = settings.kv_events_config.publisher != "null"
    has_disk = settings.hicache_storage_backend is not None
    is_decode_worker = settings.disaggregation_mode == "decode"
    if settings.enable_hierarchical_cache and settings.disable_hierarchical_cache:
        raise StartError(
            "--enable-hierarchical-cache contradicts --disable-hierarchical-cache: remove one"
        )
    if parallel.attn_dp_size > 1 and settings.offloads_kv:
        raise StartError(
            "DP attention supports neither KV offloading nor prefill/decode disaggregation"
        )
    if parallel.attn_dp_size > 1 and publishes_events:
        raise StartError("DP attention publishes no KV events")
    if settings.disable_radix_cache and (settings.offloads_kv or publishes_events):
        raise StartError(
            "KV offloading, disaggregation and KV events need the cache: "
            "remove --disable-radix-cache"
        )
    if (has_disk or settings.hicache_size) and not settings.offloads_kv:
        raise StartError(
            "--hicache-size and --hicache-storage-backend need --enable-hierarchical-cache"
        )
    if settings.disaggregation_decode_enable_offload_kvcache and not (
        is_decode_worker and has_disk
    ):
        raise StartError(
            "offloading needs --disaggregation-mode decode and --hicache-storage-backend file"
        )
    if is_decode_worker and not settings.disaggregation_peer:
        raise StartError("a decode worker needs --disaggregation-peer")
