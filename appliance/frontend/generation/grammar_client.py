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

_COMPILES_PER_TENANT = 2  # At one time.
_QUEUE_SECONDS = 600  # By the clock, and so far more than a busy host needs.
_MAX_REMEMBERED = 1 << 16


class GrammarClient:
    """Asks the engine to compile grammars, and remembers those that have compiled."""

    def __init__(
        self,
        engine: EngineClient,
        vocabulary_file: Path,
        make_vocabulary: Callable[[], GrammarVocabulary],
    ) -> None:
        self._engine = engine
        self._vocabulary_file = vocabulary_file
        self._make_vocabulary = make_vocabulary
        self._vocabulary_written: asyncio.Task[None] | None = None
        self._compiled: OrderedDict[bytes, None] = OrderedDict()  # Digests, oldest first.
        self._semaphores = TenantSemaphores(_COMPILES_PER_TENANT)

    async def compile(self, field: str, tag: str, tenant: str) -> None:
        """Returns once the tag has compiled. Raises 400, naming `field`, if it cannot."""
        digest = hashlib.sha256(tag.encode()).digest()
        if digest not in self._compiled:
            await self._share_vocabulary()
            semaphore = self._semaphores.of(tenant)
            try:
                await asyncio.wait_for(semaphore.acquire(), _QUEUE_SECONDS)
            except TimeoutError:
                raise unavailable("too many of your grammars wait to be compiled") from None
            try:
                if digest not in self._compiled:
                    await self._engine.command(CompileGrammar(tag))
            except RefusedError as error:
                if error.kind == "late":
                    raise unavailable(f"{field}: {error}") from None
                raise invalid(field, str(error)) from None
            finally:
                semaphore.release()
        self._compiled[digest] = None
        self._compiled.move_to_end(digest)
        if len(self._compiled) > _MAX_REMEMBERED:
            self._compiled.popitem(last=False)

    async def _share_vocabulary(self) -> None:
        """Writes the vocabulary for the engine, once; or again, if the last attempt failed."""
        task = self._vocabulary_written
        if not task or (task.done() and task.exception()):
            task = asyncio.create_task(asyncio.to_thread(self._write_vocabulary))
            self._vocabulary_written = task
        await asyncio.shield(task)

    def _write_vocabulary(self) -> None:
        temporary = self._vocabulary_file.with_suffix(f".{self._engine.frontend}")
        temporary.write_bytes(msgspec.msgpack.encode(self._make_vocabulary()))
        temporary.replace(self._vocabulary_file)
