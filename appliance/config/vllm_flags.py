"""vLLM's flags that are not settings of ours: how each is translated, accepted or refused.

Those that SGLang has too are in `sglang_flags.py`.
"""

from collections.abc import Mapping
from types import MappingProxyType

from appliance.config import vllm_values
from appliance.config.flag_rules import OFF, Accepted, OtherFlag, Refused, Translated, flags
from appliance.config.vllm_values import by_choice, opposite_of

VLLM_ALIASES: Mapping[str, str] = MappingProxyType(
    {
        "tokenizer": "tokenizer_path",
        "hf_overrides": "json_model_override_args",
        "max_model_len": "context_length",
        "seed": "random_seed",
        "max_num_seqs": "max_running_requests",
        "max_num_batched_tokens": "chunked_prefill_size",
        "device_memory_utilization": "gpu_memory_utilization",
        "max_num_queued_reqs": "max_queued_requests",
        "enforce_eager": "disable_cuda_graph",
        "lora_modules": "lora_paths",
        "max_loras": "max_loras_per_batch",
        "max_cpu_loras": "max_loaded_loras",
        "spec_model": "speculative_draft_model_path",
        "spec_tokens": "speculative_num_steps",
        "api_server_count": "tokenizer_worker_num",
        "distributed_timeout_seconds": "dist_timeout",
        "shutdown_timeout": "drain_timeout",
        "enable_log_requests": "log_requests",
        "uvicorn_log_level": "log_level_http",
    }
)

# Only on a command line. `-ep` is a switch, whereas SGLang's `--ep` is a size.
SHORT_FLAGS: Mapping[str, str] = MappingProxyType(
    {
        "-tp": "tp_size",
        "-pp": "pp_size",
        "-dp": "dp_size",
        "-ep": "enable_expert_parallel",
        "-n": "nnodes",
        "-r": "node_rank",
        "-q": "quantization",
        "-sc": "speculative_config",
        "-cc": "compilation_config",
        "-ac": "attention_config",
        "-asc": "tokenizer_worker_num",
        "-dcp": "decode_context_parallel_size",
        "-pcp": "prefill_context_parallel_size",
        "-dpl": "data_parallel_size_local",
        "-dpa": "data_parallel_address",
        "-dpp": "data_parallel_rpc_port",
        "-dpr": "data_parallel_start_rank",
        "-dpn": "data_parallel_rank",
        "-O": "optimization_level",
    }
)

_EMBEDS = {"is_embedding": True}

_TRANSLATED = (
    flags(
        Translated("The opposite of `--disable-radix-cache`", opposite_of("disable_radix_cache")),
        switches="enable_prefix_caching",
    )
    | flags(
        Translated(
            "The opposite of `--disable-overlap-schedule`", opposite_of("disable_overlap_schedule")
        ),
        switches="async_scheduling",
    )
    | flags(
        Translated(
            "`priority` is `--schedule-low-priority-values-first`, and `fcfs` is the default",
            by_choice(
                {
                    "fcfs": {"schedule_low_priority_values_first": False},
                    "priority": {"schedule_low_priority_values_first": True},
                }
            ),
        ),
        one_value="scheduling_policy",
    )
    | flags(
        Translated(
            "`auto` is `--sampling-defaults model`, and `vllm` is `openai`. A folder is refused",
            by_choice(
                {"auto": {"sampling_defaults": "model"}, "vllm": {"sampling_defaults": "openai"}}
            ),
        ),
        one_value="generation_config",
    )
    | flags(
        Translated(
            "`--preferred-sampling-params`. `max_new_tokens` and `skip_special_tokens` are refused",
            vllm_values.generation_overrides,
        ),
        one_value="override_generation_config",
    )
    | flags(
        Translated(
            "The `--speculative-` flags, from `method`, `model`, `revision` and "
            "`num_speculative_tokens`",
            vllm_values.speculative_config,
        ),
        one_value="speculative_config",
    )
    | flags(
        Translated("`--speculative-algorithm`", vllm_values.speculative_method),
        one_value="spec_method",
    )
    | flags(
        Translated(
            "`--is-embedding`, if it is `pooling` or `embed`",
            by_choice(
                dict.fromkeys(["pooling", "embed"], _EMBEDS)
                | {name: {} for name in ("auto", "generate", "none")}
            ),
        ),
        one_value="runner convert",
    )
    | flags(
        Translated(
            "`--is-embedding`, if it is `embed`. The other tasks are detected",
            by_choice(
                dict.fromkeys(["embed", "embedding"], _EMBEDS)
                | {name: {} for name in ("auto", "generate", "classify", "score", "reward")}
            ),
        ),
        one_value="task",
    )
    | flags(
        Translated("`rope_scaling` in `--json-model-override-args`", vllm_values.rope_scaling),
        one_value="rope_scaling",
    )
    | flags(
        Translated(
            "`--eplb-rebalance-num-iterations` and `--ep-num-redundant-experts`",
            vllm_values.eplb_config,
        ),
        one_value="eplb_config",
    )
    | flags(
        Translated(
            "`--reasoning-parser`. Keys that change the grammar are refused",
            vllm_values.structured_outputs_config,
        ),
        one_value="structured_outputs_config",
    )
    | flags(
        Translated("`--dist-init-addr`, with port 29501", vllm_values.master_addr),
        one_value="master_addr",
    )
    | flags(
        Translated("`--allowed-origin`, as a JSON list", vllm_values.allowed_origins),
        one_value="allowed_origins",
    )
    | flags(
        Translated("`--allowed-media-host`", lambda hosts: {"allowed_media_host": hosts}),
        many_values="allowed_media_domains",
    )
    | flags(
        Translated("`--log-level-http warning`", vllm_values.access_log_off),
        switches="disable_uvicorn_access_log",
    )
    | flags(
        Translated("The opposite of `--log-requests`", opposite_of("log_requests")),
        switches="disable_log_requests",
    )
)

_ACCEPTED = (
    flags(
        Accepted("it is always on"),
        switches="enable_auto_tool_choice enable_reasoning enable_prompt_tokens_details "
        "enable_request_id_headers",
    )
    | flags(
        Accepted("a prompt that does not fit a step is always split"),
        switches="enable_chunked_prefill disable_chunked_mm_input",
    )
    | flags(
        Accepted("/release_memory_occupation can always free the GPU"), switches="enable_sleep_mode"
    )
    | flags(
        Accepted("pages hold 16 tokens, and prefixes match to the token"),
        one_value="block_size prefix_match_unit prefix_caching_hash_algo",
    )
    | flags(
        Accepted("snapshots of recurrent state are taken where a conversation can go on"),
        switches="enable_mamba_shared_prefix_checkpoint use_replayssm "
        "enable_mamba_cache_stochastic_rounding",
        one_value="mamba_cache_mode mamba_block_size prefix_cache_retention_interval "
        "replayssm_buffer_len mamba_cache_philox_rounds",
    )
    | flags(
        Accepted("the engine chooses its own kernels"),
        switches="enable_flashinfer_autotune disable_flashinfer_autotune disable_cascade_attn "
        "monokernel fully_sharded_loras enable_batch_sharded_sampling",
        one_value="attention_config kernel_config additional_config moe_backend linear_backend "
        "all2all_backend mamba_backend mamba_ssu_algorithm gdn_prefill_backend ir_op_priority "
        "mm_encoder_attn_backend mm_encoder_tp_mode performance_mode lora_dtype",
    )
    | flags(
        Accepted("the engine compiles no model, and captures its own CUDA graphs"),
        one_value="compilation_config optimization_level max_cudagraph_capture_size "
        "max_seq_len_to_capture",
        many_values="cudagraph_capture_sizes",
    )
    | flags(
        Accepted("it tunes a part that this engine does not have"),
        switches="disable_hybrid_kv_cache_manager enable_dbo enable_cumem_allocator numa_bind "
        "enable_ep_weight_filter skip_mm_profiling long_prefill_token_threshold_adaptive",
        one_value="swap_space watermark long_prefill_token_threshold prefill_schedule_interval "
        "max_num_partial_prefills num_scheduler_steps dbo_decode_token_threshold "
        "dbo_prefill_token_threshold dcp_comm_backend cp_kv_cache_interleave_size "
        "mm_processor_cache_gb mm_processor_cache_type renderer_num_workers "
        "max_parallel_loading_workers safetensors_load_strategy model_loader_extra_config",
        many_values="numa_bind_nodes numa_bind_cpus",
    )
    | flags(
        Accepted("the model's files are read in Hugging Face's format"),
        one_value="tokenizer_mode config_format",
    )
    | flags(
        Accepted("it is detected from the chat template"), one_value="chat_template_content_format"
    )
    | flags(Accepted("constraints always use xgrammar"), one_value="guided_decoding_backend")
    | flags(
        Accepted("the limits on a request are fixed"), one_value="limit_mm_per_prompt max_logprobs"
    )
    | flags(
        Accepted("the server starts its own processes, and only node 0 serves requests"),
        switches="headless",
        one_value="distributed_executor_backend data_parallel_backend",
    )
    | flags(
        Accepted("logs follow the --log- flags, and metrics are always on"),
        switches="disable_log_stats enable_log_outputs enable_server_load_tracking "
        "enable_mfu_metrics kv_cache_metrics cudagraph_metrics aggregate_engine_logging",
        one_value="max_log_len disable_access_log_for_endpoints collect_detailed_traces",
    )
)

_REFUSED = (
    flags(
        Refused("the server speaks plain HTTP", advice="put a reverse proxy in front for TLS"),
        one_value="ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers",
    )
    | flags(
        Refused("routes are served at the root of a TCP port", advice="use a reverse proxy"),
        one_value="root_path uds",
    )
    | flags(
        Refused("CORS is set by origin alone", OFF, "use only --allowed-origin"),
        switches="allow_credentials",
        one_value="allowed_methods allowed_headers",
    )
    | flags(Refused("gRPC has a port of its own", OFF, "use --grpc-port"), switches="grpc")
    | flags(
        Refused("the Hub's token comes from the environment", advice="set HF_TOKEN"),
        one_value="hf_token",
    )
    | flags(
        Refused("the server loads no plugins"),
        one_value="tool_parser_plugin reasoning_parser_plugin io_processor_plugin middleware "
        "worker_cls worker_extension_cls scheduler_cls tool_server",
        many_values="logits_processors",
    )
    | flags(
        Refused("requests carry no templates and name no files", OFF),
        switches="trust_request_chat_template trust_request_mm_kwargs",
        one_value="allowed_local_media_path",
    )
    | flags(
        Refused("each request chooses it", OFF, "set it in the request"),
        switches="return_tokens_as_token_ids enable_force_include_usage",
    )
    | flags(
        Refused("only /generate takes embeddings, as `input_embeds`", OFF),
        switches="enable_prompt_embeds enable_mm_embeds",
    )
    | flags(
        Refused("logprobs are taken after penalties and temperature, and before top-k and top-p"),
        one_value="logprobs_mode",
    )
    | flags(
        Refused("the model's own files decide it", OFF),
        switches="disable_sliding_window",
        one_value="pooler_config override_pooler_config mm_processor_kwargs media_io_kwargs "
        "hf_config_path reasoning_config",
    )
    | flags(
        Refused("the model's files have one revision", advice="use --revision"),
        one_value="tokenizer_revision code_revision",
    )
    | flags(
        Refused("formats are not chosen layer by layer", advice="use --quantization"),
        one_value="quantization_config",
    )
    | flags(
        Refused("all layers have one KV dtype, and no scales are computed", OFF),
        switches="calculate_kv_scales",
        many_values="kv_cache_dtype_skip_layers",
    )
    | flags(
        Refused("recurrent state is float32", ("auto", "float32")),
        one_value="mamba_cache_dtype mamba_ssm_cache_dtype",
    )
    | flags(
        Refused("the KV cache is sized in tokens", advice="use --max-total-tokens"),
        one_value="kv_cache_memory_bytes kv_cache_memory num_gpu_blocks_override",
    )
    | flags(
        Refused(
            "there are no KV connectors",
            advice="use --enable-hierarchical-cache or --disaggregation-mode",
        ),
        one_value="kv_transfer_config kv_offloading_size kv_offloading_backend "
        "max_async_kv_loads_per_step max_num_inflight_kv_loads",
    )
    | flags(
        Refused("weights stay on the device"),
        one_value="offload_backend offload_group_size",
        many_values="cpu_offload_params offload_params",
    )
    | flags(
        Refused("weights are updated through SGLang's routes, not vLLM's"),
        one_value="weight_transfer_config",
    )
    | flags(
        Refused("there is no context parallelism", ("1",)),
        one_value="decode_context_parallel_size prefill_context_parallel_size",
    )
    | flags(
        Refused(
            "replicas run on one machine",
            OFF,
            "put a gateway in front of several, or spread one engine with --nnodes",
        ),
        switches="data_parallel_hybrid_lb data_parallel_external_lb "
        "data_parallel_multi_port_external_lb",
        one_value="data_parallel_size_local data_parallel_address data_parallel_rpc_port "
        "data_parallel_rank data_parallel_start_rank",
    )
    | flags(
        Refused("the port is part of the address", ("29501",), "use --dist-init-addr HOST:PORT"),
        one_value="master_port",
    )
    | flags(
        Refused("GPUs are taken in order", advice="set CUDA_VISIBLE_DEVICES"),
        one_value="device_ids",
    )
    | flags(
        Refused("this server has no such feature", OFF),
        switches="exclude_tools_when_tool_choice_none enable_per_request_metrics tokens_only "
        "enable_elastic_ep enable_scale_out",
        one_value="watermark_config diffusion_config engram_config video_pruning_rate "
        "default_mm_loras tool_strict_level max_num_active_seqs",
    )
    | flags(
        Refused("profiles need no flag", advice="use `appliance profiles`"),
        one_value="profiler_config",
    )
)

VLLM_FLAGS: Mapping[str, OtherFlag] = MappingProxyType(_TRANSLATED | _ACCEPTED | _REFUSED)
