"""Conversation sessions: a request goes on from the tokens of an earlier one."""

import time
import uuid
import zlib
from array import array
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label
from appliance.web.errors import ApiError, invalid
from appliance.web.peers import Peers

_TURN_COST = 256  # In tokens, for its id and its record.


class SessionParams(Body):
    id: Label
    rid: Label | None = None
    offset: int = Field(0, ge=-(2**31), le=2**31)
    replace: bool = False
    drop_previous_output: bool = False


@dataclass(frozen=True, slots=True)
class _Turn:
    parent: str | None
    tokens: "array[int]"
    prompt_length: int


@dataclass(slots=True)
class _Session:
    idle_seconds: float
    used_at: float = field(default_factory=time.monotonic)
    turns: dict[str, _Turn] = field(default_factory=dict)  # By request id, parents first.
    size: int = 0
    stamp: str = field(default_factory=lambda: uuid.uuid4().hex)  # Its name may be used again.


@dataclass(frozen=True, slots=True)
class SessionTurn:
    """The session changes only once the request has finished."""

    history: list[int]
    record: Callable[[str, list[int], list[int]], Awaitable[None]]  # Its id, prompt and output.


class Sessions:
    """A session belongs to its tenant, and all of a tenant's lie in one front's memory."""

    def __init__(self, peers: Peers) -> None:
        store, self._frontends = _Store(), peers.num_frontends
        self._open, self._close = peers.register(store.open), peers.register(store.close)
        self._history, self._record = peers.register(store.history), peers.register(store.record)

    async def open(self, tenant: str, name: str | None, idle_seconds: float) -> str:
        return await self._open.call(self._owner(tenant), tenant, name, idle_seconds)

    async def close(self, tenant: str, name: str) -> None:
        await self._close.call(self._owner(tenant), tenant, name)

    async def next_turn(self, tenant: str, params: SessionParams | None) -> SessionTurn | None:
        if params is None:
            return None
        owner, fields = self._owner(tenant), params.model_dump()
        history, stamp = await self._history.call(owner, tenant, fields)

        async def record(rid: str, prompt: list[int], output: list[int]) -> None:
            with suppress(ApiError):  # The reply is good, and the next turn will be told.
                await self._record.call(owner, tenant, fields, stamp, rid, prompt, output)

        return SessionTurn(history, record)

    def _owner(self, tenant: str) -> int:
        return zlib.crc32(tenant.encode()) % self._frontends


class _Store:
    def __init__(self) -> None:
        self._tenants: dict[str, dict[str, _Session]] = {}

    async def open(self, tenant: str, name: str | None, idle_seconds: float) -> str:
        for other in [*self._tenants]:
            if not self._live(other):
                del self._tenants[other]
        sessions, name = self._live(tenant), name or uuid.uuid4().hex
        if name in sessions:
            raise invalid("session_id", f"{name[:80]!r} is open already")
        if len(sessions) >= limits.MAX_SESSIONS:
            raise ApiError(429, f"{limits.MAX_SESSIONS:,} sessions are open: close some")
        sessions[name] = _Session(idle_seconds)
        return name

    async def close(self, tenant: str, name: str) -> None:
        if not self._live(tenant).pop(name, None):
            raise invalid("session_id", f"{name[:80]!r} is not open")

    async def history(self, tenant: str, fields: dict[str, Any]) -> tuple[list[int], str]:
        """With the session's stamp."""
        sessions, params = self._live(tenant), SessionParams(**fields)
        if not (session := sessions.get(params.id)):
            raise invalid("session_params.id", f"{params.id[:80]!r} is not open")
        if sum(one.size for one in sessions.values()) > limits.MAX_SESSION_TOKENS:
            limit = limits.MAX_SESSION_TOKENS
            raise ApiError(429, f"your sessions hold over {limit:,} tokens: close some")
        session.used_at, history = time.monotonic(), []
        if params.rid is not None:
            if not (turn := session.turns.get(params.rid)):
                raise invalid("session_params.rid", "no finished request of the session has it")
            kept = turn.prompt_length if params.drop_previous_output else None
            history = turn.tokens[:kept][: params.offset or None].tolist()
        return history, session.stamp

    async def record(
        self,
        tenant: str,
        fields: dict[str, Any],
        stamp: str,
        rid: str,
        prompt: list[int],
        output: list[int],
    ) -> None:
        params = SessionParams(**fields)
        session, parent = self._tenants.get(tenant, {}).get(params.id), params.rid
        if not session or session.stamp != stamp:
            return
        if params.replace:
            gone: set[str | None] = {parent}
            for name, turn in [*session.turns.items()]:
                if parent is None or turn.parent in gone:
                    gone.add(name)
                    del session.turns[name]
        session.turns.pop(rid, None)
        session.turns[rid] = _Turn(parent, array("i", prompt + output), len(prompt))
        session.size = sum(len(turn.tokens) + _TURN_COST for turn in session.turns.values())
        session.used_at = time.monotonic()

    def _live(self, tenant: str) -> dict[str, _Session]:
        now, sessions = time.monotonic(), self._tenants.setdefault(tenant, {})
        for name in [name for name, s in sessions.items() if now - s.used_at > s.idle_seconds]:
            del sessions[name]
        return sessions
