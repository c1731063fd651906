"""Reports this appliance's status, and keeps its heartbeat in the database."""

import logging
import threading
import time
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, select
from yarl import URL

from admin.adapters.publisher import CatalogPublisher
from admin.db.database import Database, database_time
from admin.fields import Page, Paging
from admin.keys.models import RevisionRow
from admin.models.served import ServedModel
from admin.nodes.models import (
    ONLINE_SECONDS,
    ApplianceState,
    Memory,
    NodeOut,
    NodeRow,
    Phase,
    Process,
    Status,
    seen_within,
)
from admin.usage.models import HoldRow
from admin.weights.models import ChoiceRow
from appliance import __version__
from appliance.config.admin import AdminConfig
from appliance.telemetry.gpu import GpuReader

log = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 5
_FORGET_SECONDS = 86400


class Nodes:
    """The status of this appliance, and the rows of all that share its database."""

    def __init__(
        self,
        database: Database,
        adapters: CatalogPublisher,
        default: ServedModel,
        config: AdminConfig,
        start_id: str,
    ) -> None:
        self.database_is_up = True
        self._database = database
        self._engine = default.engine
        self._adapters = adapters
        self._weight_sync = default.weight_sync
        self._config = config
        self._start_id = start_id
        self._name = config.node
        self._lock = threading.Lock()
        self._gpu = GpuReader()
        self._has_left = False
        self._reported: tuple[float, dict[str, Any]] | None = None

    def status(self) -> Status:
        """The current status, which needs no database."""
        engine = self._engine
        supervisor = engine.supervisor_status
        state: ApplianceState = supervisor.state
        if state == "ready" and engine.unavailable_reason:
            state = "failed" if engine.is_frozen else "starting"
        elif state == "ready" and (engine.state.released or engine.state.paused):
            state = "asleep" if engine.state.released else "paused"
        models = {name: each.name for each in supervisor.models.values() for name in each.processes}
        return Status(
            state=state,
            node=self._name,
            version=__version__,
            model=self._config.served_name,
            weight_version=engine.state.weight_version,
            weights_warning=engine.state.warning or self._weight_sync.error,
            database="up" if self.database_is_up else "down",
            phases=[
                Phase(name=name, seconds=seconds) for name, seconds in supervisor.phases.items()
            ],
            running_requests=engine.load.running,
            queued_requests=engine.load.waiting,
            kv_tokens_in_use=engine.load.kv_tokens_in_use,
            kv_tokens_cached=engine.load.kv_tokens_cached,
            kv_tokens_total=engine.info.max_total_tokens if engine.info else 0,
            tokens_per_second=engine.rates.tokens_per_second,
            cache_hit_rate=engine.rates.cache_hit_rate,
            device=engine.info.device if engine.info else None,
            dtype=engine.info.dtype if engine.info else None,
            route=self._config.example_route,
            data_port=URL(self._config.data_url).port,
            public_url=self._config.public_url,
            grafana_url=self._config.grafana_url,
            processes=[
                Process(
                    role=name.split("-")[0],
                    name=name,
                    model=models.get(name),
                    pid=pid,
                    restarts=supervisor.restarts[name],
                )
                for name, pid in supervisor.pids.items()
            ],
        )

    def memory(self) -> Memory | None:
        """The device's memory, by use. The call may wait for the GPU's driver."""
        info = self._engine.info
        if info is None:
            return None
        gpu = {}
        if info.gpu_uuid:
            gpu = {reading.name: int(reading.value) for reading in self._gpu.read(info.gpu_uuid)}
        return Memory(
            weights=info.weight_bytes,
            kv=info.kv_bytes,
            state=info.state_bytes,
            adapters=info.adapter_bytes,
            graphs=info.graph_bytes,
            gpu_used=gpu.get("memory_used_bytes"),
            gpu_total=gpu.get("memory_total_bytes"),
        )

    def report(self, keys_revision: int) -> None:
        """Writes this appliance's row when it has changed, and every few seconds."""
        adapters = self._adapters.applied()
        weight_sync = self._weight_sync
        fields = self.status().model_dump(include={"version", "model", "state", "weight_version"})
        fields |= {
            "keys_revision": keys_revision,
            "adapters_revision": adapters.revision,
            "adapters_error": adapters.error,
            "adapters_held": adapters.held,
            "weights_origin": weight_sync.origin,
            "weights_id": weight_sync.applied_id,
            "weights_error": weight_sync.error or weight_sync.delay or self._engine.state.warning,
        }
        heartbeat_number = time.monotonic() // _HEARTBEAT_SECONDS
        if (heartbeat_number, fields) == self._reported:
            return
        with self._lock, self._database.write() as session:
            if self._has_left:
                return
            self._avoid_name_clash(session)
            now = database_time(session)
            row = NodeRow(
                id=self._name,
                start_id=self._start_id,
                in_fleet=self._config.is_in_fleet,
                started_at=self._config.started_at,
                seen_at=now,
                clock_offset=round(time.time() - now, 2),
                **fields,
            )
            session.merge(row)
        self._reported = heartbeat_number, fields

    def leave(self) -> None:
        """Removes this appliance's row and its budget reservations, at a clean shutdown."""
        with self._lock, self._database.write() as session:
            self._has_left = True
            for table in NodeRow, HoldRow:
                session.exec(sa.delete(table).filter_by(start_id=self._start_id))

    def prune(self) -> None:
        """Forgets the appliances that have been silent for a day, and their reservations."""
        with self._database.write() as session:
            session.exec(sa.delete(NodeRow).where(~seen_within(session, _FORGET_SECONDS)))
            has_node = sa.exists().where(col(NodeRow.start_id) == col(HoldRow.start_id))
            session.exec(sa.delete(HoldRow).where(~has_node))

    def page(self, paging: Paging) -> Page[NodeOut]:
        offset = paging.cursor or 0
        newest_first = col(NodeRow.started_at).desc()
        with self._database.read() as session:
            rows = session.exec(select(NodeRow).order_by(newest_first).offset(offset)).all()
            head = session.exec(select(RevisionRow)).one()
            now = database_time(session)
            choices = {choice.origin: choice for choice in session.exec(select(ChoiceRow))}
        nodes = [
            _out(row, head.revision, choices.get(row.weights_origin or ""), now)
            for row in rows[: paging.limit]
        ]
        next_cursor = str(offset + len(nodes)) if len(rows) > len(nodes) else None
        return Page(data=nodes, next_cursor=next_cursor)

    def _avoid_name_clash(self, session: Session) -> None:
        """Takes a longer name if another appliance has overwritten our row.

        Containers on two hosts may have the same name.
        """
        row = session.get(NodeRow, self._name) if self._reported else None
        if row and row.start_id != self._start_id:
            self._name = f"{self._config.node}+{self._start_id}"
            log.warning("Another appliance is named %s, so this is %s", row.id, self._name)


def _out(row: NodeRow, revision: int, choice: ChoiceRow | None, now: float) -> NodeOut:
    has_weights = row.weights_id == choice.version["id"] if choice else not row.weights_error
    fields = {
        "online": row.seen_at > now - ONLINE_SECONDS,
        "in_fleet": bool(row.in_fleet),
        "keys_current": row.keys_revision == revision,
        "adapters_current": row.adapters_revision == revision and not row.adapters_error,
        "desired_weight_version": choice.version["label"] if choice else None,
        "weights_current": has_weights,
    }
    return NodeOut.model_validate(row.model_dump() | fields)
