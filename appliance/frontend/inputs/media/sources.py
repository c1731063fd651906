"""Where a media item's bytes come from: the request, or a host that the operator allows."""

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

_TIMEOUT_SECONDS = 30
_MAX_REDIRECTS = 4


class MediaInput(NamedTuple):
    """A media item as a request gives it, with the field that an error about it names."""

    modality: Modality
    source: str  # A URL, a data URL, or base64.
    field: str = ""

    @property
    def is_remote(self) -> bool:
        return self.source[:8].lower().startswith(("http://", "https://"))

    def inline_bytes(self) -> bytes:
        """The file in a data URL or in base64, which may have white space and lack padding."""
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
    """Fetches media files from the hosts that --allowed-media-host names."""

    def __init__(self, hosts: list[str], max_bytes: int) -> None:
        self._hosts = hosts
        self._max_bytes = max_bytes

    async def fetch(self, media_inputs: list[MediaInput]) -> dict[str, bytes]:
        """The files, by URL. They share one deadline, and one limit on their size."""
        files: dict[str, bytes] = {}
        if not media_inputs:
            return files
        field = media_inputs[0].field
        headers = {"Accept-Encoding": "identity"}
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                aiohttp.ClientSession(headers=headers, auto_decompress=False) as session,
            ):
                for _, source, field in media_inputs:
                    if source not in files:
                        max_bytes = self._max_bytes - sum(map(len, files.values()))
                        files[source] = await self._download(session, field, URL(source), max_bytes)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise invalid(field, f"its URL cannot be fetched ({type(error).__name__})") from None
        return files

    async def _download(
        self, session: aiohttp.ClientSession, field: str, url: URL, max_bytes: int
    ) -> bytes:
        """Fetches one file. Each redirect's host must be allowed too."""
        for _ in range(1 + _MAX_REDIRECTS):
            self._check_host(field, url)
            async with session.get(url, allow_redirects=False) as reply:
                if reply.status // 100 != 3 or "Location" not in reply.headers:
                    return await self._read(field, reply, max_bytes)
                url = url.join(URL(reply.headers["Location"]))
        raise invalid(field, f"its URL redirects more than {_MAX_REDIRECTS} times")

    def _check_host(self, field: str, url: URL) -> None:
        """Refuses a host that is not allowed. One with no port is allowed on its scheme's own."""
        host = url.host_subcomponent or ""
        names = [f"{host}:{url.port}"]
        if url.is_default_port():
            names.append(host)
        is_allowed = any(
            name == allowed or (allowed.startswith("*.") and name.endswith(allowed[1:]))
            for allowed in self._hosts
            for name in names
        )
        if url.scheme not in ("http", "https") or not is_allowed:
            fix = "send a data URL, or start with --allowed-media-host"
            raise invalid(field, f"the host {names[-1][:200]!r} is not allowed: {fix}")

    async def _read(self, field: str, reply: aiohttp.ClientResponse, max_bytes: int) -> bytes:
        if reply.status != 200:
            raise invalid(field, f"its URL answers with {reply.status}")
        data = bytearray()
        async for chunk in reply.content.iter_any():
            data += chunk
            if len(data) > max_bytes:
                raise invalid(field, f"the call's files have more than {self._max_bytes:,} bytes")
        return bytes(data)
