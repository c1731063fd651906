"""Every name that `serve` knows, as a flag, a variable or a config key, and what each means."""

from collections.abc import Mapping
from difflib import get_close_matches
from types import MappingProxyType

from appliance.config.command_line import Arity
from appliance.config.flag_rules import OtherFlag, Translated
from appliance.config.settings import SECRETS, Settings
from appliance.config.sglang_flags import SGLANG_ALIASES, SGLANG_FLAGS
from appliance.config.vllm_flags import SHORT_FLAGS, VLLM_ALIASES, VLLM_FLAGS
from appliance.config.vllm_values import opposite_of

SOURCE_FLAGS = ("config", "env_file")  # The flags that name a file of settings.
SECRET_FILES: Mapping[str, str] = MappingProxyType({f"{name}_file": name for name in SECRETS})
ALIASES: Mapping[str, str] = MappingProxyType({**SGLANG_ALIASES, **VLLM_ALIASES})

_TABLES = {**SGLANG_FLAGS, **VLLM_FLAGS}
_FIELDS = Settings.model_fields
_BY_MEANING = (
    dict.fromkeys([*_FIELDS, *SECRET_FILES, *SOURCE_FLAGS], Arity.ONE)
    | {name: Arity.SWITCH for name, field in _FIELDS.items() if field.annotation is bool}
    | dict.fromkeys(["lora_paths", "served_model_name"], Arity.MANY)
    | {name: other.arity for name, other in _TABLES.items()}
)
_POSITIVE = _BY_MEANING | {alias: _BY_MEANING[name] for alias, name in ALIASES.items()}
# As in vLLM, each switch has a `--no-` form.
_NEGATIONS = {
    f"no_{name}": OtherFlag(Translated("The opposite", opposite_of(ALIASES.get(name, name))), arity)
    for name, arity in _POSITIVE.items()
    if arity is Arity.SWITCH and not name.startswith("no_")
}

OTHER_FLAGS: Mapping[str, OtherFlag] = MappingProxyType(_TABLES | _NEGATIONS)
ARITIES: Mapping[str, Arity] = MappingProxyType(_POSITIVE | dict.fromkeys(_NEGATIONS, Arity.SWITCH))


def flag(name: str) -> str:
    """The flag of a setting: `--admin-port` for `admin_port`."""
    return "--" + name.replace("_", "-")


def arities_by_spelling() -> dict[str, Arity]:
    long_flags = {flag(name): arity for name, arity in ARITIES.items()}
    return long_flags | {short: ARITIES[name] for short, name in SHORT_FLAGS.items()}


def canonical(spelling: str) -> str:
    """The setting that a flag, a variable without its prefix, or a config key names."""
    name = _as_name(spelling)
    return SHORT_FLAGS.get(spelling) or ALIASES.get(name, name)


def describe_unknown(origin: str, spelling: str) -> str:
    """Says that a name is unknown. It suggests only a name that is about one typo away."""
    name = _as_name(spelling)
    similarity = max(0.75, 1 - 1.2 / max(len(name), 1))
    close = get_close_matches(name, sorted(ARITIES), n=1, cutoff=similarity)
    advice = f"did you mean {flag(close[0])}?" if close else "see `appliance serve --help`"
    return f"{origin} is not a setting: {advice}"


def _as_name(spelling: str) -> str:
    return spelling.strip().lstrip("-").lower().replace("-", "_")
