"""The options that the configs of GPTQ, AWQ and AutoRound share.

Each of their libraries can write the others' formats, and leaves its own keys in them.
"""

from collections.abc import Callable

from appliance.models.files.quantization.module_names import (
    IGNORE_LIST_KEYS,
    ModuleSet,
    as_list,
    ignored_modules,
)
from appliance.models.files.quantization.rules import Config, check_keys

_BLOCK_KEYS = ("block_name_to_quantize", "to_quant_block_names", "quant_block_list")
# These say how the codes were found, or which kernels another program should choose. `sym` is among
# them because zero points are stored either way.
_RECORDS = """
    act_group_aware amp autoround_version backend batch_size cache_block_outputs
    damp_auto_increment damp_percent dataset disable_exllama do_fuse enable_alg_ext
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input exllama_config
    fuse_max_seq_len gradient_accumulate_steps iters low_gpu_mem_usage lr max_input_length meta
    method minmax_lr model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_to_fuse mse nsamples pack_impl pad_token_id provider
    quant_method scale_dtype seqlen static_groups sym tokenizer train_bs true_sequential
    use_cuda_fp16 use_exllama
"""
# AutoRound describes activations even if it leaves them in 16 bits, which `act_bits` says.
_ACTIVATION_KEYS = ("act_data_type", "act_dynamic", "act_group_size", "act_sym")
_KEYS = IGNORE_LIST_KEYS.union(
    _RECORDS.split(), _ACTIVATION_KEYS, _BLOCK_KEYS, ["group_size", "modules_in_block_to_quantize"]
)


def check_int_keys(
    config: Config, *known: str, bits: tuple[int, ...] = (4, 8), **allowed: tuple[object, ...]
) -> None:
    """As `check_keys`, for integer weights with 16-bit activations."""
    check_keys(
        config,
        _KEYS.union(known),
        data_type=("int", "int_sym", "int_asym"),
        bits=bits,
        w_bit=(4,),
        act_bits=(16, 32),
        pack_dtype=("int32",),
        **allowed,
    )


def read_selection(config: Config) -> Callable[[str], bool]:
    """Returns the function that says whether the config's lists of modules select a module."""
    blocks = tuple(name for key in _BLOCK_KEYS for name in as_list(config.get(key)))
    names_in_block = as_list(config.get("modules_in_block_to_quantize"))
    in_block = ModuleSet(names_in_block)
    ignored = ignored_modules(config)

    def is_selected(name: str) -> bool:
        if blocks and not name.startswith(blocks):
            return False
        if names_in_block and name not in in_block:
            return False
        return name not in ignored

    return is_selected
