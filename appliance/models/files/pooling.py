"""Reads whether a model embeds or classifies, and how, from its sentence-transformers files."""

import json
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.files import read_json, read_optional_json, read_text
from appliance.config.model import (
    DecoderSpec,
    DenseSpec,
    EncoderSpec,
    ModelSpec,
    Pooling,
    PoolingMode,
)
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
_MODULES = "Transformer", "Pooling", "Dense", "Normalize"  # In the order that they must have.


class _Module(NamedTuple):
    """An entry of modules.json."""

    kind: str  # The name of its class.
    subfolder: str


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
        if all(module.kind != "Pooling" for module in modules):
            return _default_pooling(files, config, spec, is_embedding)
        pooling = _embedding_pooling(files, modules, library_config, spec)
    return replace(
        pooling,
        lowercases=bool(input_config.get("do_lower_case")),
        length=input_config.get("max_seq_length"),
        is_chunked=not isinstance(spec, EncoderSpec),
    )


def _classifier_pooling(config: Any, spec: ModelSpec, library_config: dict[str, Any]) -> Pooling:
    mode: PoolingMode = "lasttoken"
    if isinstance(spec, EncoderSpec):
        mode = config.classifier_pooling if spec.kind == "modernbert" else "cls"
    return Pooling(
        mode=mode,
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
        return Pooling(mode="mean", normalizes=False, is_chunked=False)
    return Pooling(mode="lasttoken", normalizes=True)


def _embedding_pooling(
    files: ModelFiles, modules: list[_Module], library_config: dict[str, Any], spec: ModelSpec
) -> Pooling:
    kinds = [module.kind for module in modules]
    supported = [kind for kind in _MODULES if kind != "Dense" or isinstance(spec, EncoderSpec)]
    if others := [kind for kind in kinds if kind not in supported]:
        raise StartError(f"the model's {others[0]} module is not supported: choose one without")
    if kinds != sorted(kinds, key=supported.index):
        raise StartError(f"the model's modules are not in the order {', '.join(supported)}")
    pooling_config = _module_config(files, modules[kinds.index("Pooling")])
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
    dense: list[DenseSpec] = []
    for module in modules:
        if module.kind == "Dense":
            dense.append(
                _dense(files, module, dense[-1].output_size if dense else spec.hidden_size)
            )
    return Pooling(mode=mode, normalizes="Normalize" in kinds, prefix=prefix, dense=tuple(dense))


def _dense(files: ModelFiles, module: _Module, input_size: int) -> DenseSpec:
    config = _module_config(files, module)
    names = {config.get(key) for key in ("module_input_name", "module_output_name")}
    if config.get("use_residual") or not names <= {None, "sentence_embedding"}:
        raise StartError(
            f"{module.subfolder} has a residual, or works on another vector than the embedding, "
            "which is not supported"
        )
    fields = {
        "subfolder": module.subfolder,
        "input_size": input_size,
        "output_size": config.get("out_features"),
        "bias": config.get("bias", True),
        "activation": str(config.get("activation_function", "Tanh")).rpartition(".")[2],
    }
    try:
        return msgspec.convert(fields, DenseSpec)
    except msgspec.ValidationError as error:
        raise StartError(
            f"the Dense module in {module.subfolder} is not supported: {error}"
        ) from None


def _module_config(files: ModelFiles, module: _Module) -> dict[str, Any]:
    module_files = files.subfolder(module.subfolder)
    module_files.require("config.json")
    return read_json(module_files.folder / "config.json", "the model's")


def _read_modules(folder: Path) -> list[_Module]:
    path = folder / "modules.json"
    if not path.exists():
        return []
    try:
        modules = json.loads(read_text(path, "the model's"))
        return [_Module(module["type"].rpartition(".")[2], module["path"]) for module in modules]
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
