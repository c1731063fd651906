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
_MAX_TRIES = 3  # If the engine dies. It may be the restore that brings the engine down.


@dataclass
class _Failures:
    """The failed tries to restore the choice that was made at `chosen_at`."""

    chosen_at: float = -1
    count: int = 0
    reason: str = ""


class WeightSync:
    """The worker that makes this appliance serve its fleet's chosen weight version."""

    def __init__(
        self,
        database: Database,
        engine: EngineClient,
        versions: WeightVersions,
        journal: Journal,
        config: AdminConfig,
    ) -> None:
        self.error: str | None = None  # Why it cannot serve that version,
        self.delay: str | None = None  # or why it does not yet.
        self._database = database
        self._engine = engine
        self._versions = versions
        self._journal = journal
        self._config = config
        self._failures = _Failures()
        self._equivalent = "", ""  # The engine's version, and the chosen one that it stands for.

    @property
    def origin(self) -> str | None:
        return self._versions.origin if self._config.is_in_fleet else None

    @property
    def applied_id(self) -> str:
        """The id of the active version, or of the fleet's choice if that is equivalent."""
        active_id = self._engine.state.version_id
        local_id, chosen_id = self._equivalent
        return chosen_id if active_id == local_id else active_id

    async def reconcile(self) -> bool:
        """Takes one step towards the choice. Returns whether that is served, or has failed."""
        if not self._config.is_in_fleet:
            return True
        async with self._versions.activating:
            await self._versions.reconcile()  # What was made here is the choice, if it is later.
            choice = await asyncio.to_thread(self._choice)
            active = self._versions.active
            if not active or active.id != self._engine.state.version_id:
                return False
            if not choice:
                return True
            return await self._sync_to(choice, active)

    async def _sync_to(self, choice: ChoiceRow, active: Version) -> bool:
        wanted = msgspec.convert(choice.version, Version)
        if self._failures.chosen_at != choice.chosen_at:
            self._failures = _Failures(choice.chosen_at)
        reason = self._failures.reason if self._failures.count >= _MAX_TRIES else None
        has_same_weights = bool(wanted.checksum) and active.checksum == wanted.checksum
        is_active = active.id == wanted.id or (has_same_weights and active.label == wanted.label)
        if not is_active:
            reason = reason or await asyncio.to_thread(self._versions.unavailable_reason, wanted)
        if is_active or (has_same_weights and reason):  # A label alone is not worth an error.
            self.error = None
            self.delay = None
            self._equivalent = active.id, wanted.id
            return True
        activity = await self._trainer_activity(choice, wanted)
        if activity:
            self.delay = activity
            self.error = None
            return False
        if reason:
            self.delay = None
            self._set_error(wanted, reason)
            return True
        if active.id == self._engine.state.version_id:
            await self._restore(wanted, active)
        return False

    async def _restore(self, wanted: Version, active: Version) -> None:
        self.error = None
        self.delay = self.delay or f"it is loading {wanted.label!r}"
        try:
            update = UpdateWeights(Restore(wanted, replaces=active.id), wanted.label, "wait")
            await self._engine.command(update)
        except (RefusedError, EngineUnavailableError) as error:
            if isinstance(error, RefusedError) and error.kind == "conflict":
                self.delay = str(error)
                return
            self._failures.count += _MAX_TRIES if isinstance(error, RefusedError) else 1
            self._failures.reason = str(error)
        else:
            self._audit(wanted, "success", wanted.source)
        self.delay = None

    async def _trainer_activity(self, choice: ChoiceRow, wanted: Version) -> str | None:
        """What a trainer is doing on this appliance, if anything. The sync waits for that."""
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

    def _set_error(self, wanted: Version, reason: str) -> None:
        error = f"the fleet's version {wanted.label!r} cannot be restored: {reason}"
        if error != self.error:
            log.error("WEIGHTS BEHIND: %s", error)
            self._audit(wanted, "failed", reason)
        self.error = error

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
