"""The services that each model has for itself in admin: its engine client, weights and adapters."""

import asyncio
from dataclasses import dataclass

import msgspec

from admin.adapters.store import AdapterStore
from admin.db.database import Database
from admin.models.deployments import Deployments
from admin.weights.service import WeightVersions
from admin.weights.sync import WeightSync
from admin.workers.background import BackgroundTasks, repeat
from appliance.access.journal import Journal
from appliance.config.admin import AdminConfig, ImportConfig
from appliance.config.deployments import ModelConfigs
from appliance.config.paths import Paths
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.client import EngineClient
from appliance.protocol.replica_router import ReplicaRouting
from appliance.protocol.supervisor_status import DEFAULT_MODEL, SupervisorStatus
from appliance.web.barrier import BarrierClient
from appliance.web.errors import ApiError
from appliance.web.peers import Peers

_CONNECT_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """One deployment, from when its files have been read."""

    name: str  # As it is stored: the default model's is `default`.
    telemetry: TelemetryConfig
    peers: Peers
    engine: EngineClient
    adapter_store: AdapterStore
    weights: WeightVersions
    weight_sync: WeightSync
    weight_loads: BackgroundTasks


class ServedModels:
    """Follows the supervisor's deployments: opens each, and closes it when it has stopped."""

    def __init__(
        self,
        config: AdminConfig,
        paths: Paths,
        telemetry: TelemetryConfig,
        *,
        database: Database,
        journal: Journal,
        deployments: Deployments,
    ) -> None:
        self.deployments = deployments
        self._config = config
        self._paths = paths
        self._database = database
        self._journal = journal
        self._peers = Peers(paths, -1, config.num_frontends)  # Admin is none of the frontends.
        self.default = self._build(DEFAULT_MODEL, DEFAULT_MODEL, config.imports, telemetry)
        # It is replaced and never changed, since threads read it.
        self.by_deployment = {DEFAULT_MODEL: self.default}
        self._tasks: dict[str, list[asyncio.Task[None]]] = {}

    def stored_name(self, name: str | None) -> str:
        return DEFAULT_MODEL if name is None or name in self._config.imports.base_names else name

    def shown_name(self, name: str) -> str:
        return self._config.served_name if name == DEFAULT_MODEL else name

    def find(self, name: str) -> ServedModel | None:
        """The model with that stored name, if it is open here."""
        return self.by_deployment.get(self.deployments.id_of(name) or "")

    def named(self, name: str | None) -> ServedModel:
        """The model that a call's `model` names. With none, the default."""
        stored = self.stored_name(name)
        if model := self.find(stored):
            return model
        if self.deployments.id_of(stored):
            raise ApiError(503, f"the model {name!r} has not started", "model")
        message = (
            f"model: {name!r:.80} is not a model of this appliance: see `appliance models list`"
        )
        raise ApiError(400, message, "model", "model_not_found")

    def current(self) -> list[ServedModel]:
        """One for each name, though a model whose settings change has two for a while."""
        names = DEFAULT_MODEL, *self.deployments.stored
        return [model for name in names if (model := self.find(name))]

    async def until_connected(self, deployment: str) -> None:
        if model := self.by_deployment.get(deployment):
            await model.engine.wait_until_available(_CONNECT_SECONDS)

    def update_status(self, status: SupervisorStatus) -> None:
        opened = {DEFAULT_MODEL: self.default}
        for deployment, its in status.models.items():
            if its.is_described and (
                model := self.by_deployment.get(deployment) or self._open(deployment)
            ):
                opened[deployment] = model
        for deployment in self.by_deployment.keys() - opened.keys():
            for task in self._tasks.pop(deployment):
                task.cancel()
            self.by_deployment[deployment].engine.close()
        for deployment, model in opened.items():
            model.engine.update_status(status.of(deployment))
        self.by_deployment = opened
        self.deployments.supervisor_status = status

    def _open(self, deployment: str) -> ServedModel | None:
        try:
            data = self._paths.of_model(deployment).model_configs.read_bytes()
        except FileNotFoundError:  # It has stopped since.
            return None
        configs = msgspec.msgpack.decode(data, type=ModelConfigs)
        name = configs.telemetry.model_name
        model = self._build(deployment, name, configs.imports, configs.telemetry)

        async def reconcile_weights() -> None:
            if self.deployments.id_of(name) == deployment:  # One on trial leaves no history.
                await model.weights.reconcile()
                await model.weight_sync.reconcile()

        workers = model.engine.run(), repeat(reconcile_weights)
        self._tasks[deployment] = [asyncio.create_task(worker) for worker in workers]
        return model

    def _build(
        self, deployment: str, name: str, imports: ImportConfig, telemetry: TelemetryConfig
    ) -> ServedModel:
        config, database, journal = self._config, self._database, self._journal
        peers = self._peers.of_model(deployment)
        engine = BarrierClient(config.watchdog_seconds, ReplicaRouting(), peers)
        weights = WeightVersions(database, engine, journal, imports, config.is_in_fleet)
        owner = self._paths.start_id if config.is_in_fleet else ""
        return ServedModel(
            name=name,
            telemetry=telemetry,
            peers=peers,
            engine=engine,
            adapter_store=AdapterStore(self._paths.data.adapters, imports, owner),
            weights=weights,
            weight_sync=WeightSync(database, engine, weights, journal, config),
            weight_loads=BackgroundTasks(journal),
        )
