"""Adds, changes and deletes models.

A model is stored only once it has started. So a failure leaves nothing behind, and a change that
fails leaves the model as it was.
"""

import asyncio
import shutil
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from admin.adapters.publisher import CatalogPublisher
from admin.db.database import driver_message
from admin.fields import Page, Paging
from admin.models.models import ModelChange, ModelOut, ModelRow
from admin.models.served import ServedModels
from admin.models.store import ModelStore
from admin.models.views import placed_beside, show_model
from appliance.access.journal import Audit, Journal
from appliance.config.admin import AdminConfig
from appliance.config.paths import DataFolder
from appliance.placement.fit import refusal
from appliance.protocol.supervisor_status import DEFAULT_MODEL, ModelStatus
from appliance.web.errors import ApiError, conflict, not_found, unavailable

_MAX_TRIALS = 16  # That run at one time.
_MAX_KEPT_FAILURES = 64
_SUPERVISOR_SECONDS = 5


@dataclass(kw_only=True)
class _Trial:
    """A model, or a change of one, that is on its way. A failure stays until the next call."""

    row: ModelRow
    aliases: list[str]
    is_change: bool
    task: asyncio.Task[None]
    error: ApiError | None = None


class Models:
    """The models of all appliances on the database, and their life on this one."""

    def __init__(
        self,
        store: ModelStore,
        served: ServedModels,
        publisher: CatalogPublisher,
        *,
        journal: Journal,
        config: AdminConfig,
        data: DataFolder,
    ) -> None:
        self._store = store
        self._served = served
        self._deployments = served.deployments
        self._publisher = publisher
        self._journal = journal
        self._config = config
        self._data = data
        self._trials: dict[str, _Trial] = {}

    async def check(self, name: str, change: ModelChange) -> ModelOut:
        """Says whether a model would fit. It fetches no weight, and stores nothing."""
        _, row = await asyncio.to_thread(self._store.draft, name, change)
        self._check_room()
        deployment = replace(row.to_deployment(), is_new=True, is_only_checked=True)
        try:
            with self._deployments.trying(deployment):
                await self._until(row, "checked")
                return self._show(row, change.aliases or [])
        finally:
            await self._until_gone(row)

    async def save(self, name: str, change: ModelChange, entry: Audit, *, waits: bool) -> ModelOut:
        """Without `waits`, it returns as soon as the model is known to fit."""
        name = self._served.stored_name(name) if type(change) is ModelChange else name
        if name == DEFAULT_MODEL and change.aliases:  # Those of --served-model-name are not stored.
            change.aliases = [a for a in change.aliases if self._served.stored_name(a) != name]
        self._check_idle(name)
        old, row = await asyncio.to_thread(self._store.draft, name, change)
        self._check_idle(name)
        self._trials.pop(name, None)
        if old and old.deployment == row.deployment:
            self._check_pin(old, row)
            await asyncio.to_thread(self._store.save, old, row, change.aliases, entry)
            await self._publisher.apply()
            await self._until_followed(row)
            return await self.get(name)
        self._check_room()
        task = asyncio.create_task(self._try(old, row, change.aliases, entry))
        trial = self._trials[name] = _Trial(
            row=row, aliases=change.aliases or [], is_change=bool(old), task=task
        )
        is_answered = False

        def finish(_: object) -> None:
            if self._trials.get(name) is trial and not (trial.error and is_answered):
                del self._trials[name]
            elif trial.error:
                self._keep_failure(trial, entry)

        task.add_done_callback(finish)
        ends: list[asyncio.Task[object]] = [task]
        if not waits:
            ends.append(asyncio.create_task(self._deployments.until(row.deployment, _has_room)))
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_answered = True
            for other in ends[1:]:
                other.cancel()
        if task.cancelled():
            raise conflict(f"{name!r} was cancelled before it had started")
        if task.done() and trial.error:
            raise trial.error
        return await self.get(name)

    async def delete(self, name: str, entry: Audit) -> None:
        """Also ends a download. Running requests finish."""
        if self._served.stored_name(name) == DEFAULT_MODEL:
            raise conflict("the default model comes from --model-path, and cannot be deleted")
        row = await asyncio.to_thread(self._store.find, name)
        if row:
            await asyncio.to_thread(self._store.delete, name, entry)
        trial = self._trials.pop(name, None)
        if not (row or trial):
            raise not_found("model", name)
        if trial:
            trial.task.cancel()
            await asyncio.wait([trial.task])
        if row:
            await self._publisher.apply()
            await self._until_gone(row)
            await asyncio.to_thread(self._remove_versions, row)
        elif await asyncio.to_thread(self._store.find, name):  # It was stored at that very moment.
            await self.delete(name, entry)
        else:
            self._journal.write(replace(entry, target=name, detail="before it was stored"))

    async def cancel(self, name: str, entry: Audit) -> ModelOut:
        """Ends a change that is on its way, or forgets one that has failed. The model stays."""
        trial = self._trials.get(name)
        if not (trial and trial.is_change):
            await self.get(name)
            raise conflict(f"no change of {name!r} is on its way")
        del self._trials[name]
        trial.task.cancel()
        await asyncio.wait([trial.task])
        stored = await asyncio.to_thread(self._store.find, name)
        if stored and stored.deployment == trial.row.deployment:
            await self._publisher.apply()
            raise conflict(f"the change of {name!r} has taken effect")
        self._journal.write(replace(entry, target=name))
        return await self.get(name)

    async def get(self, name: str) -> ModelOut:
        shown = self._served.shown_name(self._served.stored_name(name))
        for model in await self._all():
            if model.name == shown:
                return model
        raise not_found("model", name)

    async def page(self, paging: Paging) -> Page[ModelOut]:
        models = await self._all()
        start = paging.cursor or 0
        end = start + paging.limit
        return Page(data=models[start:end], next_cursor=str(end) if end < len(models) else None)

    async def reconcile(self) -> None:
        """Records the commit that a model of the config file has turned out to have."""
        for deployment in list(self._deployments.stored.values()):
            status = self._deployments.status_of(deployment.id)
            if status and status.commit and status.is_described and not deployment.commit:
                await asyncio.to_thread(self._store.note_commit, deployment.id, status.commit)
                await self._publisher.apply()

    async def _try(
        self, old: ModelRow | None, row: ModelRow, aliases: list[str] | None, entry: Audit
    ) -> None:
        """Starts a deployment, and stores it once it serves. An error goes into its trial."""
        is_here = row.is_for(self._config.node)
        is_stored = False
        try:
            deployment = replace(row.to_deployment(), is_new=True)
            if is_here:
                with self._deployments.trying(deployment):
                    status = await self._until(row, "ready")
                    await self._served.until_connected(row.deployment)
                    row.commit = status.commit
                    await asyncio.to_thread(self._store.save, old, row, aliases, entry)
                    is_stored = True
                    await self._publisher.apply()
            else:  # Its appliances find out whether it fits, and show that themselves.
                await asyncio.to_thread(self._store.save, old, row, aliases, entry)
                is_stored = True
                await self._publisher.apply()
        except Exception as error:  # No caller may be waiting to be told.
            if trial := self._trials.get(row.name):
                trial.error = (
                    error if isinstance(error, ApiError) else unavailable(driver_message(error))
                )
        finally:
            if not is_stored:
                await self._until_gone(row)
                if not old:
                    await asyncio.to_thread(self._remove_versions, row)

    async def _until(self, row: ModelRow, state: str) -> ModelStatus:
        ends = state, "asleep", "failed"  # Another model may have its turn at once.
        status = await self._deployments.until(row.deployment, lambda now: now.state in ends)
        if status.is_disk_full:
            raise ApiError(507, status.error or "", "source", "insufficient_storage")
        if status.state == "failed":
            raise ApiError(400, f"{row.name!r} cannot be served: {status.error}", "source")
        return status

    async def _until_followed(self, row: ModelRow) -> None:
        """Waits a little for the supervisor to know whether the model is pinned."""
        if row.is_for(self._config.node):
            with suppress(TimeoutError):
                async with asyncio.timeout(_SUPERVISOR_SECONDS):
                    await self._deployments.until(
                        row.deployment, lambda now: now.is_pinned == row.pinned
                    )

    async def _until_gone(self, row: ModelRow) -> None:
        """Waits a little for the supervisor, which stops the deployment and deletes its files."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SUPERVISOR_SECONDS):
                await self._deployments.until_gone(row.deployment)

    def _remove_versions(self, row: ModelRow) -> None:
        shutil.rmtree(self._data.model_versions / row.id, ignore_errors=True)

    def _keep_failure(self, trial: _Trial, entry: Audit) -> None:
        assert trial.error
        detail = trial.error.message[:300]
        self._journal.write(replace(entry, target=trial.row.name, detail=detail, outcome="refused"))
        failed = [name for name, each in self._trials.items() if each.error]
        for name in failed[:-_MAX_KEPT_FAILURES]:
            del self._trials[name]

    def _check_idle(self, name: str) -> None:
        if (trial := self._trials.get(name)) and not trial.task.done():
            raise conflict(f"an earlier call for {name!r} is still at work: wait for it", "name")

    def _check_room(self) -> None:
        if sum(not trial.task.done() for trial in self._trials.values()) >= _MAX_TRIALS:
            raise conflict(f"{_MAX_TRIALS} models are on their way: wait for one")
        if not self._deployments.supervisor_status.device_bytes:
            raise unavailable("the default model is starting: try again")

    def _check_pin(self, old: ModelRow, row: ModelRow) -> None:
        supervisor = self._deployments.supervisor_status
        if old.pinned or not row.pinned or row.deployment not in supervisor.models:
            return
        if found := placed_beside(row.deployment, supervisor):
            model, others = found
            if reason := refusal(model._replace(is_pinned=True), others, supervisor.device_bytes):
                raise conflict(reason, "pinned")

    async def _all(self) -> list[ModelOut]:
        trials = dict(self._trials)  # First, so that one which is stored meanwhile is not missed.
        rows, aliases = await asyncio.to_thread(self._store.all)
        stored = {row.name: self._show(row, aliases.get(row.name, [])) for row in rows}
        deployed = {row.deployment for row in rows}
        new = []
        for name, trial in reversed(trials.items()):
            if trial.row.deployment in deployed:
                if not trial.task.done():  # It is stored, and requests cannot name it yet.
                    stored[name].is_changing = trial.is_change
                    stored[name].status = stored[name].status if trial.is_change else "starting"
                continue
            on_trial = self._show(trial.row, trial.aliases)
            error = trial.error.message if trial.error and trial.task.done() else None
            if model := stored.get(name):
                model.error = error or model.error
                model.is_changing = not trial.task.done()
                model.progress = on_trial.progress
            else:
                is_downloading = on_trial.status == "downloading"
                on_trial.status = (
                    "failed" if error else "downloading" if is_downloading else "starting"
                )
                on_trial.error = error
                new.append(on_trial)
        return [*new, *stored.values()]

    def _show(self, row: ModelRow, aliases: list[str]) -> ModelOut:
        return show_model(row, aliases, self._served, self._config)


def _has_room(status: ModelStatus) -> bool:
    return status.state not in ("checking", "failed")
