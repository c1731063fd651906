"""SGLang's sessions, in which a request goes on from the tokens of an earlier one."""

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

_TURN_OVERHEAD_TOKENS = 256  # What a turn's id and record count as.


class SessionParams(Body):
    """The session of a request, and the earlier request (`rid`) that it goes on from."""

    id: Label
    rid: Label | None = None
    offset: int = Field(0, ge=-(2**31), le=2**31)
    replace: bool = False
    drop_previous_output: bool = False


@dataclass(frozen=True, slots=True)
class _Turn:
    """A finished request of a session: its prompt, with all history, and its output."""

    parent: str | None
    tokens: "array[int]"
    prompt_length: int


@dataclass(slots=True)
class _Session:
    """A tree of turns, which is dropped after `idle_seconds` without use."""

    idle_seconds: float
    used_at: float = field(default_factory=time.monotonic)
    turns: dict[str, _Turn] = field(default_factory=dict)  # By request id, parents first.
    num_tokens: int = 0
    # It tells this session from a later one of the same name.
    instance_id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True, slots=True)
class SessionTurn:
    """A request's part in a session: the tokens before its prompt, and how to record it.

    The session changes only once the request has finished.
    """

    history: list[int]
    record: Callable[[str, list[int], list[int]], Awaitable[None]]  # Its id, prompt and output.


class Sessions:
    """The client of the session stores. All of a tenant's sessions lie in one frontend's."""

    def __init__(self, peers: Peers) -> None:
        store = _Store()
        self._num_frontends = peers.num_frontends
        self._open = peers.register(store.open)
        self._close = peers.register(store.close)
        self._history = peers.register(store.history)
        self._record = peers.register(store.record)

    async def open(self, tenant: str, name: str | None, idle_seconds: float) -> str:
        return await self._open.call(self._owner(tenant), tenant, name, idle_seconds)

    async def close(self, tenant: str, name: str) -> None:
        await self._close.call(self._owner(tenant), tenant, name)

    async def next_turn(self, tenant: str, params: SessionParams | None) -> SessionTurn | None:
        """The turn of a request with these `session_params`, or None if it has none."""
        if params is None:
            return None
        owner = self._owner(tenant)
        fields = params.model_dump()
        history, instance_id = await self._history.call(owner, tenant, fields)

        async def record(rid: str, prompt: list[int], output: list[int]) -> None:
            with suppress(ApiError):  # The reply is good, and the next turn will be told.
                await self._record.call(owner, tenant, fields, instance_id, rid, prompt, output)

        return SessionTurn(history, record)

    def _owner(self, tenant: str) -> int:
        return zlib.crc32(tenant.encode()) % self._num_frontends


class _Store:
    """The sessions in this frontend's memory. Its arguments are plain data, for peers' calls."""

    def __init__(self) -> None:
        self._tenants: dict[str, dict[str, _Session]] = {}

    async def open(self, tenant: str, name: str | None, idle_seconds: float) -> str:
        for other in [*self._tenants]:
            if not self._unexpired(other):
                del self._tenants[other]
        sessions = self._unexpired(tenant)
        name = name or uuid.uuid4().hex
        if name in sessions:
            raise invalid("session_id", f"{name[:80]!r} is open already")
        if len(sessions) >= limits.MAX_SESSIONS:
            raise ApiError(429, f"{limits.MAX_SESSIONS:,} sessions are open: close some")
        sessions[name] = _Session(idle_seconds)
        return name

    async def close(self, tenant: str, name: str) -> None:
        if not self._unexpired(tenant).pop(name, None):
            raise invalid("session_id", f"{name[:80]!r} is not open")

    async def history(self, tenant: str, fields: dict[str, Any]) -> tuple[list[int], str]:
        """The tokens that a request goes on from, and the session's `instance_id`."""
        sessions = self._unexpired(tenant)
        params = SessionParams(**fields)
        session = sessions.get(params.id)
        if not session:
            raise invalid("session_params.id", f"{params.id[:80]!r} is not open")
        if sum(one.num_tokens for one in sessions.values()) > limits.MAX_SESSION_TOKENS:
            limit = limits.MAX_SESSION_TOKENS
            raise ApiError(429, f"your sessions hold over {limit:,} tokens: close some")
        session.used_at = time.monotonic()
        if params.rid is None:
            return [], session.instance_id
        turn = session.turns.get(params.rid)
        if not turn:
            raise invalid("session_params.rid", "no finished request of the session has it")
        tokens = turn.tokens[: turn.prompt_length] if params.drop_previous_output else turn.tokens
        if params.offset:
            tokens = tokens[: params.offset]
        return tokens.tolist(), session.instance_id

    async def record(
        self,
        tenant: str,
        fields: dict[str, Any],
        instance_id: str,
        rid: str,
        prompt: list[int],
        output: list[int],
    ) -> None:
        """Adds a finished turn. With `replace`, all turns after its parent are dropped."""
        params = SessionParams(**fields)
        session = self._tenants.get(tenant, {}).get(params.id)
        parent = params.rid
        if not session or session.instance_id != instance_id:
            return
        if params.replace:
            dropped: set[str | None] = {parent}
            for name, turn in [*session.turns.items()]:
                if parent is None or turn.parent in dropped:
                    dropped.add(name)
                    del session.turns[name]
        session.turns.pop(rid, None)
        session.turns[rid] = _Turn(parent, array("i", prompt + output), len(prompt))
        session.num_tokens = sum(
            len(turn.tokens) + _TURN_OVERHEAD_TOKENS for turn in session.turns.values()
        )
        session.used_at = time.monotonic()

    def _unexpired(self, tenant: str) -> dict[str, _Session]:
        """A tenant's sessions, once those that were idle for too long are dropped."""
        now = time.monotonic()
        sessions = self._tenants.setdefault(tenant, {})
        for name in [name for name, s in sessions.items() if now - s.used_at > s.idle_seconds]:
            del sessions[name]
        return sessions
