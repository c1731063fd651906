"""The configuration of a front and its parts."""

from typing import Any, Literal

from msgspec import Struct

from appliance.config.media import Modality
from appliance.config.model import ModelInfo
from appliance.protocol.replica_router import ReplicaRouting


class TextConfig(Struct, frozen=True):
    folder: str
    trust_remote_code: bool = False
    chat_template: str | None = None  # The template's text.
    allow_special_tokens: bool = False
    turn_end: str = ""  # Ends a reply to a conversation.
    tool_template: str | None = None  # None if no template has a place for tools.
    tool_format: str = "hermes"
    reasoning_format: str | None = None
    filling: tuple[str, str, str] | None = None  # Around and between a prompt and its suffix.
    placeholders: dict[Modality, str] = {}
    takes_parts: bool = False  # The chat template wants each content as a list.


class RequestConfig(Struct, frozen=True):
    """How requests are completed and replies are shaped."""

    served_name: str
    model_path: str
    preferred_sampling: dict[str, Any]
    auto_truncate: bool
    stream_interval: int
    incremental_streaming: bool
    random_seed: int | None
    returns_hidden_states: bool
    speculates: bool = False
    returns_routed_experts: bool = False


class HttpConfig(Struct, frozen=True):
    no_auth: bool
    trusted_networks: list[str]  # Their peers need no key.
    allowed_origins: list[str]
    max_body_bytes: int
    vertex_path: str
    client_seconds: float = 60
    open_inference: bool = False


class FrontendConfig(Struct, frozen=True):
    model: ModelInfo
    text: TextConfig | None
    requests: RequestConfig
    http: HttpConfig
    max_queued: int
    watchdog_seconds: float
    log_requests: bool
    log_requests_level: int
    allow_pickled_tensors: bool
    public_settings: dict[str, Any]
    tenant_response_bytes: int
    media_hosts: list[str] = []
    frontends: int = 1
    grpc_address: str = ""  # HOST:PORT, which all fronts share.
    routing: ReplicaRouting = ReplicaRouting()
    disaggregation_mode: Literal["null", "prefill", "decode"] = "null"
    peers: list[str] = []  # HOST:PORT of each prefill worker that a decode worker may dial.
