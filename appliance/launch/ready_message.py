"""The message that tells the operator that the server is ready, with a request to try."""

import json
import shlex
from typing import Any, NamedTuple

from appliance.config.frontend import TextConfig
from appliance.config.model import Pooling
from appliance.config.settings import Settings


class ExampleRequest(NamedTuple):
    """A route that the model serves, and a body for it."""

    route: str
    body: dict[str, Any]


def example_request(text: TextConfig | None, pooling: Pooling | None) -> ExampleRequest:
    if pooling:
        route = "/v1/classify" if pooling.labels else "/v1/embeddings"
        return ExampleRequest(route, {"input": "Hello!" if text else [1, 2, 3]})
    if not text:
        return ExampleRequest("/generate", {"input_ids": [1, 2, 3]})
    if not text.chat_template:
        return ExampleRequest("/v1/completions", {"prompt": "Once upon a time"})
    messages = [{"role": "user", "content": "Hello!"}]
    return ExampleRequest("/v1/chat/completions", {"messages": messages, "max_tokens": 64})


def curl_command(settings: Settings, url: str, example: ExampleRequest) -> str:
    """A `curl` line that works as it is, and refers to its key without showing it."""
    words = ["curl", f"{url}{example.route}"]
    if settings.inference_needs_key:
        key_file = shlex.quote(str(settings.folders.api_key))
        key = "$APPLIANCE_API_KEY" if settings.api_key else f"$(cat {key_file})"
        words.append(f'-H "Authorization: Bearer {key}"')
    words.append("-H 'Content-Type: application/json'")
    words.append(f"-d '{json.dumps(example.body)}'")
    return " ".join(words)
