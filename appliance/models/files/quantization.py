"""Reads a checkpoint's `quantization_config`, and --quantization."""

from typing import Any

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import EncoderSpec, ModelSpec, QuantSpec

QUANTIZED = "quantization_config"
_IGNORE_LIST_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore")


def with_quantization(spec: ModelSpec, config: Any, requested: str | None) -> ModelSpec:
    """The spec with its quantization, from a `quantization_config` or the flag's `requested`."""
    if not (config or requested):
        return spec
    if isinstance(spec, EncoderSpec) or spec.eagle:
        raise StartError("an encoder or an EAGLE head cannot be quantized: choose a 16-bit one")
    if spec.uses_transformers_backend:
        raise StartError("only our own families can be quantized: choose a 16-bit checkpoint")
    try:
        quantization = _parse(config) if config else QuantSpec("fp8", quantize_on_load=True)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise StartError("the model's quantization_config is incomplete: fetch it again") from None
    if requested and requested != quantization.method:
        actual = f"is {quantization.method}" if config else "is not quantized"
        raise StartError(
            f"--quantization is {requested}, but the checkpoint {actual}: leave it out"
        )
    if quantization.desc_act and spec.moe:
        raise StartError("desc_act is not supported with experts: choose a checkpoint without it")
    return replace(spec, quantization=quantization)


def _parse(config: dict[str, Any]) -> QuantSpec:
    method = str(config["quant_method"]).lower()
    ignored = tuple(str(name) for key in _IGNORE_LIST_KEYS for name in config.get(key) or ())
    if method in ("fp8", "fbgemm_fp8"):
        return _parse_fp8(config, ignored)
    if method == "compressed-tensors":
        return _parse_compressed_tensors(config, ignored)
    if method == "mxfp4":
        return QuantSpec("mxfp4", group_size=32)
    if method == "awq":
        _require(config, bits=4, w_bit=4, version="gemm", zero_point=True)
        return QuantSpec("awq", _group_size(config["group_size"]), ignored_modules=ignored)
    if method == "gptq":
        return _parse_gptq(config)
    raise StartError(f"the quantization {method!r} is not supported: FP8, MXFP4, AWQ and GPTQ are")


def _parse_fp8(config: dict[str, Any], ignored: tuple[str, ...]) -> QuantSpec:
    _require(config, fmt="e4m3")
    block_rows, block_columns = config.get("weight_block_size") or (1, 0)
    return QuantSpec("fp8", _group_size(block_columns), block_rows, ignored_modules=ignored)


def _parse_compressed_tensors(config: dict[str, Any], ignored: tuple[str, ...]) -> QuantSpec:
    (weights,) = (group["weights"] for group in config["config_groups"].values())
    _require(config | weights, format="float-quantized", type="float", num_bits=8, symmetric=True)
    if weights["strategy"] == "block":
        block_rows, block_columns = weights["block_structure"]
    else:
        block_rows = 1
        block_columns = weights.get("group_size")
    return QuantSpec("fp8", _group_size(block_columns), block_rows, ignored_modules=ignored)


def _parse_gptq(config: dict[str, Any]) -> QuantSpec:
    checkpoint_format = config.get("checkpoint_format", "gptq")
    _require(config, bits=4, lm_head=False, is_marlin_format=False, dynamic={})
    if checkpoint_format != "gptq_v2":
        _require(config, checkpoint_format="gptq")
    return QuantSpec(
        "gptq",
        _group_size(config["group_size"]),
        desc_act=bool(config.get("desc_act")),
        zero_point_offset=1 if checkpoint_format == "gptq" else 0,
    )


def _require(config: dict[str, Any], **values: object) -> None:
    """Refuses a config that sets one of these keys to another value."""
    for name, value in values.items():
        if config.get(name) is not None and str(config[name]).lower() != str(value).lower():
            raise StartError(
                f"quantization_config has {name} {config[name]!r}, which is not supported: "
                f"choose a checkpoint where it is {value!r}"
            )


def _group_size(size: int | None) -> int:
    """The number of inputs that share a scale, or 0 for all, which configs write as -1 or null."""
    if not size or size < 0:
        return 0
    if size % 32:
        raise StartError(f"quantization in groups of {size} is not supported: multiples of 32 are")
    return size
