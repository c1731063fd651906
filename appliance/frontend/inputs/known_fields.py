"""The request fields of OpenAI, Anthropic, vLLM, SGLang and llama.cpp, by what becomes of them.

A body's own fields always come first. These tables judge only a field that it lacks, so they also
list ours, for the routes that cannot honour them. A field in none of them is named in a header.
"""

from collections.abc import Mapping
from types import MappingProxyType

UnsupportedFields = Mapping[str, tuple[object, ...]]


def unsupported_fields(
    names: str, base: UnsupportedFields | None = None, **harmless: tuple[object, ...]
) -> UnsupportedFields:
    """A table of fields that we cannot honour, each with the values that ask for nothing.

    `names` lists, with spaces between, those for which any empty value does so.
    """
    empty: UnsupportedFields = dict.fromkeys(names.split(), ("", [], {}, False))
    return MappingProxyType({**(base or {}), **empty, **harmless})


_OUTPUT_LIMITS = "max_tokens max_new_tokens max_output_tokens max_completion_tokens n_predict"
_THINKING_BUDGETS = (
    "thinking_token_budget thinking_budget_tokens max_thinking_tokens reasoning_budget "
    "reasoning_budget_tokens"
)
# Names for one thing. A body takes any of them for the first that it has.
SYNONYMS: tuple[tuple[str, ...], ...] = (
    tuple(_OUTPUT_LIMITS.split()),
    ("min_tokens", "min_new_tokens"),
    ("n", "n_cmpl"),
    ("seed", "sampling_seed"),
    ("repetition_penalty", "repeat_penalty"),
    ("stop", "stop_sequences"),
    ("no_stop_trim", "include_stop_str_in_output"),
    ("thinking_budget", *_THINKING_BUDGETS.split()),
    ("add_special_tokens", "add_special"),
)
OUTPUT_LIMITS = frozenset(_OUTPUT_LIMITS.split())  # Of two, the lower honours both.
UNSET_AT_MINUS_ONE = frozenset(["n_predict", *_THINKING_BUDGETS.split()])
# Beside a synonym with another value, these are what a gateway filled in.
USUAL_DEFAULTS: Mapping[str, int] = MappingProxyType(
    {"min_tokens": 0, "min_new_tokens": 0, "n": 1, "repetition_penalty": 1}
)

# They describe a request or tune its speed, and no answer depends on them.
_DESCRIPTIONS = (
    "id index type status annotations refusal signature cache_control user metadata "
    "safety_identifier service_tier stream_options prediction prompt_cache_key "
    "prompt_cache_options prompt_cache_retention log_metrics custom_labels flush_cache "
    "cache_prompt id_slot guided_decoding_backend disable_fallback"
)
HINTS = frozenset(_DESCRIPTIONS.split())

_MEDIA_OPTIONS = unsupported_fields(
    "mm_processor_kwargs media_io_kwargs images_config video_config use_audio_in_video "
    "max_dynamic_patch min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch"
)
# Beside the URL of one image or video.
MEDIA_ITEM_FIELDS = unsupported_fields(
    "max_dynamic_patch min_dynamic_patch fps max_frames max_tokens_per_frame max_image_tokens "
    "preprocess_kwargs"
)
_OPENAI = unsupported_fields(
    "audio functions web_search_options moderation store tools suffix echo "
    "instructions previous_response_id conversation include background reasoning reasoning_effort",
    best_of=(1,),
    function_call=("none", "auto"),
    logprobs=(False,),
    modalities=(["text"], []),
    n=(1,),
    n_cmpl=(1,),
    parallel_tool_calls=(True,),
    response_format=({"type": "text"},),
    tool_choice=("none", "auto"),
    top_logprobs=(0,),
    truncation=("disabled",),
)
_ANTHROPIC = unsupported_fields(
    "system container mcp_servers output_config output_format compaction resumption thread",
    thinking=({"type": "disabled"},),
)
_VLLM = unsupported_fields(
    "allowed_token_ids bad_words use_beam_search logits_processors logprob_token_ids "
    "truncate_prompt_tokens truncation_side prompt_embeds documents chat_template "
    "chat_template_kwargs "
    "guided_whitespace_pattern return_tokens_as_token_ids return_token_ids return_prompt_text "
    "return_token_strs kv_transfer_params ec_transfer_params vllm_xargs repetition_detection "
    "watermarking continue_final_message",
    add_generation_prompt=(True,),
    add_special_tokens=(True,),
    include_reasoning=(True,),
    prompt_logprobs=(),
    routed_experts_prompt_start=(0,),
)
_SGLANG = unsupported_fields(
    "custom_logit_processor sampling_params input_ids input_embeds image_data video_data "
    "audio_data lora_id session_params require_reasoning task watermark no_logs "
    "positional_embed_overrides multi_item_delimiter_indices disagg_local_prefill "
    "return_logprob token_ids_logprob return_text_in_logprobs return_hidden_states "
    "return_routed_experts return_entropy return_bytes return_prompt_token_ids return_meta_info "
    "return_sampling_mask sampling_logprobs_mode return_indexer_topk return_cached_tokens_details "
    "return_spec_tokens_details return_input_ids_in_sglext return_output_ids_in_sglext "
    "return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs",
    beam_width=(1,),
    logprob_start_len=(-1,),
    routed_experts_start_len=(0,),
    separate_reasoning=(True,),
    stream_reasoning=(True,),
    top_logprobs_num=(0,),
)
_LLAMA_CPP_SAMPLERS = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature"
_LLAMA_CPP = unsupported_fields(
    "grammar_lazy grammar_triggers preserved_tokens lora response_fields return_tokens "
    "post_sampling_probs thinking_forced_open reasoning_in_content with_pieces input_prefix "
    "input_suffix input_extra",
    adaptive_target=(-1,),
    dry_multiplier=(0,),
    dynatemp_range=(0,),
    min_keep=(0, 1),
    mirostat=(0,),
    n_indent=(0,),
    n_probs=(0,),
    parse_special=(True,),
    parse_tool_calls=(True,),
    reasoning_format=("auto", "deepseek"),
    repeat_last_n=(-1, 64),
    samplers=(_LLAMA_CPP_SAMPLERS.split(),),
    t_max_predict_ms=(-1, 0),
    tfs_z=(1,),
    top_n_sigma=(-1, 0),
    typical_p=(1,),
    xtc_probability=(0,),
)
# They would change what is generated or returned, so all but their harmless values are refused.
GENERATION_FIELDS: UnsupportedFields = MappingProxyType(
    {**_OPENAI, **_ANTHROPIC, **_VLLM, **_SGLANG, **_LLAMA_CPP, **_MEDIA_OPTIONS}
)
# A chat template adds the special tokens itself.
CHAT_FIELDS = unsupported_fields("add_special_tokens add_special", base=GENERATION_FIELDS)
# Those that would change an embedding, a score or a ranking.
POOLING_FIELDS = unsupported_fields(
    "image_data video_data audio_data input_embeds instruct instruction task input_type "
    "prompt_name chat_template chat_template_kwargs add_generation_prompt continue_final_message "
    "dimensions truncate truncate_prompt_tokens normalize lora_id no_logs rank_fields "
    "max_tokens_per_doc max_tokens_per_query max_chunks_per_doc is_cross_encoder_request "
    "embed_overrides embed_override_token_id query_embed_overrides item_embed_overrides "
    "positional_embed_overrides return_pooled_hidden_states",
    base=_MEDIA_OPTIONS,
    activation=(True,),
    add_special_tokens=(True,),
    embd_normalize=(2,),
    embed_dtype=("float32",),
    encoding_format=("float",),
    endianness=("native", "little"),
    padding=("do_not_pad",),
    softmax=(True,),
    truncation_side=("right",),
    use_activation=(True,),
)
