"""Builds admin's services, and hands them to the routes as the `Admin` dependency."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Depends, Request
from prometheus_client import Metric

from admin.adapters.publisher import AdapterPublisher
from admin.adapters.service import Adapters
from admin.adapters.store import AdapterStore
from admin.aliases.service import Aliases
from admin.audit.service import AuditLog
from admin.batches.claims import Claims
from admin.batches.runner import BatchRunner
from admin.batches.service import Batches
from admin.db.database import Database
from admin.files.service import Files
from admin.flushes.service import Flushes
from admin.groups.service import Groups
from admin.keys.publisher import KeyPublisher
from admin.keys.service import Keys
from admin.nodes.service import Nodes
from admin.profiles.service import Profiles
from admin.requests.service import Requests
from admin.responses.service import Responses
from admin.tenants.service import Tenants
from admin.usage.budgets import Budgets
from admin.usage.service import UsageReports
from admin.weights.service import WeightVersions
from admin.weights.sync import WeightSync
from admin.workers.background import BackgroundTasks
from admin.workers.ingest import Ingester
from appliance.access.journal import Journal
from appliance.access.keys import KeyRing
from appliance.access.response_spool import ResponseSpool
from appliance.config.admin import AdminConfig
from appliance.config.paths import Paths
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.replica_router import ReplicaRouting
from appliance.telemetry.exposition import Exposition, gauge
from appliance.web.barrier import BarrierClient
from appliance.web.peers import Peers


class Services:
    """Every service of the admin process, wired to one database and one engine client."""

    def __init__(self, config: AdminConfig, paths: Paths, telemetry: TelemetryConfig) -> None:
        in_fleet = config.is_in_fleet
        start_id = paths.start_id
        database = Database(config.database_url)
        peers = Peers(paths, -1, config.num_frontends)  # Admin is none of the frontends.
        engine = BarrierClient(config.watchdog_seconds, ReplicaRouting(), peers)
        ingester = Ingester(database, paths.data.journal)
        self.config = config
        self.database = database
        self.engine = engine
        self.ingester = ingester
        self.key_ring = KeyRing(paths.keys)
        self.journal = Journal(paths.data.journal)  # For refusals, which need no database then.
        self.key_publisher = KeyPublisher(database, paths.keys, config.local_keys)
        self.keys = Keys(database, self.key_publisher, ingester)
        self.tenants = Tenants(database, self.key_publisher, ingester)
        self.usage = UsageReports(database, ingester)
        self.budgets = Budgets(database, ingester, paths, in_fleet)
        self.audit = AuditLog(database, ingester)
        store = AdapterStore(paths.data.adapters, config.imports, start_id if in_fleet else "")
        self.adapter_publisher = AdapterPublisher(database, engine, store, paths.adapters, in_fleet)
        self.adapters = Adapters(database, self.adapter_publisher, store, config.imports)
        self.aliases = Aliases(database, self.adapter_publisher, config)
        self.groups = Groups(database, engine, self.journal, config)
        self.weights = WeightVersions(database, engine, self.journal, config.imports, in_fleet)
        self.weight_sync = WeightSync(database, engine, self.weights, self.journal, config)
        self.adapter_imports = BackgroundTasks(self.journal)
        self.group_joins = BackgroundTasks(self.journal)
        self.weight_loads = BackgroundTasks(self.journal)
        self.flushes = Flushes(database, engine, self.tenants, config.node)
        self.profiles = Profiles(
            database, engine, paths.data.profiles, config.node, config.max_profiles
        )
        spool = ResponseSpool(paths.data.responses)
        self.responses = Responses(database, spool, config.response_seconds)
        self.files = Files(database, paths.data.files, config.tenant_file_bytes)
        self.batches = Batches(database, self.files, config.served_name)
        claims = Claims(database, self.files, self.key_publisher, config, start_id)
        self.batch_runner = BatchRunner(
            self.batches, claims, self.budgets, engine, paths.frontend_socket
        )
        self.nodes = Nodes(database, self.adapter_publisher, self.weight_sync, config, start_id)
        self.requests = Requests(peers, self.journal)
        self.exposition = Exposition(paths.metrics, telemetry, engine, self._gauges)

    def _gauges(self) -> Iterator[Metric]:
        yield gauge(
            "appliance_adapters", "Registered adapters.", len(self.adapter_publisher.listings)
        )
        yield gauge(
            "appliance_database_up", "1 while the database answers.", self.nodes.database_is_up
        )
        yield gauge(
            "appliance_weights_behind",
            "1 while this appliance cannot serve its fleet's weight version.",
            bool(self.weight_sync.error),
        )
        yield gauge(
            "appliance_journal_lag_seconds",
            "Time since the journal was last fully ingested.",
            self.ingester.lag,
        )


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Admin = Annotated[Services, Depends(_services)]
