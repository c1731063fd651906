"""The models in the database. Each change is one transaction, with its aliases and its audit."""

import hashlib
import secrets
import time
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa
from pydantic import ValidationError
from sqlmodel import Session, col, select

from admin.adapters.models import AdapterRow
from admin.aliases.models import AliasRow
from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import new_id
from admin.import_roots import HubId, ImportRoots
from admin.keys.store import next_revision
from admin.models.models import ModelChange, ModelRow, NewModel
from admin.models.names import find_model, owner_of
from admin.nodes.models import NodeRow
from appliance.access.journal import Audit
from appliance.config.admin import AdminConfig
from appliance.config.errors import StartError
from appliance.config.model_settings import checked_settings
from appliance.protocol.supervisor_status import DEFAULT_MODEL
from appliance.web.errors import ApiError, conflict, invalid, not_found

_MAX_MODELS = 256
_DEPLOYED_FIELDS = "source", "revision", "settings"
_AUDITED_FIELDS = *_DEPLOYED_FIELDS, "pinned", "nodes", "prices"


class ModelStore:
    """Checks changes against the database, and stores them. Its methods block."""

    def __init__(self, database: Database, config: AdminConfig) -> None:
        self._database = database
        self._config = config
        self._default_names = config.imports.base_names
        self._roots = ImportRoots(config.imports.roots)

    def find(self, name: str) -> ModelRow | None:
        """The default model is found even before it has a row."""
        with self._database.read() as session:
            row = find_model(session, name)
        return row or (_new_row(name) if name == DEFAULT_MODEL else None)

    def all(self) -> tuple[list[ModelRow], dict[str, list[str]]]:
        """The rows, newest first and with the default's last, and the aliases of each name."""
        aliases: dict[str, list[str]] = {}
        with self._database.read() as session:
            rows = session.exec(select(ModelRow).order_by(col(ModelRow.number).desc())).all()
            for alias in session.exec(select(AliasRow).order_by(col(AliasRow.number))):
                aliases.setdefault(alias.model, []).append(alias.alias)
        default = next((row for row in rows if row.name == DEFAULT_MODEL), _new_row(DEFAULT_MODEL))
        return [*(row for row in rows if row is not default), default], aliases

    def draft(self, name: str, change: ModelChange) -> tuple[ModelRow | None, ModelRow]:
        """The row as it is, and as a change would leave it. Raises if it could not be stored."""
        old = None if isinstance(change, NewModel) else self.find(name)
        if not (old or isinstance(change, NewModel)):
            raise not_found("model", name)
        new = self._changed(old or _new_row(name), change, self._roots)
        with self._database.read() as session:
            self._check_names(session, old, new, change.aliases or [])
            known = {self._config.node, *session.exec(select(NodeRow.id))}
        known |= {node.rpartition(":")[0] for node in known} | set(old.nodes if old else ())
        if unknown := set(new.nodes) - known:
            raise invalid("nodes", f"no appliance is named {min(unknown)!r}: see GET /nodes")
        return old, new

    def save(
        self, old: ModelRow | None, new: ModelRow, aliases: list[str] | None, entry: Audit
    ) -> None:
        with self._database.write() as session:
            next_revision(session)
            stored = find_model(session, new.name)
            if old and new.name != DEFAULT_MODEL and not (stored and _is_same(stored, old)):
                raise conflict(f"another call has changed or deleted {new.name!r} meanwhile")
            self._check_names(session, old, new, aliases or [])
            _write(session, stored, new, aliases, entry)

    def note_commit(self, deployment: str, commit: str) -> None:
        """Fixes the commit of a model that was stored before any appliance had read it."""
        with self._database.write() as session:
            next_revision(session)
            unknown = sa.update(ModelRow).filter_by(deployment=deployment, commit=None)
            session.exec(unknown.values(commit=commit))

    def delete(self, name: str, entry: Audit) -> ModelRow:
        with self._database.write() as session:
            next_revision(session)
            if not (row := find_model(session, name)):
                raise not_found("model", name)
            if adapter := session.exec(select(AdapterRow.name).filter_by(model=name)).first():
                raise conflict(f"{name!r} has adapters, such as {adapter!r}: delete them first")
            detail = _set_aliases(session, name, [])
            session.add(AuditRow.of(entry, target=name, detail=", ".join([row.source, *detail])))
            session.delete(row)
        return row

    def register_listed(self) -> None:
        """Stores the config file's models.

        An entry that was applied before changes nothing, so changes through the API outlast a
        restart.
        """
        for fields in self._config.listed_models:
            try:
                self._register(fields)
            except (ApiError, ValidationError) as error:
                reason = error if isinstance(error, ApiError) else error.errors()[0]["msg"]
                raise StartError(f"models: {fields['name']}: {reason}") from None

    def _register(self, fields: dict[str, Any]) -> None:
        listed_as = hashlib.sha256(msgspec.json.encode(fields, order="sorted")).hexdigest()
        local = Path(fields["source"]).expanduser()
        source = str(local.absolute()) if local.exists() else fields["source"]
        listed = NewModel(**fields | {"source": source})
        with self._database.write() as session:
            next_revision(session)  # Others may be starting with the same file.
            stored = find_model(session, listed.name) if listed.name != DEFAULT_MODEL else None
            if stored and stored.listed_as == listed_as:
                return
            new = self._changed(stored or _new_row(listed.name), listed, ImportRoots(["/"]))
            if stored and not stored.is_confined and _same_values(stored, new, _DEPLOYED_FIELDS):
                new.deployment, new.commit = stored.deployment, stored.commit
            if stored and not listed.prices:  # An entry without any leaves those of the API.
                new.prices = stored.prices
            new.is_confined = False
            new.listed_as = listed_as
            self._check_names(session, stored, new, listed.aliases or [], may_move=True)
            action = "model.update" if stored else "model.create"
            entry = Audit(
                actor="host", action=action, port="host", actor_name="models", time=time.time()
            )
            _write(session, stored, new, listed.aliases, entry)

    def _changed(self, old: ModelRow, change: ModelChange, roots: ImportRoots) -> ModelRow:
        new = ModelRow(**old.model_dump())
        given = {name for name in change.model_fields_set if getattr(change, name) is not None}
        given |= change.model_fields_set & {"revision"}
        is_default = old.name == DEFAULT_MODEL and not isinstance(change, NewModel)
        if is_default and (fixed := given - {"pinned", "aliases", "prices"}):
            raise invalid(min(fixed), "the default model's come from the flags of `serve`")
        if "revision" in given or change.source:
            new.revision = change.revision
        if change.source:
            new.source, new.revision = _resolve(change.source, change.revision, roots)
            new.is_confined = True
        if new.revision and new.source.startswith("/"):
            raise invalid("revision", "a folder has none")
        if change.settings is not None:
            try:
                new.settings = checked_settings(change.settings)
            except StartError as error:
                raise invalid("settings", str(error)) from None
        new.pinned = old.pinned if change.pinned is None else change.pinned
        new.nodes = old.nodes if change.nodes is None else change.nodes
        if "prices" in change.model_fields_set:
            new.prices = change.prices.model_dump() if change.prices else None
        # To name the source again is to ask for what it holds now.
        if given & {"source", "revision"}:
            new.commit = None
        if given & {"source", "revision"} or new.settings != old.settings:
            new.deployment = secrets.token_hex(4)
        return new

    def _check_names(
        self,
        session: Session,
        old: ModelRow | None,
        new: ModelRow,
        aliases: list[str],
        may_move: bool = False,
    ) -> None:
        if not old:
            if owner := owner_of(session, new.name, self._default_names):
                raise conflict(f"the name {new.name!r} is taken by {owner}", "name")
            if len(session.exec(select(ModelRow.number)).all()) >= _MAX_MODELS:
                raise conflict(f"there are {_MAX_MODELS} models: delete one")
        for alias in aliases:
            target = session.exec(select(AliasRow.model).filter_by(alias=alias)).first()
            owner = (
                "this model" if alias == new.name else owner_of(session, alias, self._default_names)
            )
            is_own = target == new.name or (
                new.name == DEFAULT_MODEL and alias in self._default_names
            )
            if target and not (is_own or may_move):
                message = f"the alias {alias!r} stands for {target!r}: move it with PUT /aliases"
                raise conflict(message, "aliases")
            if owner and not (target or is_own):
                raise conflict(f"the name {alias!r} is taken by {owner}", "aliases")


def _new_row(name: str) -> ModelRow:
    return ModelRow(
        id=new_id("model"),
        name=name,
        deployment=DEFAULT_MODEL,
        source="",
        settings={},
        pinned=False,
        nodes=[],
        is_confined=True,
        created_at=time.time(),
    )


def _resolve(source: str, revision: str | None, roots: ImportRoots) -> tuple[str, str | None]:
    """A folder's real path, or a Hub id; and the revision."""
    location = roots.find("source", source)
    if not isinstance(location, HubId):
        return str(location), revision
    if location.folder:
        raise invalid("source", "a model must be at the top of its repository")
    if revision and location.revision not in (None, revision):
        raise invalid("revision", "the source names another: give it once")
    return location.repository, revision or location.revision


def _same_values(first: ModelRow, second: ModelRow, fields: tuple[str, ...]) -> bool:
    return all(getattr(first, name) == getattr(second, name) for name in fields)


def _is_same(stored: ModelRow, old: ModelRow) -> bool:
    return _same_values(stored, old, ("deployment", *_AUDITED_FIELDS))


def _write(
    session: Session,
    stored: ModelRow | None,
    new: ModelRow,
    aliases: list[str] | None,
    entry: Audit,
) -> None:
    """A change that changes nothing is not audited."""
    before = stored or _new_row(new.name)
    changes = [
        f"{name} {msgspec.json.encode(getattr(new, name)).decode()}"
        for name in (*_AUDITED_FIELDS, "commit")
        if getattr(new, name) != getattr(before, name)
    ]
    if new.deployment != before.deployment and not changes:
        changes.append("read again")
    if aliases is not None:
        changes += _set_aliases(session, new.name, aliases)
    new.number = before.number
    session.merge(new)
    if changes:
        session.add(AuditRow.of(entry, target=new.name, detail=", ".join(changes)[:1000]))


def _set_aliases(session: Session, model: str, aliases: list[str]) -> list[str]:
    """Makes these the model's aliases. Returns what has changed, in words."""
    now = time.time()
    is_affected = (col(AliasRow.model) == model) | col(AliasRow.alias).in_(aliases)
    rows = {row.alias: row for row in session.exec(select(AliasRow).where(is_affected))}
    changes = []
    for alias in rows.keys() - set(aliases):
        session.delete(rows[alias])
        changes.append(f"without the alias {alias}")
    for alias in dict.fromkeys(aliases):
        row = rows.get(alias) or AliasRow(alias=alias, model="", created_at=now, updated_at=now)
        if row.model != model:
            row.model, row.updated_at = model, now
            session.add(row)
            changes.append(f"with the alias {alias}")
    return changes
