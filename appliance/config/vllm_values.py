"""Translates the values of vLLM's flags into our settings, as `Translated` rules do."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from appliance.config.flag_rules import Accepted

Values = dict[str, Any]

_MASTER_PORT = 29501  # vLLM's default.
_SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
_SPECULATIVE_METHODS = {
    "ngram": "NGRAM",
    "ngram_gpu": "NGRAM",
    "suffix": "NGRAM",
    "draft_model": "STANDALONE",
    "eagle3": "EAGLE3",
    "mtp": "NEXTN",
}


def is_on(value: Any) -> bool:
    """The value of a switch."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("it is neither true nor false") from None


def opposite_of(setting: str) -> Callable[[Any], Values]:
    return lambda value: {setting: not is_on(value)}


def by_choice(choices: Mapping[str, Values]) -> Callable[[Any], Values]:
    """The translation of a flag that takes one of a few words."""

    def translate(value: Any) -> Values:
        choice = str(value).lower()
        if choice not in choices:
            raise ValueError(f"it is {value!r}: choose one of {', '.join(choices)}")
        return choices[choice]

    return translate


def access_log_off(value: Any) -> Values:
    return {"log_level_http": "warning"} if is_on(value) else {}


def allowed_origins(value: Any) -> Values:
    is_json = isinstance(value, str) and value.startswith("[")
    return {"allowed_origin": _parse_json(value) if is_json else value}


def master_addr(host: Any) -> Values:
    bracketed = f"[{host}]" if ":" in str(host) else host
    return {"dist_init_addr": f"{bracketed}:{_MASTER_PORT}"}


def rope_scaling(value: Any) -> Values:
    return {"json_model_override_args": {"rope_scaling": json_object(value)}}


def generation_overrides(value: Any) -> Values:
    overrides = json_object(value)
    for key in "max_new_tokens", "skip_special_tokens":
        if key in overrides:
            raise ValueError(f"only a request can set {key}: remove that key")
    params = {key: overrides.pop(key) for key in _SAMPLING_KEYS if key in overrides}
    return {"preferred_sampling_params": params} | _ignored(overrides, "it has no default to set")


def speculative_config(value: Any) -> Values:
    config = json_object(value)
    model = config.pop("model", None)
    method = str(config.pop("method", None) or _method_of(str(model or "")))
    values = speculative_method(method)
    algorithm = values["speculative_algorithm"]
    if algorithm == "NEXTN" and model:
        raise ValueError("an MTP head must be in the model's own checkpoint: choose ngram")
    if "subfolder" in config:
        raise ValueError("a draft model cannot be in a subfolder: give its folder as the model")
    if config.get("rejection_sample_method") == "synthetic":
        raise ValueError("no draft token is accepted by chance: remove rejection_sample_method")
    values |= {
        "speculative_draft_model_path": None if algorithm == "NGRAM" else model,
        "speculative_draft_model_revision": config.pop("revision", None),
    }
    if "num_speculative_tokens" in config:  # Or else --spec-tokens may give it.
        values["speculative_num_steps"] = config.pop("num_speculative_tokens")
    return values | _ignored(config, "the engine chooses how it drafts and verifies")


def speculative_method(value: Any) -> Values:
    method = "mtp" if str(value).endswith("_mtp") else str(value)
    if method not in _SPECULATIVE_METHODS:
        raise ValueError(
            f"the method {method!r} is not supported: choose ngram, draft_model, eagle3 or mtp"
        )
    return {"speculative_algorithm": _SPECULATIVE_METHODS[method]}


def _method_of(model: str) -> str:
    """The method of a config that names none, which vLLM too takes from the draft model's name."""
    if model in ("ngram", "[ngram]"):
        return "ngram"
    name = model.lower().replace("eagle-3", "eagle3")
    for method in "eagle3", "eagle", "dflash", "dspark", "medusa":
        if method in name:
            return method
    return "draft_model" if model else "mtp"


def eplb_config(value: Any) -> Values:
    config = json_object(value)
    names = {
        "step_interval": "eplb_rebalance_num_iterations",
        "num_redundant_experts": "ep_num_redundant_experts",
    }
    values = {setting: config.pop(key) for key, setting in names.items() if key in config}
    return values | _ignored(config, "the engine chooses how it moves experts")


def structured_outputs_config(value: Any) -> Values:
    config = json_object(value)
    parser = config.pop("reasoning_parser", None)
    for key, setting in config.items():
        if setting and key != "backend":
            raise ValueError(f"{key} is not supported: remove that key")
    values = {"reasoning_parser": parser} if parser else {}
    return values | _ignored(config, "constraints always use xgrammar, with its defaults")


def _ignored(config: Values, note: str) -> Values:
    return dict.fromkeys(config, Accepted(note))


def json_object(value: Any) -> Values:
    """A flag's JSON or a config file's mapping, without the keys that are null."""
    parsed = _parse_json(value) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise ValueError("it is not a JSON object: write it as '{\"key\": value}'")
    return {key: item for key, item in parsed.items() if item is not None}


def _parse_json(text: str) -> Any:
    try:
        return from_json(text.encode())
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error}): check its quotes") from None
