"""Makes, moves and deletes aliases."""

import time

from sqlmodel import Session, select

from admin.adapters.models import AdapterRow
from admin.adapters.publisher import CatalogPublisher
from admin.aliases.models import AliasOut, AliasRow
from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging
from admin.keys.store import next_revision
from admin.models.names import find_model, owner_of
from appliance.access.journal import Audit
from appliance.config.admin import AdminConfig
from appliance.protocol.supervisor_status import DEFAULT_MODEL
from appliance.web.errors import conflict, invalid, not_found


class Aliases:
    """The aliases in the database. Each change is published before its call returns."""

    def __init__(
        self, database: Database, publisher: CatalogPublisher, config: AdminConfig
    ) -> None:
        self._database = database
        self._publisher = publisher
        self._served_name = config.served_name
        self._base_names = config.imports.base_names

    def point(self, alias: str, model: str, entry: Audit) -> AliasOut:
        """Makes an alias, or moves it."""
        now = time.time()
        with self._database.write() as session:
            next_revision(session)
            owner = owner_of(session, alias, self._base_names)
            if owner and (alias in self._base_names or not _find(session, alias)):
                raise conflict(f"the name {alias!r} is taken by {owner}", "alias")
            target = self._target(session, model)
            row = _find(session, alias) or AliasRow(
                alias=alias, model=target, created_at=now, updated_at=now
            )
            detail = target if row.model == target else f"{target}, and was {row.model}"
            row.model = target
            row.updated_at = now
            session.add(row)
            session.add(AuditRow.of(entry, target=alias, detail=detail))
            shown = self._shown(row)
        self._publisher.sync()
        return shown

    def delete(self, alias: str, entry: Audit) -> None:
        with self._database.write() as session:
            next_revision(session)
            if not (row := _find(session, alias)):
                raise not_found("alias", alias)
            session.delete(row)
            session.add(AuditRow.of(entry, target=alias, detail=f"was {row.model}"))
        self._publisher.sync()

    def page(self, paging: Paging) -> Page[AliasOut]:
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, select(AliasRow), AliasRow.number)
            return Page(data=[*map(self._shown, rows)], next_cursor=cursor)

    def _target(self, session: Session, model: str) -> str:
        """The name to store for a model. Raises unless that model can serve requests."""
        if model in self._base_names:
            return DEFAULT_MODEL
        if find_model(session, model):
            status = self._publisher.served.deployments.status_of(
                self._publisher.served.deployments.id_of(model)
            )
            if status and status.state in ("downloading", "failed"):
                raise conflict(f"the model {model!r} is {status.state}, and cannot serve", "model")
            return model
        if not _is_adapter(session, model):
            fault = "is itself an alias" if _find(session, model) else "is not served here"
            raise invalid(
                "model",
                f"{model!r} {fault}: give {self._served_name!r}, an added model or an adapter",
            )
        listing = self._publisher.listings.get(model)
        if listing and listing.unavailable_reason:
            message = f"the adapter {model!r} is not served: {listing.unavailable_reason}"
            raise conflict(message, "model")
        return model

    def _shown(self, row: AliasRow) -> AliasOut:
        model = self._served_name if row.model == DEFAULT_MODEL else row.model
        return AliasOut.model_validate(row.model_dump() | {"model": model})


def _find(session: Session, alias: str) -> AliasRow | None:
    return session.exec(select(AliasRow).filter_by(alias=alias)).first()


def _is_adapter(session: Session, name: str) -> bool:
    return session.exec(select(AdapterRow.name).filter_by(name=name)).first() is not None
