"""Builds a frontend's services: those that all models share, and each model's own."""

import asyncio
import time
from pathlib import Path

import msgspec

from appliance.access.calls import CallTable
from appliance.access.catalog import Catalog
from appliance.access.journal import Journal
from appliance.access.keys import KeyRing
from appliance.access.quotas import QuotaTable
from appliance.access.response_spool import ResponseSpool
from appliance.config.deployments import ModelConfigs
from appliance.config.frontend import FrontendConfig
from appliance.config.paths import Paths
from appliance.config.telemetry import TelemetryConfig
from appliance.frontend.admin_proxy import AdminProxy
from appliance.frontend.api.pooling.jobs import PoolingJobs
from appliance.frontend.api.responses.background import BackgroundRuns
from appliance.frontend.api.responses.store import ResponseStore
from appliance.frontend.context import FrontendContext
from appliance.frontend.generation.admission import AdmissionControl
from appliance.frontend.generation.grammar_client import GrammarClient
from appliance.frontend.generation.metering import Meter
from appliance.frontend.generation.observer import GenerationObserver, RequestLogging
from appliance.frontend.generation.occupancy import Occupancy
from appliance.frontend.generation.service import GenerationService
from appliance.frontend.inputs.body_reader import BodyReader
from appliance.frontend.inputs.call_limits import CallLimits
from appliance.frontend.inputs.job_builder import JobBuilder
from appliance.frontend.inputs.media.loader import MediaLoader
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.frontend.inputs.replica_routing import JobRouter
from appliance.frontend.inputs.seeds import Seeds
from appliance.frontend.inputs.sessions import Sessions
from appliance.frontend.inputs.thread_pools import PreprocessingPool
from appliance.frontend.log_settings import LogSettings
from appliance.frontend.model_selection import ModelSelector
from appliance.frontend.served_models import ServedModel, ServedModels
from appliance.protocol.supervisor_status import DEFAULT_MODEL
from appliance.telemetry.exposition import Exposition
from appliance.telemetry.metrics import RequestMetrics, TenantMetrics
from appliance.web.barrier import BarrierClient
from appliance.web.peers import Peers


class FrontendBuilder:
    """The services of the frontend with one number. None of them runs yet."""

    def __init__(
        self, config: FrontendConfig, paths: Paths, telemetry: TelemetryConfig, number: int
    ) -> None:
        """Builds the shared services, and the default model's."""
        self.models = ServedModels()
        self._paths = paths
        self._peers = peers = Peers(paths, number, config.num_frontends)
        self._selector = ModelSelector(config.requests, Catalog(paths.catalog))
        self._keys = KeyRing(paths.keys)
        self._journal = Journal(paths.data.journal, Path(paths.runtime_dir))
        self._meter = Meter(QuotaTable(paths.quotas), self._journal, self._keys)
        self._admin = AdminProxy(paths.admin_socket)
        self._call_limits = CallLimits(CallTable(paths.quotas.with_suffix(".calls")))
        self._preprocessing = PreprocessingPool()
        self._body_reader = BodyReader(
            self._preprocessing, self._call_limits, config.http.max_body_bytes
        )
        spool = ResponseSpool(paths.data.responses)
        self._responses = ResponseStore(self._admin, spool, config.tenant_response_bytes)
        self._background_runs = BackgroundRuns(peers)
        self._request_logging = RequestLogging(config.log_requests, config.log_requests_level)
        self._log_settings = LogSettings(paths.logging, self._request_logging, peers)
        self._exposition = Exposition(paths.metrics, self.models.engines)
        # A process can keep only one copy of each series, so these outlast their models.
        self._tenant_metrics = TenantMetrics()
        self._request_metrics: dict[str, RequestMetrics] = {}
        self.models.by_deployment[DEFAULT_MODEL] = self._build(
            DEFAULT_MODEL, config, telemetry, PromptProcessor(config), MediaLoader(config)
        )

    async def open_model(self, deployment: str) -> ServedModel:
        """Builds an added model's services. Its files are read in a thread."""
        data = self._paths.of_model(deployment).model_configs.read_bytes()
        configs = msgspec.msgpack.decode(data, type=ModelConfigs)
        prompts = await asyncio.to_thread(PromptProcessor, configs.frontend)
        media = await asyncio.to_thread(MediaLoader, configs.frontend)
        return self._build(deployment, configs.frontend, configs.telemetry, prompts, media)

    def _build(
        self,
        deployment: str,
        config: FrontendConfig,
        telemetry: TelemetryConfig,
        prompts: PromptProcessor,
        media: MediaLoader,
    ) -> ServedModel:
        paths = self._paths.of_model(deployment)
        peers = self._peers.of_model(deployment)
        vocabulary = prompts.encoder("text").vocabulary if config.text else None
        engine = BarrierClient(config.watchdog_seconds, config.routing, peers)
        name = telemetry.model_name
        if name not in self._request_metrics:
            self._request_metrics[name] = RequestMetrics(name, self._tenant_metrics)
        occupancy = Occupancy(paths.occupancy, peers.number, peers.num_frontends)
        service = GenerationService(
            engine=engine,
            keys=self._keys,
            admission=AdmissionControl(engine, occupancy, config.max_queued),
            meter=self._meter,
            grammars=GrammarClient(
                engine, paths.vocabulary, lambda: prompts.formats("text").grammar_vocabulary()
            ),
            vocabulary=vocabulary,
            observer=GenerationObserver(
                telemetry, vocabulary, self._request_metrics[name], self._request_logging
            ),
            peers=peers,
        )
        context = FrontendContext(
            config=config,
            models=self._selector,
            prompts=prompts,
            jobs=JobBuilder(config, prompts, Seeds(paths.seeds, config.requests.random_seed)),
            media=media,
            pooling=PoolingJobs(config, prompts),
            service=service,
            job_router=JobRouter(config, engine),
            peers=peers,
            sessions=Sessions(peers),
            started_at=int(time.time()),
            served_models=self.models,
            call_limits=self._call_limits,
            body_reader=self._body_reader,
            preprocessing=self._preprocessing,
            background_runs=self._background_runs,
            responses=self._responses,
            keys=self._keys,
            journal=self._journal,
            log_settings=self._log_settings,
            exposition=self._exposition,
            admin=self._admin,
            incoming_tensors_dir=self._paths.data.weights,
        )
        return ServedModel(context, telemetry)
