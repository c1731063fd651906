"""The settings of the layers that `transformers` runs: a tower, or a whole decoder.

A setting counts unless it is known not to, so one that a new release adds is compared too.
"""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

# Keys about saving, training or the tokenizer, which no inference pass reads.
_INCIDENTAL = re.compile(
    r"_.*|transformers_version|architectures|dtype|id2label|label2id|problem_type"
    r"|return_dict|output_(hidden_states|attentions|router_logits)|use_cache|cache_implementation"
    r"|chunk_size_feed_forward|pretraining_tp|gradient_checkpointing|summary_.*|.*_token_(id|index)"
    r"|.*dropout.*|.*_pdrop|.*layerdrop|initializer_.*|init_std|.*_loss_coef"
)
_IN_SPEC = "head_dim", "tie_word_embeddings"
_ORIGINAL_LLAVA = "mm_projector_type", "image_aspect_ratio", "image_grid_pinpoints"
_ACTIVATION_SYNONYMS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new"}


def is_incidental(key: str) -> bool:
    """Whether a config key has no effect on inference."""
    return bool(_INCIDENTAL.fullmatch(key))


def backend_settings(config: Any) -> dict[str, Any]:
    """The settings of a decoder on the Transformers backend."""
    settings = _settings(config)
    for key in _IN_SPEC:
        settings.pop(key, None)
    if not re.search("yarn|dynamic", str(settings.get("rope_parameters"))):
        settings.pop("max_position_embeddings", None)  # It is then only a limit.
    return settings


def tower_settings(config: Any) -> dict[str, Any]:
    """The settings of a tower and its projector."""
    # Older releases of `transformers` also save the decoder's settings at the top level.
    decoder_keys = {"text_config", *_IN_SPEC, *config.text_config.to_dict()}
    settings = {key: value for key, value in _settings(config).items() if key not in decoder_keys}
    settings |= {key: getattr(config, key, None) for key in _ORIGINAL_LLAVA}
    if tower := getattr(config.text_config, "mm_vision_tower", None):
        settings["mm_vision_tower"] = Path(str(tower)).name
    return settings


def _settings(config: Any) -> dict[str, Any]:
    """The keys that the config's class declares, and the others that the model's code reads."""
    declared = {field.name for field in dataclasses.fields(config)}
    folder = Path(inspect.getfile(type(config))).parent
    code = "".join(path.read_text(encoding="utf-8") for path in folder.glob("modeling_*.py"))
    used_in_code = set(re.findall(r'config(?:\.|, ")(\w+)', code))

    settings: dict[str, Any] = {"config_class": type(config).__name__}
    for key, value in vars(config).items():
        if key == "model_type" or is_incidental(key) or key not in declared | used_in_code:
            continue
        if isinstance(value, PreTrainedConfig):
            value = _settings(value)
        elif key == "rope_parameters" and value:
            value = {name: given for name, given in value.items() if name != "type"}  # An alias.
        elif isinstance(value, str):
            value = _ACTIVATION_SYNONYMS.get(value, value)
        settings[key] = value
    return settings
