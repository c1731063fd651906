"""Reads whether a model embeds or classifies, and how, from its sentence-transformers files."""

import json
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.files import read_json, read_optional_json, read_text
from appliance.config.model import DecoderSpec, EncoderSpec, ModelSpec, Pooling, PoolingMode
from appliance.models.files.hub import ModelFiles

# Older releases of sentence-transformers save a switch for each mode.
_MODE_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_GENERATIVE_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration")


def read_pooling(
    files: ModelFiles, config: Any, spec: ModelSpec, is_embedding: bool
) -> Pooling | None:
    """The model's pooling, or None if it is to generate. `is_embedding` is the flag's value."""
    files.fetch("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
    folder = files.folder
    library_config = read_optional_json(folder / "config_sentence_transformers.json", "the model's")
    input_config = read_optional_json(folder / "sentence_bert_config.json", "the model's")
    if spec.num_labels:
        pooling = _classifier_pooling(config, spec, library_config)
    else:
        modules = _read_modules(folder)
        if "Pooling" not in modules:
            return _default_pooling(files, config, spec, is_embedding)
        pooling = _embedding_pooling(files, modules, library_config)
    return replace(
        pooling,
        lowercases=bool(input_config.get("do_lower_case")),
        length=input_config.get("max_seq_length"),
    )


def _classifier_pooling(config: Any, spec: ModelSpec, library_config: dict[str, Any]) -> Pooling:
    return Pooling(
        mode="cls" if isinstance(spec, EncoderSpec) else "lasttoken",
        normalizes=False,
        labels=tuple(str(config.id2label[index]) for index in range(spec.num_labels)),
        is_sigmoid=_score_activation(config, library_config, spec.num_labels) == "Sigmoid",
    )


def _default_pooling(
    files: ModelFiles, config: Any, spec: ModelSpec, is_embedding: bool
) -> Pooling | None:
    """The pooling of a model that has no sentence-transformers module for it."""
    uses_backend = isinstance(spec, DecoderSpec) and spec.uses_transformers_backend
    is_generative = uses_backend or any(
        name.endswith(_GENERATIVE_SUFFIXES) for name in config.architectures
    )
    if is_generative and not is_embedding:
        return None
    if files.is_unknown("modules.json"):
        raise StartError(
            "the cache does not say whether the model has a modules.json, which chooses its "
            f"pooling: start it with the Hub in reach, or if it has none, serve {files.folder}"
        )
    if isinstance(spec, EncoderSpec):
        return Pooling(mode="mean", normalizes=False)
    return Pooling(mode="lasttoken", normalizes=True)


def _embedding_pooling(
    files: ModelFiles, modules: dict[str, str], library_config: dict[str, Any]
) -> Pooling:
    if others := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise StartError(f"the model's {others[0]} module is not supported: choose one without")
    pooling_files = files.subfolder(modules["Pooling"])
    pooling_files.require("config.json")
    pooling_config = read_json(pooling_files.folder / "config.json", "the model's")
    modes = pooling_config.get("pooling_mode") or [
        mode for switch, mode in _MODE_SWITCHES.items() if pooling_config.get(switch)
    ]
    mode: Any = modes if isinstance(modes, str) else " and ".join(modes)
    prompts = library_config.get("prompts") or {}
    prefix = prompts.get(library_config.get("default_prompt_name"), "")
    skips_prefix = prefix and not pooling_config.get("include_prompt", True)
    if mode not in get_args(PoolingMode) or skips_prefix:
        raise StartError(
            f"the model's pooling ({mode}) is not supported: it must be one of "
            f"{', '.join(get_args(PoolingMode))}, over the whole prompt"
        )
    return Pooling(mode=mode, normalizes="Normalize" in modules, prefix=prefix)


def _read_modules(folder: Path) -> dict[str, str]:
    """The subfolder of each module in modules.json, by the name of its class."""
    path = folder / "modules.json"
    if not path.exists():
        return {}
    try:
        modules = json.loads(read_text(path, "the model's"))
        return {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StartError(f"{path} is not a list of modules: fetch it again") from None


def _score_activation(config: Any, library_config: dict[str, Any], num_labels: int) -> str:
    """The name of a cross-encoder's activation, which has been saved in three places."""
    class_path: str | None = (
        library_config.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if not class_path:
        return "Sigmoid" if num_labels == 1 else "Identity"
    name = class_path.rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise StartError(f"the model's {name} activation is not supported: choose another model")
    return name
