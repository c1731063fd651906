"""Keeps the reports of teams and their keys from taking all of admin's threads and connections."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, nullcontext
from weakref import WeakValueDictionary

from fastapi import Depends, Request

from appliance.access.keys import Key, Scope
from appliance.web.routing import caller_of

_AT_ONCE = 4
_AT_ONCE_FOR_A_KEY = 2


class ReportTurns:
    """The semaphores for which every caller but an operator waits."""

    def __init__(self) -> None:
        self._of_all = asyncio.Semaphore(_AT_ONCE)
        self._by_key: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def to_compute(self, caller: Key) -> AbstractAsyncContextManager[None]:
        return nullcontext() if caller.allows(Scope.METRICS) else self._of_all

    def to_answer(self, caller: Key) -> AbstractAsyncContextManager[None]:
        """Held until the reply has been sent, so a slow reader holds up only its own key."""
        if caller.allows(Scope.METRICS):
            return nullcontext()
        return self._by_key.setdefault(caller.id, asyncio.Semaphore(_AT_ONCE_FOR_A_KEY))


async def _answering(request: Request) -> AsyncIterator[None]:
    async with request.app.state.report_turns.to_answer(caller_of(request)):
        yield


async def _computing(request: Request) -> AsyncIterator[None]:
    async with request.app.state.report_turns.to_compute(caller_of(request)):
        yield


IN_TURN = Depends(_answering), Depends(_computing, scope="function")  # A route's `dependencies`.
