"""SGLang's flags that are not settings of ours: whether each is accepted or refused, and why."""

from collections.abc import Mapping
from types import MappingProxyType

from appliance.config.flag_rules import OFF, Accepted, OtherFlag, Refused, flags

SGLANG_ALIASES: Mapping[str, str] = MappingProxyType(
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

SGLANG_FLAGS: Mapping[str, OtherFlag] = MappingProxyType(
    flags(
        Accepted("it is always on"),
        switches="enable_metrics enable_cache_report enable_priority_scheduling enable_mixed_chunk "
        "enable_lora",
    )
    | flags(
        Accepted("pages hold 16 tokens, and prefixes match to the token"), one_value="page_size"
    )
    | flags(
        Accepted("tenants get fair shares by weight, and their requests go by priority"),
        one_value="schedule_policy schedule_conservativeness",
    )
    | flags(
        Accepted("the engine chooses its own kernels"),
        switches="disable_flashinfer enable_mla attention_reduce_in_fp32",
        one_value="attention_backend sampling_backend torch_compile_max_bs lora_backend",
    )
    | flags(
        Accepted("it tunes a part that this engine does not have"),
        switches="enable_p2p_check disable_custom_all_reduce show_time_cost "
        "disable_disk_cache efficient_weight_load",
        many_values="additional_ports",
    )
    | flags(Accepted("constraints always use xgrammar"), one_value="grammar_backend")
    | flags(Refused("FP8 KV has no scales"), one_value="quantization_param_path")
    | flags(Refused("recurrent state is float32", ("float32",)), one_value="mamba_ssm_dtype")
    | flags(
        Accepted("snapshots of recurrent state are taken where a conversation can go on"),
        one_value="mamba_scheduler_strategy mamba_track_interval",
    )
    | flags(Refused("weights stay on the device", ("0", *OFF)), one_value="cpu_offload_gb")
    | flags(Refused("requests never run code", OFF), switches="enable_custom_logit_processor")
    | flags(Accepted("an adapter may change any linear layer"), many_values="lora_target_modules")
    | flags(
        Accepted("draft tokens form one sequence of adaptive length, not a tree"),
        one_value="speculative_eagle_topk speculative_attention_mode speculative_ngram_match_type "
        "speculative_ngram_min_match_window_size speculative_ngram_max_match_window_size "
        "speculative_ngram_min_bfs_breadth speculative_ngram_max_bfs_breadth "
        "speculative_ngram_branch_length speculative_ngram_capacity",
    )
    | flags(
        Refused("a draft token is accepted only if it equals the sampled one", ("1", "1.0")),
        one_value="speculative_accept_threshold_single speculative_accept_threshold_acc",
    )
    | flags(
        Accepted("offloaded pages are written through to host memory and disk"),
        one_value="hicache_write_policy hicache_io_backend hicache_mem_layout",
    )
    | flags(
        Accepted("KV travels over TCP, between two appliances"),
        one_value="disaggregation_transfer_backend disaggregation_ib_device",
    )
    | flags(
        Accepted("experts are moved a layer at a time, and counted whenever they are recorded"),
        switches="enable_expert_distribution_metrics",
        one_value="eplb_rebalance_layers_per_chunk eplb_algorithm",
    )
    | flags(
        Refused("this report is not made", OFF),
        many_values="tokenizer_metrics_allowed_custom_labels",
    )
    | flags(Refused("files are kept in --data-dir"), one_value="file_storage_path file_storage_pth")
)
