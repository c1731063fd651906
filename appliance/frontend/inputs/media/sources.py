"""Where a medium's bytes come from: the request itself, or a host that the operator allows."""

import asyncio
import binascii
import string
from base64 import b64decode
from typing import NamedTuple

import aiohttp
from yarl import URL

from appliance.config.media import Modality
from appliance.frontend.inputs.body import refuse_unless_harmless
from appliance.frontend.inputs.known_fields import MEDIA_ITEM_FIELDS
from appliance.web.errors import invalid

_SECONDS = 30
_REDIRECTS = 4


class MediaInput(NamedTuple):
    modality: Modality
    source: str  # A URL, a data URL, or base64.
    field: str = ""

    @property
    def is_remote(self) -> bool:
        return self.source[:8].lower().startswith(("http://", "https://"))

    def inline_bytes(self) -> bytes:
        is_url = self.source[:5].lower() == "data:"
        text = self.source.partition(",")[2] if is_url else self.source
        data = text.encode().translate(None, string.whitespace.encode())
        try:
            return b64decode(data + b"=" * (-len(data) % 4), validate=True)
        except (binascii.Error, ValueError):
            raise invalid(self.field, "give a base64 data URL, or an http(s) URL") from None


def refuse_media_options(field: str, given: object) -> None:
    """Refuses the options beside an item's URL that would change how it is sampled or scaled."""
    if isinstance(given, dict):
        for name in given.keys() & MEDIA_ITEM_FIELDS.keys():
            refuse_unless_harmless(f"{field}.{name}", given[name], MEDIA_ITEM_FIELDS[name])


class Downloader:
    def __init__(self, hosts: list[str], max_bytes: int) -> None:
        self._hosts = hosts
        self._max_bytes = max_bytes

    async def fetch(self, media_inputs: list[MediaInput]) -> dict[str, bytes]:
        """By URL. They share one deadline, and one limit on their size."""
        files: dict[str, bytes] = {}
        if not media_inputs:
            return files
        field, headers = media_inputs[0].field, {"Accept-Encoding": "identity"}
        try:
            async with (
                asyncio.timeout(_SECONDS),
                aiohttp.ClientSession(headers=headers, auto_decompress=False) as session,
            ):
                for _, source, field in media_inputs:
                    if source not in files:
                        room = self._max_bytes - sum(map(len, files.values()))
                        files[source] = await self._follow(session, field, URL(source), room)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise invalid(field, f"its URL cannot be fetched ({type(error).__name__})") from None
        return files

    async def _follow(
        self, session: aiohttp.ClientSession, field: str, url: URL, room: int
    ) -> bytes:
        for _ in range(1 + _REDIRECTS):
            self._check(field, url)
            async with session.get(url, allow_redirects=False) as reply:
                if reply.status // 100 != 3 or "Location" not in reply.headers:
                    return await self._read(field, reply, room)
                url = url.join(URL(reply.headers["Location"]))
        raise invalid(field, f"its URL redirects more than {_REDIRECTS} times")

    def _check(self, field: str, url: URL) -> None:
        """A host that is allowed with no port is allowed on its scheme's own."""
        host = url.host_subcomponent or ""
        names = [f"{host}:{url.port}", *[host] * url.is_default_port()]
        is_allowed = any(
            name == rule or (rule.startswith("*.") and name.endswith(rule[1:]))
            for rule in self._hosts
            for name in names
        )
        if url.scheme not in ("http", "https") or not is_allowed:
            fix = "send a data URL, or start with --allowed-media-host"
            raise invalid(field, f"the host {names[-1][:200]!r} is not allowed: {fix}")

    async def _read(self, field: str, reply: aiohttp.ClientResponse, room: int) -> bytes:
        if reply.status != 200:
            raise invalid(field, f"its URL answers with {reply.status}")
        data = bytearray()
        async for chunk in reply.content.iter_any():
            data += chunk
            if len(data) > room:
                raise invalid(field, f"the call's files have more than {self._max_bytes:,} bytes")
        return bytes(data)
