"""SGLang's flags that are not settings of ours, and what becomes of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from appliance.config.command_line import Arity


@dataclass(frozen=True)
class Accepted:
    """A switch for what is always on, or a tuning hint that means nothing here."""

    note: str


@dataclass(frozen=True)
class Refused:
    """Asks for behaviour that we lack, unless its value is one of `harmless`."""

    reason: str
    harmless: tuple[str, ...] = ()


@dataclass(frozen=True)
class ForeignFlag:
    """A flag of another server: what becomes of it, and how many values it takes."""

    rule: Accepted | Refused
    arity: Arity


def _all(
    rule: Accepted | Refused, *, switches: str = "", one_value: str = "", many_values: str = ""
) -> dict[str, ForeignFlag]:
    groups = {Arity.SWITCH: switches, Arity.ONE: one_value, Arity.MANY: many_values}
    return {
        name: ForeignFlag(rule, arity) for arity, names in groups.items() for name in names.split()
    }


_OFF = ("false",)

ALIASES: Mapping[str, str] = MappingProxyType(
    {
        "model": "model_path",
        "tp": "tp_size",
        "tensor_parallel_size": "tp_size",
        "dp": "dp_size",
        "data_parallel_size": "dp_size",
        "pp": "pp_size",
        "pipeline_parallel_size": "pp_size",
        "ep": "ep_size",
        "expert_parallel_size": "ep_size",
        "nccl_init_addr": "dist_init_addr",
        "mem_fraction": "mem_fraction_static",
        "max_device_loras": "max_loras_per_batch",
        "max_host_loras": "max_loaded_loras",
        "oltp_traces_endpoint": "otlp_traces_endpoint",
    }
)

SGLANG_FLAGS: Mapping[str, ForeignFlag] = MappingProxyType(
    _all(
        Accepted("it is always on"),
        switches="enable_metrics enable_cache_report enable_priority_scheduling enable_mixed_chunk "
        "enable_lora",
    )
    | _all(Accepted("pages hold 16 tokens, and prefixes match to the token"), one_value="page_size")
    | _all(
        Accepted("tenants take turns by weight, and their requests by priority"),
        one_value="schedule_policy schedule_conservativeness",
    )
    | _all(
        Accepted("the engine chooses its own kernels"),
        switches="disable_flashinfer enable_mla attention_reduce_in_fp32",
        one_value="attention_backend sampling_backend torch_compile_max_bs lora_backend",
    )
    | _all(
        Accepted("it tunes a part that this engine does not have"),
        switches="enable_p2p_check disable_custom_all_reduce show_time_cost "
        "disable_disk_cache efficient_weight_load",
        many_values="additional_ports",
    )
    | _all(Accepted("constraints always use xgrammar"), one_value="grammar_backend")
    | _all(Refused("FP8 KV has no scales"), one_value="quantization_param_path")
    | _all(Refused("weights stay on the device", ("0", *_OFF)), one_value="cpu_offload_gb")
    | _all(
        Refused("a higher priority goes first", _OFF), switches="schedule_low_priority_values_first"
    )
    | _all(Refused("requests never run code", _OFF), switches="enable_custom_logit_processor")
    | _all(Accepted("an adapter may change any linear layer"), many_values="lora_target_modules")
    | _all(
        Accepted("drafts are chains, whose length adapts"),
        one_value="speculative_eagle_topk speculative_attention_mode speculative_ngram_match_type "
        "speculative_ngram_min_match_window_size speculative_ngram_max_match_window_size "
        "speculative_ngram_min_bfs_breadth speculative_ngram_max_bfs_breadth "
        "speculative_ngram_branch_length speculative_ngram_capacity",
    )
    | _all(
        Refused("a draft stands only if it equals the sample", ("1", "1.0")),
        one_value="speculative_accept_threshold_single speculative_accept_threshold_acc",
    )
    | _all(
        Accepted("every full page is written through to the lower tiers"),
        one_value="hicache_write_policy hicache_io_backend hicache_mem_layout "
        "hicache_storage_prefetch_policy",
    )
    | _all(
        Accepted("KV travels over TCP, between two appliances"),
        one_value="disaggregation_transfer_backend disaggregation_ib_device",
    )
    | _all(
        Accepted("experts are moved a layer at a time, and counted whenever they are recorded"),
        switches="enable_expert_distribution_metrics",
        one_value="eplb_rebalance_layers_per_chunk eplb_algorithm",
    )
    | _all(
        Refused("this report is not made", _OFF),
        many_values="tokenizer_metrics_allowed_custom_labels",
    )
    | _all(Refused("files are kept in --data-dir"), one_value="file_storage_path file_storage_pth")
)
