"""The one space of names that models, adapters and aliases share."""

from collections.abc import Container

from sqlmodel import Session, select

from admin.adapters.models import AdapterRow
from admin.aliases.models import AliasRow
from admin.models.models import ModelRow
from appliance.protocol.supervisor_status import DEFAULT_MODEL


def owner_of(session: Session, name: str, default_names: Container[str]) -> str | None:
    """What has that name, in words for a message."""
    if name in default_names:
        return "the base model"
    if session.exec(select(ModelRow.name).filter_by(name=name)).first():
        return "a model"
    if session.exec(select(AdapterRow.name).filter_by(name=name)).first():
        return "an adapter"
    if session.exec(select(AliasRow.alias).filter_by(alias=name)).first():
        return "an alias"
    return None


def base_row(session: Session, name: str) -> ModelRow | None:
    """The added model that serves a name: its own, an adapter's or an alias."""
    name = session.exec(select(AliasRow.model).filter_by(alias=name)).first() or name
    name = session.exec(select(AdapterRow.model).filter_by(name=name)).first() or name
    return None if name == DEFAULT_MODEL else find_model(session, name)


def find_model(session: Session, name: str) -> ModelRow | None:
    return session.exec(select(ModelRow).filter_by(name=name)).first()
