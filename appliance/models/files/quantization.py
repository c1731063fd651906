"""Reads a checkpoint's `quantization_config`, and --quantization."""

from typing import Any

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import EncoderSpec, ModelSpec, QuantSpec

QUANTIZED = "quantization_config"
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore")


def with_quantization(spec: ModelSpec, given: Any, asked: str | None) -> ModelSpec:
    if not (given or asked):
        return spec
    if isinstance(spec, EncoderSpec) or spec.eagle:
        raise StartError("an encoder or an EAGLE head cannot be quantized: choose a 16-bit one")
    if spec.uses_transformers_backend:
        raise StartError("only our own families can be quantized: choose a 16-bit checkpoint")
    try:
        found = _read(given) if given else QuantSpec("fp8", quantize_on_load=True)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise StartError("the model's quantization_config is incomplete: fetch it again") from None
    if asked and asked != found.method:
        actual = f"is {found.method}" if given else "is not quantized"
        raise StartError(f"--quantization is {asked}, but the checkpoint {actual}: leave it out")
    if found.desc_act and spec.moe:
        raise StartError("desc_act is not supported with experts: choose a checkpoint without it")
    return replace(spec, quantization=found)


def _read(given: dict[str, Any]) -> QuantSpec:
    method = str(given["quant_method"]).lower()
    kept = tuple(str(name) for key in _SKIP_LISTS for name in given.get(key) or ())
    if method in ("fp8", "fbgemm_fp8"):
        _require(given, fmt="e4m3")
        rows, columns = given.get("weight_block_size") or (1, 0)
        return QuantSpec("fp8", _group(columns), rows, kept)
    if method == "compressed-tensors":
        (weights,) = (group["weights"] for group in given["config_groups"].values())
        _require(
            given | weights, format="float-quantized", type="float", num_bits=8, symmetric=True
        )
        is_blocked = weights["strategy"] == "block"
        rows, columns = weights["block_structure"] if is_blocked else (1, weights.get("group_size"))
        return QuantSpec("fp8", _group(columns), rows, kept)
    if method == "mxfp4":
        return QuantSpec("mxfp4", 32)
    if method == "awq":
        _require(given, bits=4, w_bit=4, version="gemm", zero_point=True)
        return QuantSpec("awq", _group(given["group_size"]), ignored_modules=kept)
    if method == "gptq":
        layout = given.get("checkpoint_format", "gptq")
        _require(given, bits=4, lm_head=False, is_marlin_format=False, dynamic={})
        _require(given, checkpoint_format="gptq_v2" if layout == "gptq_v2" else "gptq")
        return QuantSpec(
            "gptq",
            _group(given["group_size"]),
            desc_act=bool(given.get("desc_act")),
            zero_point_offset=int(layout == "gptq"),
        )
    raise StartError(f"the quantization {method!r} is not supported: FP8, MXFP4, AWQ and GPTQ are")


def _require(given: dict[str, Any], **values: object) -> None:
    for name, value in values.items():
        if given.get(name) is not None and str(given[name]).lower() != str(value).lower():
            raise StartError(
                f"quantization_config has {name} {given[name]!r}, which is not supported: "
                f"choose a checkpoint where it is {value!r}"
            )


def _group(size: int | None) -> int:
    if size and size > 0 and size % 32:
        raise StartError(f"quantization in groups of {size} is not supported: multiples of 32 are")
    return max(size or 0, 0)
