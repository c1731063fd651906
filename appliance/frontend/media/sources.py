"""Where a medium's bytes come from: the request itself, or a host that the operator allows."""

import binascii
from base64 import b64decode
from typing import NamedTuple

import aiohttp
from yarl import URL

from appliance.config.media import Modality
from appliance.web.errors import invalid

_SECONDS = 20
_REDIRECTS = 4


class Attachment(NamedTuple):
    modality: Modality
    source: str  # A URL, a data URL, or base64.
    field: str = ""

    @property
    def is_remote(self) -> bool:
        return self.source[:8].lower().startswith(("http://", "https://"))

    def inline_bytes(self) -> bytes:
        text = self.source.partition(",")[2] if self.source.startswith("data:") else self.source
        try:
            return b64decode("".join(text.split()), validate=True)
        except (binascii.Error, ValueError):
            raise invalid(self.field, "give a base64 data URL, or an http(s) URL") from None


class Downloader:
    def __init__(self, hosts: list[str], max_bytes: int) -> None:
        self._hosts = hosts
        self._max_bytes = max_bytes

    async def fetch(self, attachment: Attachment) -> bytes:
        field, timeout = attachment.field, aiohttp.ClientTimeout(_SECONDS)
        try:
            url = URL(attachment.source)
            async with aiohttp.ClientSession(timeout=timeout, auto_decompress=False) as session:
                for _ in range(1 + _REDIRECTS):
                    self._check(field, url)
                    headers = {"Accept-Encoding": "identity"}
                    async with session.get(url, allow_redirects=False, headers=headers) as reply:
                        if reply.status // 100 != 3 or "Location" not in reply.headers:
                            return await self._read(field, reply)
                        url = url.join(URL(reply.headers["Location"]))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise invalid(field, f"its URL cannot be fetched ({type(error).__name__})") from None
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
            mend = "send a data URL, or start with --allowed-media-host"
            raise invalid(field, f"the host {names[-1][:200]!r} is not allowed: {mend}")

    async def _read(self, field: str, reply: aiohttp.ClientResponse) -> bytes:
        if reply.status != 200:
            raise invalid(field, f"its URL answers with {reply.status}")
        data = bytearray()
        async for chunk in reply.content.iter_any():
            data += chunk
            if len(data) > self._max_bytes:
                raise invalid(field, f"it has more than {self._max_bytes:,} bytes")
        return bytes(data)
