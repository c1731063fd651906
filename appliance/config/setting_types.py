"""The types of value that settings take, with the spellings that each accepts."""

import re
from decimal import Decimal
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr
from pydantic_core import from_json

from appliance.config.admin import StartupAdapter


def _key(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value()
    if not text or not all("!" <= character <= "~" for character in text):
        raise ValueError("a key is printable ASCII with no spaces, since it travels in a header")
    return secret


def _database_url(secret: SecretStr) -> SecretStr:
    scheme, _, rest = secret.get_secret_value().partition("://")
    if scheme not in ("postgres", "postgresql", "postgresql+psycopg", "sqlite") or not rest:
        raise ValueError("it must begin with postgresql:// or sqlite:///")
    if scheme == "sqlite" and (not rest.startswith("/") or rest in ("/", "/:memory:")):
        raise ValueError("name a file, as in sqlite:////var/lib/appliance.db")
    return secret


def _issuer(url: str) -> str:
    is_loopback = re.match(r"http://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)", url)
    if not (url.startswith("https://") or is_loopback):
        raise ValueError("it must begin with https://, unless the provider is on this machine")
    if "/.well-known/" in url:
        raise ValueError("leave out /.well-known/ and what follows it")
    return url


def _chunk_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("it must be at least 1, or -1")
    return size


def _with_suffix(given: Any) -> Any:
    """Reads vLLM's sizes: 32k is 32,000, and 32K is 32,768."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([km])|(\d+)([KM])", str(given).strip())
    if not match:
        return given
    multiplier = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}[match[2] or match[4]]
    return int(Decimal(match[1] or match[3]) * multiplier)


def _adapter_source(given: Any) -> Any:
    """Parses NAME=SOURCE, SOURCE, or the JSON of SGLang's or vLLM's."""
    if isinstance(given, str) and given.startswith("{"):
        given = from_json(given.encode())
    if isinstance(given, dict):
        return (
            given.get("lora_name", given.get("name")),
            given.get("lora_path", given.get("path")),
            given.get("pinned", False),
        )
    name, _, source = str(given).partition("=")
    return name, source or name, False


def _aliases(names: dict[str, str | None]) -> BeforeValidator:
    """A validator that replaces other spellings of a value with ours."""
    return BeforeValidator(lambda value: names.get(str(value), value))


# Of the `BeforeValidator`s in an annotation, the last runs first.
lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_parse_json = BeforeValidator(
    lambda value: from_json(value.encode()) if isinstance(value, str) else value
)

Key = Annotated[SecretStr, AfterValidator(_key)]
DatabaseUrl = Annotated[SecretStr, AfterValidator(_database_url)]
Network = Annotated[str, AfterValidator(lambda text: str(ip_network(text, strict=False)))]
Host = Annotated[str, Field(pattern=r"^((\*\.)?[\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?$"), lower]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
AdapterSource = Annotated[StartupAdapter, BeforeValidator(_adapter_source)]
Count = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
ChunkSize = Annotated[int, BeforeValidator(_with_suffix), AfterValidator(_chunk_size)]
ContextLength = Annotated[
    Count | None, BeforeValidator(_with_suffix), _aliases({"auto": None, "-1": None})
]
# These loaders of vLLM's differ only in how, or from which copy, they read the same weights.
_LOADERS = "hf", "fastsafetensors", "instanttensor", "runai_streamer", "mistral"
LoadFormat = Annotated[
    Literal["auto", "safetensors", "dummy"], _aliases(dict.fromkeys(_LOADERS, "auto")), lower
]
ModelImpl = Annotated[
    Literal["auto", "transformers"], _aliases({"vllm": "auto", "sglang": "auto"}), lower
]
JsonObject = Annotated[dict[str, Any], _parse_json]
LogLevel = Annotated[Literal["debug", "info", "warning", "error", "critical"], lower]
Quantization = Annotated[
    Literal[
        "fp8",
        "w8a8_fp8",
        "w8a16_fp8",
        "w8a8_int8",
        "mxfp4",
        "awq",
        "gptq",
        "compressed-tensors",
        "modelopt",
        "auto-round",
    ]
    | None,
    _aliases(
        {
            "auto": None,
            "none": None,
            "moe_wna16": None,  # A kernel, for the checkpoint's own format.
            "auto_awq": "awq",
            "auto_gptq": "gptq",
            "gpt_oss_mxfp4": "mxfp4",
            "inc": "auto-round",
            "modelopt_mixed": "modelopt",
            "awq_marlin": "awq",
            "gptq_marlin": "gptq",
            "modelopt_fp4": "modelopt",
            "modelopt_fp8": "modelopt",
        }
    ),
    lower,
]
KvDtype = Annotated[
    Literal["auto", "fp8_e4m3", "fp8_e5m2"],
    _aliases({"fp8": "fp8_e4m3", "bfloat16": "auto", "bf16": "auto", "float16": "auto"}),
    lower,
]
SpeculativeAlgorithm = Annotated[
    Literal["NGRAM", "STANDALONE", "EAGLE3", "NEXTN"],
    BeforeValidator(lambda value: str(value).upper()),
]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    _aliases({"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32"}),
    lower,
]
Address = Annotated[str, Field(pattern=r"^([\w.-]+|\[[0-9a-f:]+\]):\d{1,5}$"), lower]
Url = Annotated[
    str, Field(pattern=r"^https?://[\w.:\[\]/%~-]+$"), AfterValidator(lambda url: url.rstrip("/"))
]
Issuer = Annotated[Url, AfterValidator(_issuer)]
# YAML reads an id that has only digits as a number.
Word = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Secret = Annotated[SecretStr, Field(min_length=1)]
ParallelSize = Annotated[int, Field(ge=1, le=1024)]
LoadBalanceMethod = Annotated[
    Literal["cache_aware", "least_load", "round_robin"],
    _aliases(
        {
            "auto": "cache_aware",
            "shortest_queue": "least_load",
            "minimum_tokens": "least_load",
            "total_requests": "least_load",
            "total_tokens": "least_load",
            "follow_bootstrap_room": "round_robin",
        }
    ),
    lower,
]
_Endpoint = Annotated[str, Field(pattern=r"^(tcp://\S+:\d{1,5}|ipc://\S+)$")]


class KvEvents(BaseModel):
    """The value of --kv-events-config: SGLang's keys, and our `encoding` and `load_endpoint`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    publisher: Literal["null", "zmq"] = "null"
    endpoint: _Endpoint = "tcp://*:5557"
    replay_endpoint: _Endpoint | None = None
    load_endpoint: _Endpoint | None = None
    topic: str = ""
    buffer_steps: Count = 10_000
    hwm: Annotated[int, Field(ge=1, lt=2**31)] = 100_000
    max_queue_size: Count = 100_000  # A hint: nothing queues before the socket.
    bind: bool | None = None
    format: Literal["default"] = "default"
    encoding: Literal["maps", "arrays"] = "maps"


def _with_vllms_switch(given: Any) -> Any:
    """Reads `enable_kv_cache_events`, with which vLLM turns the publisher on or off."""
    if not isinstance(given, dict) or "enable_kv_cache_events" not in given:
        return given
    config = dict(given)
    if config.pop("enable_kv_cache_events"):
        return {"publisher": "zmq"} | config
    return config | {"publisher": "null"}


KvEventsJson = Annotated[KvEvents, BeforeValidator(_with_vllms_switch), _parse_json]


class _ListedModel(BaseModel):
    """An entry of `models`, with the fields of the admin API's."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    name: str
    source: str
    revision: str | None = None
    aliases: list[str] = []
    settings: dict[str, Any] = {}
    pinned: bool = False
    prices: dict[str, Any] | None = None
    nodes: list[str] = []


ListedModel = Annotated[_ListedModel, _parse_json]
