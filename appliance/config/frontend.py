"""The configuration of a frontend and its parts."""

from typing import Any, Literal

from msgspec import Struct

from appliance.config.media import Modality
from appliance.config.model import ModelInfo
from appliance.protocol.replica_router import ReplicaRouting

# When a chat template gets a message's content as a list of parts, and not as a string.
ContentParts = Literal["never", "with media", "always"]


class TextConfig(Struct, frozen=True):
    """The model's tokenizer, with the templates and output parsers that go with it."""

    folder: str  # Of the tokenizer's files.
    trust_remote_code: bool = False
    chat_template: str | None = None  # The template's text.
    allow_special_tokens: bool = False
    turn_end: str = ""  # A stop string that ends a chat reply, if no single token does.
    tool_template: str | None = None  # None if no template renders tools.
    tool_format: str = "hermes"
    writes_calls: bool = False  # The template shows earlier calls. If not, we write them as text.
    tool_call_warning: str = ""  # If the template's own calls are in none of our formats.
    reasoning_format: str | None = None
    # For fill-in-the-middle: the tokens before the prompt, before the suffix, and after the suffix.
    fim_tokens: tuple[str, str, str] | None = None
    placeholders: dict[Modality, str] = {}
    content_parts: ContentParts = "never"
    default_variables: dict[str, Any] = {}  # Of the chat template.


class RequestConfig(Struct, frozen=True, kw_only=True):
    """The defaults of requests, and the form of replies."""

    served_name: str
    model_path: str
    preferred_sampling: dict[str, Any]
    auto_truncate: bool
    stream_interval: int
    incremental_streaming: bool
    random_seed: int | None
    returns_hidden_states: bool
    speculates: bool = False  # Speculative decoding is on.
    returns_routed_experts: bool = False
    aliases: list[str] = []  # Of `served_name`.
    low_priority_first: bool = False

    def engine_priority(self, priority: int) -> int:
        """A request's `priority` for the scheduler, which runs the highest first."""
        return -priority if self.low_priority_first else priority


class HttpConfig(Struct, frozen=True, kw_only=True):
    """Who may call the data port, and its limits on a connection."""

    no_auth: bool
    trusted_networks: list[str]  # Clients in these networks need no key.
    allowed_origins: list[str]
    max_body_bytes: int
    vertex_path: str  # The route on which Vertex AI sends predictions.
    client_seconds: float = 60  # The timeout of a slow client.
    open_inference: bool = False


class FrontendConfig(Struct, frozen=True, kw_only=True):
    """The settings that a frontend process needs."""

    model: ModelInfo
    text: TextConfig | None  # None with --skip-tokenizer-init.
    requests: RequestConfig
    http: HttpConfig
    max_queued: int
    watchdog_seconds: float
    log_requests: bool
    log_requests_level: int
    allow_pickled_tensors: bool
    public_settings: dict[str, Any]  # All settings but the secrets, for /server_info.
    tenant_response_bytes: int  # The limit on one tenant's stored responses.
    media_hosts: list[str] = []
    num_frontends: int = 1
    grpc_address: str = ""  # HOST:PORT, which all frontends share.
    routing: ReplicaRouting = ReplicaRouting()
    disaggregation_mode: Literal["null", "prefill", "decode"] = "null"
    peers: list[str] = []  # HOST:PORT of each prefill worker that a decode worker may connect to.
