"""Applies a quantization config's rules to each linear module of a model."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from appliance.config import layout
from appliance.config.errors import StartError
from appliance.config.linear import LinearModule
from appliance.config.model import HEAD, DecoderSpec, MoESpec
from appliance.config.quantization import ANY_EXPERT, QuantSpec, WeightFormat
from appliance.models.files.quantization.rules import Config, Rules, refuse

# Some checkpoints have their decoder under one of these, by the word that gives it away.
_DECODER_PREFIXES = (
    ("model.language_model.layers", "model.language_model."),
    ("language_model", "language_model.model."),
    ("text_model", "model.text_model."),
    ("backbone", "backbone."),
)
_MIXTRAL_NAMES = (
    (".mlp.", ".block_sparse_moe."),
    ("gate_proj", "w1"),
    ("up_proj", "w3"),
    ("down_proj", "w2"),
)


def resolve(rules: Rules, spec: DecoderSpec, config: Config, values: dict[str, Any]) -> QuantSpec:
    """Returns each module's format. `config` is the quantization config in the model's `values`."""
    architecture = (values.get("architectures") or [""])[0]
    has_head = not (architecture.endswith("Model") or spec.num_labels or spec.tied_embeddings)
    if rules.quantizes_head and has_head:
        refuse(f"a quantized {HEAD}")
    spell = _spelling(config, architecture)
    moe = next(iter(spec.backend.experts.values()), None) if spec.backend else spec.moe
    modules: dict[str, WeightFormat] = {}
    for gemm in layout.all_gemms(spec, with_mtp=True):
        names = (spell(spec.checkpoint_name(name)) for name in _module_names(gemm, moe))
        format_ = _common_format({name: rules.format_of(name) for name in names})
        if format_:
            _check_module(gemm[0], format_)
            modules |= {module.name: format_ for module in gemm}
    if not (modules or rules.has_kv_scales):
        raise StartError(
            "quantization_config selects none of the model's linear layers: "
            "check that it belongs to this model"
        )
    return QuantSpec(modules, has_kv_scales=rules.has_kv_scales)


def _spelling(config: Config, architecture: str) -> Callable[[str], str]:
    """Returns the function from our name for a module to the config's.

    The names depend on the release of `transformers` that the model was quantized with, so only the
    config's own patterns tell them. A wrong choice gives no wrong numbers: the loader then finds
    other tensors than it expects, and ends the start.
    """
    text = json.dumps(config).replace("\\", "")
    is_headless = architecture.endswith("Model") and "model.layers" not in text
    prefixes = (prefix for word, prefix in _DECODER_PREFIXES if word in text)
    prefix = next(prefixes, "" if is_headless else "model.")
    is_mixtral = architecture.startswith(("Mixtral", "MiniMaxM2")) and not re.search(
        r"\bmlp\b", text
    )

    def spell(name: str) -> str:
        if is_mixtral and ".experts." in name:
            for ours, theirs in _MIXTRAL_NAMES:
                name = name.replace(ours, theirs)
        return prefix + name.removeprefix("model.") if name.startswith("model.") else name

    return spell


def _module_names(gemm: list[LinearModule], moe: MoESpec | None) -> Iterator[str]:
    """Yields the names of a GEMM's modules, with those of each routed expert."""
    for module in gemm:
        if moe and ANY_EXPERT in module.name:
            for expert in range(moe.num_experts):
                yield module.name.replace(ANY_EXPERT, str(expert))
        else:
            yield module.name


def _common_format(formats: dict[str, WeightFormat | None]) -> WeightFormat | None:
    """Returns the format of modules that run as one GEMM, which must agree."""
    first, expected = next(iter(formats.items()))
    for name, format_ in formats.items():
        if format_ != expected:
            raise StartError(
                f"{first} ({_describe(expected)}) and {name} ({_describe(format_)}) run as one "
                "GEMM, and need one format: choose a checkpoint that quantizes them alike"
            )
    return expected


def _describe(format_: WeightFormat | None) -> str:
    if not format_:
        return "not quantized"
    words = [f"{format_.method} in {format_.bits} bits"]
    if format_.block_rows > 1:
        words.append(f"blocks of {format_.block_rows} by {format_.group_size}")
    elif format_.group_size:
        words.append(f"groups of {format_.group_size}")
    if format_.omits_zero_points:
        words.append("symmetric")
    if format_.desc_act:
        words.append("act-order")
    if format_.activations:
        words.append(f"{format_.activations} 8-bit activations")
    return ", ".join(words)


def _check_module(module: LinearModule, format_: WeightFormat) -> None:
    if format_.desc_act and ANY_EXPERT in module.name:
        raise StartError(
            "act-order (desc_act, or actorder 'group') is not supported in experts: "
            "choose a checkpoint without it"
        )
    if format_.bits == 4 and module.input_size % 2:
        raise StartError(
            f"{module.name} has {module.input_size} inputs, and 4 bits need an even number: "
            "choose a checkpoint in FP8 or 16 bits"
        )
