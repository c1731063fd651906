import time

import sqlalchemy as sa
from sqlmodel import col, select

from admin.db import Database
from admin.fields import Page, Paging
from admin.keys.models import RevisionRow
from admin.nodes.models import (
    ONLINE_SECONDS,
    ApplianceState,
    NodeOut,
    NodeRow,
    Phase,
    Process,
    Status,
)
from appliance import __version__
from appliance.config.admin import AdminConfig
from appliance.protocol.client import EngineClient

_BEAT_SECONDS = 5
_FORGET_SECONDS = 86400


class Nodes:
    def __init__(self, database: Database, engine: EngineClient, config: AdminConfig) -> None:
        self.database_is_up = True
        self._database = database
        self._engine = engine
        self._config = config
        self._reported: tuple[object, ...] = ()

    def status(self) -> Status:
        """Needs no database."""
        roster, engine = self._engine.roster, self._engine
        state: ApplianceState = roster.state
        if state == "ready" and engine.obstacle:
            state = "failed" if engine.is_frozen else "starting"
        elif state == "ready" and (engine.state.released or engine.state.paused):
            state = "asleep" if engine.state.released else "paused"
        return Status(
            state=state,
            node=self._config.node,
            version=__version__,
            model=self._config.served_name,
            weight_version=engine.state.weight_version,
            weights_warning=engine.state.warning,
            database="up" if self.database_is_up else "down",
            phases=[Phase(name=name, seconds=seconds) for name, seconds in roster.phases.items()],
            running_requests=engine.load.running,
            queued_requests=engine.load.waiting,
            kv_tokens_in_use=engine.load.kv_tokens_in_use,
            kv_tokens_cached=engine.load.kv_tokens_cached,
            kv_tokens_total=engine.info.max_total_tokens if engine.info else 0,
            processes=[
                Process(role=name.split("-")[0], name=name, pid=pid, restarts=roster.restarts[name])
                for name, pid in roster.pids.items()
            ],
        )

    def report(self, keys_revision: int) -> None:
        """Writes our row when it has changed, and every few seconds."""
        now, status = time.time(), self.status()
        if (
            news := (now // _BEAT_SECONDS, keys_revision, status.state, status.weight_version)
        ) == self._reported:
            return
        row = NodeRow(
            id=status.node,
            keys_revision=keys_revision,
            started_at=self._config.started_at,
            seen_at=now,
            **status.model_dump(include={"version", "model", "state", "weight_version"}),
        )
        with self._database.write() as session:
            session.merge(row)
            session.exec(sa.delete(NodeRow).where(col(NodeRow.seen_at) < now - _FORGET_SECONDS))
        self._reported = news

    def leave(self) -> None:
        with self._database.write() as session:
            session.exec(sa.delete(NodeRow).filter_by(id=self._config.node))

    def page(self, paging: Paging) -> Page[NodeOut]:
        offset, newest_first = paging.cursor or 0, col(NodeRow.started_at).desc()
        with self._database.read() as session:
            head = session.exec(select(RevisionRow)).one()
            rows = session.exec(select(NodeRow).order_by(newest_first).offset(offset)).all()
        nodes = [NodeOut.model_validate(row) for row in rows[: paging.limit]]
        for node in nodes:
            node.keys_current = node.keys_revision == head.revision
            node.online = node.seen_at.timestamp() > time.time() - ONLINE_SECONDS
        return Page(
            data=nodes, next_cursor=str(offset + len(nodes)) if len(rows) > len(nodes) else None
        )
