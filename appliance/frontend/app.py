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
from appliance.frontend.admin_proxy import AdminRelay
from appliance.frontend.api.anthropic import routes as anthropic
from appliance.frontend.api.openai import chat, completions, stored
from appliance.frontend.api.openai import models as cards
from appliance.frontend.api.pooling import routes as pooling
from appliance.frontend.api.pooling.jobs import PoolingJobs
from appliance.frontend.api.responses import routes as responses
from appliance.frontend.api.responses.background import Runs
from appliance.frontend.api.responses.store import ResponseStore
from appliance.frontend.api.sglang import (
    adapters,
    clouds,
    control,
    experts,
    generate,
    info,
    loads,
    pause,
    score,
    sessions,
    text,
    weights,
)
from appliance.frontend.context import FrontendContext
from appliance.frontend.generation.holdings import Holdings
from appliance.frontend.generation.metering import Meter
from appliance.frontend.generation.observer import Observer
from appliance.frontend.generation.service import GenerationService
from appliance.frontend.inputs.call_limits import CallLimits
from appliance.frontend.inputs.constraints.client import GrammarClient
from appliance.frontend.inputs.intake import Intake
from appliance.frontend.inputs.jobs import JobBuilder
from appliance.frontend.inputs.media.loader import MediaLoader
from appliance.frontend.inputs.replica_routing import Placer
from appliance.frontend.inputs.seeds import Seeds
from appliance.frontend.inputs.sessions import Sessions
from appliance.frontend.inputs.turns import Preparation
from appliance.frontend.log_settings import LogSettings
from appliance.frontend.served import ServedModels
from appliance.telemetry.exposition import Exposition
from appliance.web.app import GuardedApp
from appliance.web.barrier import BarrierClient
from appliance.web.errors import ApiError
from appliance.web.gate import Gate
from appliance.web.peers import Peers

_INFERENCE = generate, chat, completions, responses, anthropic, score, pooling, sessions, text
_ROUTES = *_INFERENCE, stored, cards, info, control, adapters, weights, pause, loads, experts


def build_frontend(
    config: FrontendConfig, paths: Paths, telemetry: TelemetryConfig, number: int
) -> FrontendContext:
    peers = Peers(paths, number, config.num_frontends)
    jobs = JobBuilder(config, Seeds(paths.seeds, config.requests.random_seed))
    engine = BarrierClient(config.watchdog_seconds, config.routing, peers)
    vocabulary = jobs.encoder("text").vocabulary if config.text else None
    keys, journal = KeyRing(paths.keys), Journal(paths.data.journal, Path(paths.runtime_dir))
    observer = Observer(telemetry, vocabulary, config.log_requests, config.log_requests_level)
    service = GenerationService(
        engine,
        keys,
        Meter(QuotaTable(paths.quotas), journal),
        GrammarClient(engine, paths.vocabulary, lambda: jobs.prompter("text").dialect.spellings()),
        vocabulary,
        config.max_queued,
        observer,
        Holdings(paths.holdings, number, config.num_frontends),
        peers,
    )
    models = ServedModels(config.requests, AdapterCatalog(paths.adapters))
    exposition = Exposition(paths.metrics, telemetry, service.engine)
    relay = AdminRelay(paths.admin_socket)
    calls = CallLimits(QuotaTable(paths.quotas.with_suffix(".calls")))
    preparation = Preparation()
    return FrontendContext(
        config,
        models,
        calls,
        Intake(preparation, calls, config.http.max_body_bytes),
        preparation,
        jobs,
        MediaLoader(config),
        PoolingJobs(config, jobs),
        service,
        Placer(config, engine),
        peers,
        Sessions(peers),
        Runs(peers),
        ResponseStore(relay, ResponseSpool(paths.data.responses), config.tenant_response_bytes),
        keys,
        journal,
        observer,
        LogSettings(paths.logging, observer, peers),
        exposition,
        relay,
        paths.data.weights,
        int(time.time()),
    )


def create_app(frontend: FrontendContext) -> GuardedApp:
    http = frontend.config.http
    app = GuardedApp(
        "Appliance",
        [*(module.router for module in _ROUTES), clouds.router_for(http.vertex_path)],
        Gate(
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
    app.state.intake = frontend.intake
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
        anthropic.error_body(error) if path.startswith(anthropic.PREFIX) else error.body_for_both()
    )
