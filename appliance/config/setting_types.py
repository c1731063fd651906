"""The kinds of value that settings take, with the spellings that each accepts."""

from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr
from pydantic_core import from_json

from appliance.config.admin import StartupAdapter


def _key(secret: SecretStr) -> SecretStr:
    if not secret.get_secret_value() or not all("!" <= c <= "~" for c in secret.get_secret_value()):
        raise ValueError("a key is printable ASCII with no spaces, since it travels in a header")
    return secret


def _database_url(secret: SecretStr) -> SecretStr:
    scheme, _, rest = secret.get_secret_value().partition("://")
    if scheme not in ("postgres", "postgresql", "postgresql+psycopg", "sqlite") or not rest:
        raise ValueError("it must begin with postgresql:// or sqlite:///")
    if scheme == "sqlite" and (not rest.startswith("/") or rest in ("/", "/:memory:")):
        raise ValueError("name a file, as in sqlite:////var/lib/appliance.db")
    return secret


def chunk_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("it must be at least 1, or -1")
    return size


def _adapter_source(given: Any) -> Any:
    """SGLang also takes JSON: {"lora_name": ..., "lora_path": ..., "pinned": ...}."""
    if isinstance(given, str) and given.startswith("{"):
        given = from_json(given)
    if isinstance(given, dict):
        return given.get("lora_name"), given.get("lora_path"), given.get("pinned", False)
    name, _, source = str(given).partition("=")
    return name, source or name, False


lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_SPELLINGS = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32"}

Key = Annotated[SecretStr, AfterValidator(_key)]
DatabaseUrl = Annotated[SecretStr, AfterValidator(_database_url)]
Network = Annotated[str, AfterValidator(lambda text: str(ip_network(text, strict=False)))]
Host = Annotated[str, Field(pattern=r"^((\*\.)?[\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?$"), lower]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
AdapterSource = Annotated[StartupAdapter, BeforeValidator(_adapter_source)]
Count = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
JsonObject = Annotated[
    dict[str, Any], BeforeValidator(lambda v: from_json(v) if isinstance(v, str) else v)
]
LogLevel = Annotated[Literal["debug", "info", "warning", "error", "critical"], lower]
_METHODS = {"auto": None, "w8a8_fp8": "fp8", "awq_marlin": "awq", "gptq_marlin": "gptq"}
Quantization = Annotated[
    Literal["fp8", "mxfp4", "awq", "gptq"] | None,
    BeforeValidator(lambda value: _METHODS.get(str(value), value)),
    lower,
]
KvDtype = Annotated[
    Literal["auto", "fp8_e4m3", "fp8_e5m2"],
    BeforeValidator(lambda value: "fp8_e4m3" if value == "fp8" else value),
    lower,
]
Algorithm = Annotated[
    Literal["NGRAM", "STANDALONE", "EAGLE3", "NEXTN"],
    BeforeValidator(lambda value: str(value).upper()),
]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    BeforeValidator(lambda value: _SPELLINGS.get(str(value).lower(), str(value).lower())),
]
Address = Annotated[str, Field(pattern=r"^([\w.-]+|\[[0-9a-f:]+\]):\d{1,5}$"), lower]
Url = Annotated[
    str, Field(pattern=r"^https?://[\w.:\[\]/%~-]+$"), AfterValidator(lambda url: url.rstrip("/"))
]
Size = Annotated[int, Field(ge=1, le=1024)]
_BALANCERS = dict.fromkeys(
    ["shortest_queue", "minimum_tokens", "total_requests", "total_tokens"], "least_load"
) | {"auto": "cache_aware", "follow_bootstrap_room": "round_robin"}
LoadBalanceMethod = Annotated[
    Literal["cache_aware", "least_load", "round_robin"],
    BeforeValidator(lambda value: _BALANCERS.get(str(value), value)),
    lower,
]
_Endpoint = Annotated[str, Field(pattern=r"^(tcp://\S+:\d{1,5}|ipc://\S+)$")]


class KvEvents(BaseModel):
    """SGLang's JSON, and two keys of ours: `encoding` and `load_endpoint`."""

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


KvEventsJson = Annotated[
    KvEvents, BeforeValidator(lambda v: from_json(v) if isinstance(v, str) else v)
]
