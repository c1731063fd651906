"""`appliance chat`: a conversation in the terminal."""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from appliance.cli.connection import (
    DEFAULT_URL,
    ApiKey,
    CommandError,
    DataDir,
    Url,
    base_url,
    data_port_headers,
)
from appliance.cli.http_client import HttpClient


def chat(
    message: Annotated[str | None, typer.Argument(help="Ask this, and exit.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    model: Annotated[str | None, typer.Option(help="A model, an adapter or an alias.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Longest reply.")] = None,
) -> None:
    """Chat in the terminal. /clear forgets, Ctrl-C stops a reply, Ctrl-D leaves."""
    headers = data_port_headers(url, api_key, data_dir)
    client = HttpClient(base_url(url), "/v1", headers, use_proxy=False)  # A proxy may buffer.
    options = {"model": model, "temperature": temperature, "max_tokens": max_tokens, "stream": True}
    system_messages = [{"role": "system", "content": system}] if system else []
    history = system_messages
    for line in [message] if message else _input_lines():
        if line.strip() == "/clear":
            history = system_messages
        elif line.strip():
            messages = [*history, {"role": "user", "content": line}]
            reply: list[str] = []
            try:
                for text in _stream_reply(client, options | {"messages": messages}):
                    reply.append(text)
                    print(text, end="", flush=True)
            except KeyboardInterrupt:
                pass
            except CommandError as error:
                if message or not sys.stdin.isatty():
                    raise
                print(error, file=sys.stderr)  # The conversation so far is kept.
                continue
            print()
            history = [*messages, {"role": "assistant", "content": "".join(reply)}]


def _input_lines() -> Iterator[str]:
    """Yields the user's lines, until Ctrl-D or Ctrl-C."""
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            return


def _stream_reply(client: HttpClient, body: dict[str, Any]) -> Iterator[str]:
    """Yields the text of a chat completion as it arrives."""
    with client.stream("POST", "/chat/completions", body) as chunks:
        for event in _events(chunks):
            if "error" in event:
                raise CommandError(event["error"]["message"])
            for choice in event["choices"]:
                yield choice["delta"].get("content") or ""


def _events(chunks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Parses server-sent events. httpx's `iter_lines` would also split at a U+2028 in the text."""
    pending = b""
    for chunk in chunks:
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))
