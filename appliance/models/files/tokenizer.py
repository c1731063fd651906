"""Fetches the files that `transformers` may read for a tokenizer."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from transformers.dynamic_module_utils import get_class_from_dynamic_module, get_relative_imports

from appliance.config.errors import StartError
from appliance.config.files import read_optional_json
from appliance.config.settings import Settings
from appliance.config.weight_files import is_inside
from appliance.models.files.hub import ModelFiles, open_model

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "tiktoken.model",
    "tekken.json",
)
_COMPANIONS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)


def open_tokenizer(model_files: ModelFiles, settings: Settings) -> Path:
    """The folder of the tokenizer to serve with: that of --tokenizer-path, or else the model's."""
    files = model_files
    if settings.tokenizer_path and settings.tokenizer_path != settings.model_path:
        probes = ("tokenizer_config.json", "config.json", *VOCABULARIES)
        files = open_model(settings.tokenizer_path, None, settings.download_dir, probes)
    if not fetch_tokenizer(files, settings.chat_template, settings.trust_remote_code):
        if files.is_unknown("tokenizer.json"):
            files.require("tokenizer.json")  # Raises, with the reason that the Hub is unreachable.
        raise StartError(
            f"{files.folder} has no tokenizer: pass --tokenizer-path or --skip-tokenizer-init"
        )
    return files.folder


def fetch_tokenizer(files: ModelFiles, template_name: str | None, trusts_code: bool) -> bool:
    """Downloads a tokenizer's files, and the chat templates that the server may use.

    Returns whether there is a tokenizer.
    """
    template_names = ["default", "tool_use"]
    if template_name and "/" not in template_name:
        template_names.append(template_name)
    templates = [f"additional_chat_templates/{name}.jinja" for name in template_names]
    files.fetch(*_COMPANIONS, *templates)

    config = read_optional_json(files.folder / "tokenizer_config.json", "the tokenizer's")
    vocabularies = [*VOCABULARIES, *filter(is_inside, config.get("fast_tokenizer_files") or [])]
    if trusts_code:
        model_config = read_optional_json(files.folder / "config.json", "the tokenizer's")
        _fetch_class(files, model_config, "AutoConfig")
        if reference := _fetch_class(files, config, "AutoTokenizer"):
            vocabularies += _custom_vocabularies(files.folder, reference)
    files.fetch(*vocabularies)  # Last, so that a cached vocabulary implies the rest.
    return any((files.folder / name).exists() for name in vocabularies)


def _fetch_class(files: ModelFiles, config: dict[str, Any], auto_class: str) -> str | None:
    """Downloads the code that a config's `auto_map` names, and returns its `module.Class`."""
    reference = config.get("auto_map")
    if isinstance(reference, dict):
        reference = reference.get(auto_class)
    if isinstance(reference, list):  # A slow tokenizer and a fast one, which is preferred.
        reference = next(filter(None, reversed(reference)), None)
    if not isinstance(reference, str):
        return None
    if "--" not in reference:  # `transformers` itself fetches the code of another repository.
        _fetch_module(files, reference.rpartition(".")[0] + ".py", set())
    return reference


def _fetch_module(files: ModelFiles, name: str, seen: set[str]) -> None:
    """Downloads a Python file, and those that it imports from the same repository."""
    if name in seen or not is_inside(name):
        return
    seen.add(name)
    files.fetch(name)
    if (files.folder / name).exists():
        for module in get_relative_imports(files.folder / name):
            _fetch_module(files, str(PurePosixPath(name).parent / f"{module}.py"), seen)


def _custom_vocabularies(folder: Path, reference: str) -> list[str]:
    """The files that a model's custom tokenizer class reads."""
    with suppress(Exception):  # The code may raise anything. Loading the tokenizer reports it.
        tokenizer_class: Any = get_class_from_dynamic_module(reference, str(folder))
        return list(filter(is_inside, tokenizer_class.vocab_files_names.values()))
    return []
