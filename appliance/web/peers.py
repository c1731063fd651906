"""Remote calls into a frontend, from another frontend or admin, for state that only it holds."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from copy import copy
from functools import partial
from typing import Any, Generic, TypeVar, TypeVarTuple, cast

from msgspec import DecodeError
from msgspec.msgpack import decode, encode

from appliance.config.paths import Paths
from appliance.web.errors import ApiError, unavailable

Args = TypeVarTuple("Args")
R = TypeVar("R")
_TIMEOUT_SECONDS = 30


class PeerDiedError(ApiError):
    """The frontend that was called has died, and with it all that it held."""


class Peers:
    """One process's registry of callable functions, and its client for the other frontends'.

    Arguments and results are plain data. The sockets lie in a folder that only our processes open.
    """

    def __init__(self, paths: Paths, number: int, num_frontends: int) -> None:
        """`number` is this frontend's. Admin passes one that no frontend has."""
        self.number = number
        self.num_frontends = num_frontends
        self._paths = paths
        self._functions: dict[str, Callable[..., Awaitable[Any]]] = {}
        self._prefix = ""

    def of_model(self, deployment: str) -> "Peers":
        """A view in which names are those of one model's functions."""
        view = copy(self)
        view._prefix = f"{deployment}/"
        return view

    def unregister(self) -> None:
        """Forgets all of this view's functions."""
        for name in [name for name in self._functions if name.startswith(self._prefix)]:
            del self._functions[name]

    def register(
        self, function: Callable[[*Args], Awaitable[R]], name: str = ""
    ) -> "PeerFunction[*Args, R]":
        """Lets other processes call `function` here. Returns a handle on it in all frontends."""
        name = self._prefix + (name or function.__qualname__)
        self._functions[name] = function
        return PeerFunction(partial(self._call, name), self.num_frontends)

    def lookup(self, name: str) -> "PeerFunction[*tuple[Any, ...], Any]":
        """A handle on the function that the frontends have registered under that name."""
        return PeerFunction(partial(self._call, self._prefix + name), self.num_frontends)

    async def listen(self, listener: socket.socket) -> asyncio.AbstractServer:
        return await asyncio.start_unix_server(
            self._serve_call, sock=listener, backlog=socket.SOMAXCONN
        )

    async def _call(self, name: str, frontend: int, args: tuple[Any, ...]) -> Any:
        if frontend == self.number and name in self._functions:
            return await self._functions[name](*args)
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                reader, writer = await asyncio.open_unix_connection(
                    str(self._paths.peer_socket(frontend))
                )
                with closing(writer):
                    writer.write(encode((name, args)))
                    writer.write_eof()
                    result, error = decode(await reader.read())
        except (TimeoutError, BlockingIOError):
            raise unavailable(f"frontend {frontend} is not answering: try again") from None
        except (OSError, DecodeError):
            message = f"frontend {frontend} is restarting: try again"
            raise PeerDiedError(503, message, headers={"Retry-After": "1"}) from None
        if error:
            raise ApiError(**error)
        return result

    async def _serve_call(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, DecodeError):  # The caller has died.
            name, args = decode(await reader.read())
            if name not in self._functions:  # Its model is not open here, and so has no state.
                return
            try:
                result = await self._functions[name](*args)
                writer.write(encode((result, None)))
            except ApiError as error:
                fields = {"status": error.status, "message": error.message, "param": error.param}
                writer.write(encode((None, fields)))


class PeerFunction(Generic[*Args, R]):
    """A function that every frontend has registered."""

    def __init__(
        self, call: Callable[[int, tuple[Any, ...]], Awaitable[Any]], num_frontends: int
    ) -> None:
        self._call = call
        self._num_frontends = num_frontends

    async def call(self, frontend: int, *args: *Args) -> R:
        """Calls the function in one frontend."""
        return cast(R, await self._call(frontend, args))

    async def broadcast(self, *args: *Args) -> dict[int, R]:
        """Calls the function in all frontends. Returns the results of those that live."""
        results: dict[int, R] = {}

        async def collect(frontend: int) -> None:
            with suppress(PeerDiedError):
                results[frontend] = await self.call(frontend, *args)

        await asyncio.gather(*map(collect, range(self._num_frontends)))
        return results
