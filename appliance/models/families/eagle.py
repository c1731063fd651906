"""EAGLE-3 draft heads, with the flat config of EAGLE and SpecForge or that of speculators."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import DecoderSpec, EagleSpec
from appliance.models.families.dense import llama, with_windows
from appliance.models.families.family import Config, Family

_LAYER_CONFIG = "transformer_layer_config"  # Speculators nests the layer's fields here.
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_SWITCHES = "norm_before_residual", "norm_output", "norm_before_fc", "fc_norm"


def eagle3_family(main: DecoderSpec) -> Family:
    """The family of the heads for the target model `main`."""
    return Family("llama", partial(_describe, main=main), adapt=_flatten)


def _flatten(values: dict[str, Any]) -> dict[str, Any]:
    kind = values.get("speculators_model_type", "eagle3")
    if kind != "eagle3":
        raise StartError(f"the draft model is a speculator of the type {kind!r}: choose an eagle3")
    if _LAYER_CONFIG not in values:
        return values
    layer: dict[str, Any] = values[_LAYER_CONFIG]
    layer_type = layer.get("model_type", "qwen3")
    if layer_type not in ("llama", "qwen3"):
        raise StartError(f"the EAGLE-3 head's layer is a {layer_type!r}: choose a llama or a qwen3")
    names = "draft_vocab_size", "target_hidden_size", _LAYER_IDS, *_SWITCHES
    options = {name: values[name] for name in names if name in values}
    return layer | options | {"has_qk_norm": layer_type == "qwen3"}


def _describe(config: Config, main: DecoderSpec) -> DecoderSpec:
    spec = llama(config)
    if getattr(config, "layer_types", None):
        spec = with_windows(spec, config)
    if getattr(config, "has_qk_norm", False):
        spec = spec.with_attention(qk_norm="head_rms")
    options = getattr(config, "eagle_config", None) or {}
    aux_layers: tuple[int, ...] = (2, main.num_layers // 2, main.num_layers - 3)
    # One name has two meanings: at the top it counts layers' inputs, and nested their outputs.
    if input_layers := getattr(config, _LAYER_IDS, None):
        aux_layers = tuple(input_layers)
    elif output_layers := options.get(_LAYER_IDS):
        aux_layers = tuple(index + 1 for index in output_layers)
    fits = (
        spec.num_layers == 1
        and spec.hidden_size == main.hidden_size
        and getattr(config, "target_hidden_size", None) in (None, main.hidden_size)
        and spec.vocab_size == main.vocab_size
        and all(0 <= index < main.num_layers for index in aux_layers)
    )
    if not fits:
        raise StartError(
            "the draft model is not an EAGLE-3 head for this model: it must have one layer, a "
            f"width of {main.hidden_size:,} and a vocabulary of {main.vocab_size:,}, and read "
            f"from the model's {main.num_layers} layers"
        )
    if not options.get("use_aux_hidden_state", True):
        raise StartError("use_aux_hidden_state is off: choose a head that reads three layers")
    head = EagleSpec(
        aux_layers=aux_layers,
        vocab_size=getattr(config, "draft_vocab_size", None) or spec.vocab_size,
        **{name: bool(getattr(config, name, options.get(name))) for name in _SWITCHES},
    )
    return replace(spec, eagle=head)
