"""Finds out if a model embeds or scores, and how, from its sentence-transformers files."""

import json
from pathlib import Path
from typing import Any, get_args

from appliance.config.errors import StartError
from appliance.config.files import read_json, read_text
from appliance.config.model import DecoderSpec, Pooling, PoolingMode
from appliance.models.files.hub import ModelFiles

_OLD_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def read_pooling(
    files: ModelFiles, config: Any, spec: DecoderSpec, is_asked: bool
) -> Pooling | None:
    """None for a model that generates."""
    files.fetch("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
    folder = files.folder
    general = _optional(folder / "config_sentence_transformers.json")
    text = _optional(folder / "sentence_bert_config.json")
    shared: dict[str, Any] = {
        "lowercases": bool(text.get("do_lower_case")),
        "length": text.get("max_seq_length"),
    }
    if spec.labels:
        labels = tuple(str(config.id2label[index]) for index in range(spec.labels))
        is_sigmoid = _activation(config, general, spec.labels) == "Sigmoid"
        return Pooling("cls" if spec.encoder else "lasttoken", False, labels, is_sigmoid, **shared)
    modules = _modules(folder)
    if "Pooling" not in modules:
        endings = "ForCausalLM", "ForConditionalGeneration"
        generates = spec.uses_transformers_backend or any(
            name.endswith(endings) for name in config.architectures
        )
        if generates and not is_asked:
            return None
        if files.is_unknown("modules.json"):
            raise StartError(
                "the cache does not say whether the model has a modules.json, which chooses its "
                f"pooling: start it with the Hub in reach, or if it has none, serve {files.folder}"
            )
        return Pooling("mean", False) if spec.encoder else Pooling("lasttoken", True)
    if others := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise StartError(f"the model's {others[0]} module is not supported: choose one without")
    pooling_files = files.subfolder(modules["Pooling"])
    pooling_files.require("config.json")
    given = read_json(pooling_files.folder / "config.json", "the model's")
    modes = given.get("pooling_mode") or [m for key, m in _OLD_KEYS.items() if given.get(key)]
    mode: Any = modes if isinstance(modes, str) else " and ".join(modes)
    prefix = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    if mode not in get_args(PoolingMode) or (prefix and not given.get("include_prompt", True)):
        raise StartError(
            f"the model's pooling ({mode}) is not supported: it must be one of "
            f"{', '.join(get_args(PoolingMode))}, over the whole prompt"
        )
    return Pooling(mode, "Normalize" in modules, prefix=prefix, **shared)


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path, "the model's") if path.exists() else {}


def _modules(folder: Path) -> dict[str, str]:
    """The folder of each, by the name of its class."""
    if not (path := folder / "modules.json").exists():
        return {}
    try:
        listed = json.loads(read_text(path, "the model's"))
        return {module["type"].rpartition(".")[2]: module["path"] for module in listed}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StartError(f"{path} is not a list of modules: fetch it again") from None


def _activation(config: Any, general: dict[str, Any], labels: int) -> str:
    given = (
        general.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    name: str = given.rpartition(".")[2] if given else "Sigmoid" if labels == 1 else "Identity"
    if name not in ("Sigmoid", "Identity"):
        raise StartError(f"the model's {name} activation is not supported: choose another model")
    return name
