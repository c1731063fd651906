"""Builds admin's services, and hands them to the routes as the `Admin` dependency."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

from fastapi import Depends, Request
from prometheus_client import Metric

from admin.adapters.publisher import CatalogPublisher
from admin.adapters.service import Adapters
from admin.alerts.service import Alerts
from admin.alerts.webhooks import Webhooks
from admin.aliases.service import Aliases
from admin.audit.service import AuditLog
from admin.batches.claims import Claims
from admin.batches.runner import BatchRunner
from admin.batches.service import Batches
from admin.db.database import Database
from admin.fields import Text
from admin.files.service import Files
from admin.flushes.service import Flushes
from admin.groups.service import Groups
from admin.keys.changes import KeyChanges
from admin.keys.publisher import KeyPublisher
from admin.keys.service import Keys
from admin.models.deployments import Deployments
from admin.models.served import ServedModel, ServedModels
from admin.models.service import Models
from admin.models.sleep import ModelSleep
from admin.models.store import ModelStore
from admin.nodes.service import Nodes
from admin.people.roles import Roles
from admin.people.service import People
from admin.profiles.service import Profiles
from admin.requests.service import Requests
from admin.responses.service import Responses
from admin.sign_in.sessions import Sessions
from admin.tenants.names import TenantNames
from admin.tenants.service import Tenants
from admin.usage.budgets import Budgets
from admin.usage.service import UsageReports
from admin.workers.background import BackgroundTasks
from admin.workers.ingest import Ingester
from appliance.access.journal import Journal
from appliance.access.keys import KeyRing
from appliance.access.response_spool import ResponseSpool
from appliance.config.admin import AdminConfig, OidcConfig
from appliance.config.paths import Paths
from appliance.config.telemetry import TelemetryConfig
from appliance.launch.channel import ToSupervisor
from appliance.telemetry.exposition import Exposition, gauge
from appliance.web.bodies import ParsedRequest
from appliance.web.errors import ApiError, invalid

if TYPE_CHECKING:
    from admin.sign_in.provider import Provider


class Services:
    """Every service of the admin process, wired to one database and to the models' engines."""

    def __init__(
        self,
        config: AdminConfig,
        paths: Paths,
        telemetry: TelemetryConfig,
        send_to_supervisor: Callable[[ToSupervisor], None],
    ) -> None:
        in_fleet = config.is_in_fleet
        start_id = paths.start_id
        database = Database(config.database_url)
        ingester = Ingester(database, paths.data.journal)
        self.config = config
        self.database = database
        self.ingester = ingester
        self.key_ring = KeyRing(paths.keys)
        self.journal = Journal(paths.data.journal)  # For refusals, which need no database then.
        self.key_publisher = KeyPublisher(database, paths.keys, config.local_keys)
        self.key_changes = KeyChanges(database, self.key_publisher, ingester)
        self.budgets = Budgets(database, ingester, paths, in_fleet)
        self.keys = Keys(database, self.key_publisher, ingester, self.budgets)
        self.roles = Roles(config.oidc)
        self.tenants = Tenants(database, self.key_changes, ingester, self.budgets, self.roles)
        self.people = People(database, self.key_changes, self.roles)
        self.provider = _new_provider(config.oidc) if config.oidc else None
        self.sessions = Sessions(self.key_changes, self.roles)
        self.tenant_names = TenantNames(database, self.key_publisher, ingester)
        self.usage = UsageReports(database, ingester, config.currency)
        self.alerts = Alerts(database, self.budgets)
        self.webhooks = Webhooks(database, config.currency)
        self.audit = AuditLog(database, ingester)
        self.deployments = Deployments(send_to_supervisor)
        self.served = served = ServedModels(
            config,
            paths,
            telemetry,
            database=database,
            journal=self.journal,
            deployments=self.deployments,
        )
        self.engine = engine = served.default.engine
        self.catalog = CatalogPublisher(database, served, paths.catalog, config)
        self.model_store = ModelStore(database, config)
        self.models = Models(
            self.model_store,
            served,
            self.catalog,
            journal=self.journal,
            config=config,
            data=paths.data,
        )
        self.model_sleep = ModelSleep(self.models, served, self.journal)
        self.adapters = Adapters(database, self.catalog, served, config.imports)
        self.aliases = Aliases(database, self.catalog, config)
        self.groups = Groups(database, engine, self.journal, config)
        self.adapter_imports = BackgroundTasks(self.journal)
        self.group_joins = BackgroundTasks(self.journal)
        self.flushes = Flushes(database, served, self.tenant_names, config.node)
        self.profiles = Profiles(
            database, served, paths.data.profiles, config.node, config.max_profiles
        )
        spool = ResponseSpool(paths.data.responses)
        self.responses = Responses(database, spool, config.response_seconds)
        self.files = Files(database, paths.data.files, config.tenant_file_bytes)
        self.batches = Batches(database, self.files, config.served_name)
        claims = Claims(
            database, self.files, self.key_publisher, self.deployments, config, start_id
        )
        self.batch_runner = BatchRunner(
            self.batches, claims, self.budgets, engine, paths.frontend_socket
        )
        self.nodes = Nodes(database, self.catalog, served.default, config, start_id)
        self.requests = Requests(served, self.journal)
        self.exposition = Exposition(
            paths.metrics,
            lambda: [(model.telemetry, model.engine) for model in served.current()],
            self._gauges,
        )

    def _gauges(self) -> Iterator[Metric]:
        yield from self.alerts.gauges()
        yield gauge("appliance_adapters", "Registered adapters.", len(self.catalog.listings))
        yield gauge(
            "appliance_database_up", "1 while the database answers.", self.nodes.database_is_up
        )
        yield gauge(
            "appliance_weights_behind",
            "1 while this appliance cannot serve its fleet's weight version.",
            any(model.weight_sync.error for model in self.served.current()),
        )
        yield gauge(
            "appliance_journal_lag_seconds",
            "Time since the journal was last fully ingested.",
            self.ingester.lag,
        )


def _new_provider(config: OidcConfig) -> "Provider":
    from admin.sign_in.provider import Provider  # Authlib would slow every start.

    return Provider(config)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Admin = Annotated[Services, Depends(_services)]


async def _named_model(request: Request, admin: Admin, model: Text | None = None) -> ServedModel:
    body = await request.json() if isinstance(request, ParsedRequest) else None
    in_body = body.get("model") if isinstance(body, dict) else None
    if model and in_body not in (None, model):
        raise invalid("model", "the query and the body differ: give it once")
    served = admin.served.named(model or (None if in_body is None else str(in_body)))
    if request.method != "GET":
        await admin.model_sleep.load(served.name)
    status = admin.deployments.status_of(admin.deployments.id_of(served.name))
    if status and status.state == "unloaded" and request.method == "GET":
        raise ApiError(409, f"the model {status.name!r} is unloaded: wake it first", "model")
    request.state.model = served
    return served


# The model in a call's query or body. With none, it is the default.
NamedModel = Annotated[ServedModel, Depends(_named_model)]
