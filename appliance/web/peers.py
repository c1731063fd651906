"""Lets a front, or admin, run a function in a front, for what only that one holds."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, Generic, TypeVar, TypeVarTuple, cast

from msgspec import DecodeError
from msgspec.msgpack import decode, encode

from appliance.config.paths import Paths
from appliance.web.errors import ApiError, unavailable

Args = TypeVarTuple("Args")
R = TypeVar("R")
_SECONDS = 30


class PeerDiedError(ApiError):
    """That front has died, and with it all that it held."""


class Peers:
    """Arguments and results are plain data. Only the links' private folder leads here."""

    def __init__(self, paths: Paths, number: int, count: int) -> None:
        """Admin's `number` is that of no front."""
        self.number = number
        self.count = count
        self._paths = paths
        self._functions: dict[str, Callable[..., Awaitable[Any]]] = {}

    def register(
        self, function: Callable[[*Args], Awaitable[R]], name: str = ""
    ) -> "PeerFunction[*Args, R]":
        self._functions[name := name or function.__qualname__] = function
        return PeerFunction(partial(self._call, name), self.count)

    def lookup(self, name: str) -> "PeerFunction[*tuple[Any, ...], Any]":
        """One that the fronts have shared under that name."""
        return PeerFunction(partial(self._call, name), self.count)

    async def listen(self, listener: socket.socket) -> asyncio.AbstractServer:
        return await asyncio.start_unix_server(
            self._answer, sock=listener, backlog=socket.SOMAXCONN
        )

    async def _call(self, name: str, frontend: int, args: tuple[Any, ...]) -> Any:
        if frontend == self.number:
            return await self._functions[name](*args)
        try:
            async with asyncio.timeout(_SECONDS):
                reader, writer = await asyncio.open_unix_connection(
                    str(self._paths.peer_socket(frontend))
                )
                with closing(writer):
                    writer.write(encode((name, args)))
                    writer.write_eof()
                    result, fault = decode(await reader.read())
        except (TimeoutError, BlockingIOError):
            raise unavailable(f"front {frontend} is not answering: try again") from None
        except (OSError, DecodeError):
            message = f"front {frontend} is restarting: try again"
            raise PeerDiedError(503, message, headers={"Retry-After": "1"}) from None
        if fault:
            raise ApiError(*fault)
        return result

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, DecodeError):  # The caller has died.
            name, args = decode(await reader.read())
            try:
                writer.write(encode((await self._functions[name](*args), None)))
            except ApiError as error:
                writer.write(encode((None, (error.status, error.message, error.param))))


class PeerFunction(Generic[*Args, R]):
    def __init__(self, call: Callable[[int, tuple[Any, ...]], Awaitable[Any]], count: int) -> None:
        self._call = call
        self._count = count

    async def call(self, frontend: int, *args: *Args) -> R:
        return cast(R, await self._call(frontend, args))

    async def broadcast(self, *args: *Args) -> dict[int, R]:
        """The results of the fronts that live."""
        results: dict[int, R] = {}

        async def ask(frontend: int) -> None:
            with suppress(PeerDiedError):
                results[frontend] = await self.call(frontend, *args)

        await asyncio.gather(*map(ask, range(self._count)))
        return results
