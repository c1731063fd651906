import asyncio
import json
import sys
from typing import Annotated, Any

import aiohttp
import typer

from appliance.cli.connection import (
    DEFAULT_URL,
    ApiKey,
    CommandError,
    DataDir,
    Url,
    base_url,
    data_port_headers,
    error_message,
)


def chat(
    message: Annotated[str | None, typer.Argument(help="Ask this, and exit.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    model: Annotated[str | None, typer.Option(help="Default: the server's.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Longest reply.")] = None,
) -> None:
    """Chat in the terminal. /clear forgets, Ctrl-C stops a reply, Ctrl-D leaves."""
    route = f"{base_url(url)}/v1/chat/completions"
    headers = data_port_headers(url, api_key, data_dir)
    options = {"model": model, "temperature": temperature, "max_tokens": max_tokens, "stream": True}
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    while (line := message or _read_line()) is not None:
        if line.strip() == "/clear":
            history = opening
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            reply: list[str] = []
            try:
                asyncio.run(_stream(route, headers, {**options, "messages": asked}, reply))
            except KeyboardInterrupt:
                pass
            except CommandError as error:
                if message or not sys.stdin.isatty():
                    raise
                print(error, file=sys.stderr)  # The conversation so far is kept.
                continue
            print()
            history = [*asked, {"role": "assistant", "content": "".join(reply)}]
        if message:
            return


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        return None


async def _stream(
    url: str, headers: dict[str, str], body: dict[str, Any], reply: list[str]
) -> None:
    try:
        async with (
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as http,
            http.post(url, json=body) as response,
        ):
            if not response.ok:
                raise CommandError(f"{response.status}: {error_message(await response.text())}")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line[6:])
                if "error" in event:
                    raise CommandError(event["error"]["message"])
                for choice in event["choices"]:
                    reply.append(choice["delta"].get("content") or "")
                    print(reply[-1], end="", flush=True)
    except aiohttp.ClientError as error:
        raise CommandError(
            f"no answer from {url} ({error}): is `appliance serve` running?"
        ) from None
