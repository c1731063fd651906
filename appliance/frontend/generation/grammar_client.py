"""Has the engine compile a call's grammars first, so that a bad one is refused before any byte."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import msgspec

from appliance.frontend.inputs.thread_pools import TenantSemaphores
from appliance.protocol.client import EngineClient
from appliance.protocol.commands import CompileGrammar, RefusedError
from appliance.protocol.request import GrammarVocabulary
from appliance.web.errors import invalid, unavailable

_AT_ONCE = 2  # For one tenant.
_QUEUE_SECONDS = 600  # By the clock, and so far more than a busy host needs.
_REMEMBERED = 1 << 16


class GrammarClient:
    def __init__(
        self, engine: EngineClient, file: Path, spell: Callable[[], GrammarVocabulary]
    ) -> None:
        self._engine = engine
        self._file = file
        self._spell = spell
        self._written: asyncio.Task[object] | None = None
        self._known: OrderedDict[bytes, None] = OrderedDict()  # Digests of those that compiled.
        self._turns = TenantSemaphores(_AT_ONCE)

    async def check(self, field: str, tag: str, tenant: str) -> None:
        digest = hashlib.sha256(tag.encode()).digest()
        if digest not in self._known:
            await self._share_vocabulary()
            turns = self._turns.of(tenant)
            try:
                await asyncio.wait_for(turns.acquire(), _QUEUE_SECONDS)
            except TimeoutError:
                raise unavailable("too many of your grammars wait to be compiled") from None
            try:
                if digest not in self._known:
                    await self._engine.command(CompileGrammar(tag))
            except RefusedError as error:
                if error.kind == "late":
                    raise unavailable(f"{field}: {error}") from None
                raise invalid(field, str(error)) from None
            finally:
                turns.release()
        self._known[digest] = None
        self._known.move_to_end(digest)
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)

    async def _share_vocabulary(self) -> None:
        def write() -> object:
            draft = self._file.with_suffix(f".{self._engine.frontend}")
            draft.write_bytes(msgspec.msgpack.encode(self._spell()))
            return draft.replace(self._file)

        if not self._written or (self._written.done() and self._written.exception()):
            self._written = asyncio.create_task(asyncio.to_thread(write))
        await asyncio.shield(self._written)
