"""Brings the engine to the weight version that its fleet has chosen."""

import asyncio
import logging
import time
from dataclasses import dataclass

import msgspec

from admin.db.database import Database
from admin.weights.models import ChoiceRow
from admin.weights.service import WeightVersions
from appliance.access.journal import Audit, Journal
from appliance.config.admin import AdminConfig
from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import (
    GroupState,
    ListGroups,
    Restore,
    UpdateWeights,
    Version,
)

log = logging.getLogger(__name__)
_TRIES = 3  # If the engine dies. It may be the restore that brings the engine down.


@dataclass
class _Failures:
    chosen_at: float = -1
    count: int = 0
    cause: str = ""


class WeightSync:
    def __init__(
        self,
        database: Database,
        engine: EngineClient,
        versions: WeightVersions,
        journal: Journal,
        config: AdminConfig,
    ) -> None:
        self.fault: str | None = None  # Why it cannot serve that version,
        self.delay: str | None = None  # or why it does not yet.
        self._database = database
        self._engine = engine
        self._versions = versions
        self._journal = journal
        self._config = config
        self._failures = _Failures()
        self._alike = "", ""  # The engine's version, and the chosen one that it stands for.

    @property
    def origin(self) -> str | None:
        return self._versions.origin if self._config.is_in_fleet else None

    @property
    def applied_id(self) -> str:
        own = self._engine.state.version_id
        return self._alike[1] if own == self._alike[0] else own

    async def reconcile(self) -> bool:
        """Whether it has settled: on that version, or on a fault."""
        if not self._config.is_in_fleet:
            return True
        async with self._versions.activating:
            await self._versions.reconcile()  # What was made here is the choice, if it is later.
            choice, active = await asyncio.to_thread(self._choice), self._versions.active
            if not active or active.id != self._engine.state.version_id:
                return False
            if not choice:
                return True
            return await self._follow(choice, active)

    async def _follow(self, choice: ChoiceRow, active: Version) -> bool:
        wanted = msgspec.convert(choice.version, Version)
        if self._failures.chosen_at != choice.chosen_at:
            self._failures = _Failures(choice.chosen_at)
        cause = self._failures.cause if self._failures.count >= _TRIES else None
        is_same = bool(wanted.checksum) and active.checksum == wanted.checksum
        has_it = active.id == wanted.id or (is_same and active.label == wanted.label)
        if not has_it:
            cause = cause or await asyncio.to_thread(self._versions.unavailable_reason, wanted)
        if has_it or (is_same and cause):  # A label alone is not worth a fault.
            self.fault, self.delay, self._alike = None, None, (active.id, wanted.id)
            return True
        claim = await self._trainers_claim(choice, wanted)
        if claim or cause:
            self.delay = claim
            self._set_fault(wanted, None if claim else cause)
            return not claim
        if active.id == self._engine.state.version_id:
            await self._restore(wanted, active)
        return False

    async def _restore(self, wanted: Version, active: Version) -> None:
        self.fault, self.delay = None, self.delay or f"it is loading {wanted.label!r}"
        try:
            order = UpdateWeights(Restore(wanted, replaces=active.id), wanted.label, "wait")
            await self._engine.command(order)
        except (RefusedError, EngineUnavailableError) as error:
            if isinstance(error, RefusedError) and error.kind == "conflict":
                self.delay = str(error)
                return
            self._failures.count += _TRIES if isinstance(error, RefusedError) else 1
            self._failures.cause = str(error)
        else:
            self._audit(wanted, "success", wanted.source)
        self.delay = None

    async def _trainers_claim(self, choice: ChoiceRow, wanted: Version) -> str | None:
        """A trainer that is at work on this appliance comes first."""
        state = self._engine.state
        if "weights" in state.released:
            return "its weights' memory is released"
        if state.paused:
            return "it is paused"
        if state.staged_version:
            return "a trainer has an update open"
        if choice.is_new and wanted.source.startswith("group "):
            ack = await self._engine.command(ListGroups())
            for name, group in msgspec.convert(ack.value, dict[str, GroupState]).items():
                if group.status == "ready":
                    return f"it expects the same from its own group {name!r}"
        return None

    def _choice(self) -> ChoiceRow | None:
        with self._database.read() as session:
            return session.get(ChoiceRow, self._versions.origin)

    def _set_fault(self, wanted: Version, cause: str | None) -> None:
        fault = cause and f"the fleet's version {wanted.label!r} cannot be restored: {cause}"
        if cause and fault != self.fault:
            log.error("WEIGHTS BEHIND: %s", fault)
            self._audit(wanted, "failed", cause)
        self.fault = fault

    def _audit(self, wanted: Version, outcome: str, detail: str) -> None:
        entry = Audit(
            actor="fleet",
            actor_name=self._config.node,
            action="weights.follow",
            port="host",
            target=f"{wanted.label} {wanted.id}",
            outcome=outcome,
            detail=detail,
            time=time.time(),
        )
        self._journal.write(entry)
