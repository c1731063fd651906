"""The data port's application."""

import time
from pathlib import Path

from fastapi.middleware.cors import CORSMiddleware

from appliance.access.adapters import AdapterCatalog
from appliance.access.journal import Journal
from appliance.access.keys import KeyRing
from appliance.access.quotas import QuotaTable
from appliance.access.response_spool import ResponseSpool
from appliance.config.frontend import FrontendConfig
from appliance.config.paths import Paths
from appliance.config.telemetry import TelemetryConfig
from appliance.frontend.admin_proxy import AdminProxy
from appliance.frontend.api.anthropic import routes as anthropic
from appliance.frontend.api.openai import chat, completions, files_and_batches
from appliance.frontend.api.openai import models as cards
from appliance.frontend.api.pooling import routes as pooling
from appliance.frontend.api.pooling.jobs import PoolingJobs
from appliance.frontend.api.responses import routes as responses
from appliance.frontend.api.responses.background import BackgroundRuns
from appliance.frontend.api.responses.store import ResponseStore
from appliance.frontend.api.sglang import (
    adapters,
    clouds,
    control,
    experts,
    generate,
    info,
    loads,
    parsing,
    pause,
    score,
    sessions,
    tokenize,
    weights,
)
from appliance.frontend.context import FrontendContext
from appliance.frontend.generation.grammar_client import GrammarClient
from appliance.frontend.generation.metering import Meter
from appliance.frontend.generation.observer import GenerationObserver
from appliance.frontend.generation.occupancy import Occupancy
from appliance.frontend.generation.service import GenerationService
from appliance.frontend.inputs.body_reader import BodyReader
from appliance.frontend.inputs.call_limits import CallLimits
from appliance.frontend.inputs.job_builder import JobBuilder
from appliance.frontend.inputs.media.loader import MediaLoader
from appliance.frontend.inputs.replica_routing import JobRouter
from appliance.frontend.inputs.seeds import Seeds
from appliance.frontend.inputs.sessions import Sessions
from appliance.frontend.inputs.thread_pools import PreprocessingPool
from appliance.frontend.log_settings import LogSettings
from appliance.frontend.model_selection import ModelSelector
from appliance.telemetry.exposition import Exposition
from appliance.web.app import GuardedApp
from appliance.web.auth import Authenticator
from appliance.web.barrier import BarrierClient
from appliance.web.errors import ApiError
from appliance.web.peers import Peers

_INFERENCE = (
    generate,
    chat,
    completions,
    responses,
    anthropic,
    score,
    pooling,
    sessions,
    tokenize,
    parsing,
)
_ROUTES = (
    *_INFERENCE,
    files_and_batches,
    cards,
    info,
    control,
    adapters,
    weights,
    pause,
    loads,
    experts,
)


def build_frontend(
    config: FrontendConfig, paths: Paths, telemetry: TelemetryConfig, number: int
) -> FrontendContext:
    peers = Peers(paths, number, config.num_frontends)
    jobs = JobBuilder(config, Seeds(paths.seeds, config.requests.random_seed))
    engine = BarrierClient(config.watchdog_seconds, config.routing, peers)
    vocabulary = jobs.encoder("text").vocabulary if config.text else None
    keys, journal = KeyRing(paths.keys), Journal(paths.data.journal, Path(paths.runtime_dir))
    observer = GenerationObserver(
        telemetry, vocabulary, config.log_requests, config.log_requests_level
    )
    service = GenerationService(
        engine,
        keys,
        Meter(QuotaTable(paths.quotas), journal),
        GrammarClient(
            engine, paths.vocabulary, lambda: jobs.prompter("text").formats.grammar_vocabulary()
        ),
        vocabulary,
        config.max_queued,
        observer,
        Occupancy(paths.holdings, number, config.num_frontends),
        peers,
    )
    models = ModelSelector(config.requests, AdapterCatalog(paths.adapters))
    exposition = Exposition(paths.metrics, telemetry, service.engine)
    proxy = AdminProxy(paths.admin_socket)
    calls = CallLimits(QuotaTable(paths.quotas.with_suffix(".calls")))
    preprocessing = PreprocessingPool()
    return FrontendContext(
        config,
        models,
        calls,
        BodyReader(preprocessing, calls, config.http.max_body_bytes),
        preprocessing,
        jobs,
        MediaLoader(config),
        PoolingJobs(config, jobs),
        service,
        JobRouter(config, engine),
        peers,
        Sessions(peers),
        BackgroundRuns(peers),
        ResponseStore(proxy, ResponseSpool(paths.data.responses), config.tenant_response_bytes),
        keys,
        journal,
        observer,
        LogSettings(paths.logging, observer, peers),
        exposition,
        proxy,
        paths.data.weights,
        int(time.time()),
    )


def create_app(frontend: FrontendContext) -> GuardedApp:
    http = frontend.config.http
    app = GuardedApp(
        "Appliance",
        [*(module.router for module in _ROUTES), clouds.router_for(http.vertex_path)],
        Authenticator(
            "data",
            frontend.keys,
            frontend.journal,
            http.max_body_bytes,
            http.trusted_networks,
            http.no_auth,
            http.open_inference,
        ),
        _error_body,
    )
    app.state.frontend = frontend
    app.state.body_reader = frontend.body_reader
    if http.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in http.allowed_origins],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


def _error_body(path: str, error: ApiError) -> object:
    return (
        anthropic.error_body(error)
        if path.startswith(anthropic.PREFIX)
        else error.body_with_sglang_keys()
    )
