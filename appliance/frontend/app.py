"""The data port's application."""

import time
from pathlib import Path

from fastapi.middleware.cors import CORSMiddleware

from appliance.access.adapters import AdapterCatalog
from appliance.access.journal import Journal
from appliance.access.keys import KeyRing
from appliance.access.quotas import QuotaTable
from appliance.access.response_spool import ResponseSpool
from appliance.config.front import FrontConfig
from appliance.config.places import Places
from appliance.config.telemetry import TelemetryConfig
from appliance.frontend.anthropic import routes as anthropic
from appliance.frontend.call_limits import CallLimits
from appliance.frontend.constraints.client import GrammarClient
from appliance.frontend.context import FrontContext
from appliance.frontend.holdings import Holdings
from appliance.frontend.intake import Intake
from appliance.frontend.jobs import JobBuilder
from appliance.frontend.log_settings import LogSettings
from appliance.frontend.media.loader import MediaLoader
from appliance.frontend.metering import Meter
from appliance.frontend.native import (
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
from appliance.frontend.observer import Observer
from appliance.frontend.openai import chat, completions, stored
from appliance.frontend.openai import models as cards
from appliance.frontend.placement import Placer
from appliance.frontend.pooling import routes as pooling
from appliance.frontend.pooling.jobs import PoolingJobs
from appliance.frontend.relay import AdminRelay
from appliance.frontend.responses import routes as responses
from appliance.frontend.responses.background import Runs
from appliance.frontend.responses.store import ResponseStore
from appliance.frontend.seeds import Seeds
from appliance.frontend.served import ServedModels
from appliance.frontend.service import GenerationService
from appliance.frontend.sessions import Sessions
from appliance.frontend.turns import Preparation
from appliance.telemetry.exposition import Exposition
from appliance.web.app import GuardedApp
from appliance.web.barrier import BarrierClient
from appliance.web.errors import ApiError
from appliance.web.gate import Gate
from appliance.web.peers import Peers

_INFERENCE = generate, chat, completions, responses, anthropic, score, pooling, sessions, text
_ROUTES = *_INFERENCE, stored, cards, info, control, adapters, weights, pause, loads, experts


def build_front(
    config: FrontConfig, places: Places, telemetry: TelemetryConfig, number: int
) -> FrontContext:
    peers = Peers(places, number, config.fronts)
    jobs = JobBuilder(config, Seeds(places.seeds, config.requests.random_seed))
    engine = BarrierClient(config.watchdog_seconds, config.routing, peers)
    vocabulary = jobs.encoder("text").vocabulary if config.text else None
    keys, journal = KeyRing(places.keys), Journal(places.data.journal, Path(places.links_dir))
    observer = Observer(telemetry, vocabulary, config.log_requests, config.log_requests_level)
    service = GenerationService(
        engine,
        keys,
        Meter(QuotaTable(places.quotas), journal),
        GrammarClient(engine, places.vocabulary, lambda: jobs.prompter("text").dialect.spellings()),
        vocabulary,
        config.max_queued,
        observer,
        Holdings(places.holdings, number, config.fronts),
        peers,
    )
    models = ServedModels(config.requests, AdapterCatalog(places.adapters))
    exposition = Exposition(places.metrics, telemetry, service.engine)
    relay = AdminRelay(places.admin_socket)
    calls = CallLimits(QuotaTable(places.quotas.with_suffix(".calls")))
    preparation = Preparation()
    return FrontContext(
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
        ResponseStore(relay, ResponseSpool(places.data.responses), config.tenant_response_bytes),
        keys,
        journal,
        observer,
        LogSettings(places.logging, observer, peers),
        exposition,
        relay,
        places.data.weights,
        int(time.time()),
    )


def create_app(front: FrontContext) -> GuardedApp:
    http = front.config.http
    app = GuardedApp(
        "Appliance",
        [*(module.router for module in _ROUTES), clouds.router_for(http.vertex_path)],
        Gate(
            "data",
            front.keys,
            front.journal,
            http.max_body_bytes,
            http.trusted_networks,
            http.no_auth,
            http.open_inference,
        ),
        _error_body,
    )
    app.state.front = front
    app.state.intake = front.intake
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
