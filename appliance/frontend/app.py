"""Builds a frontend's services, and the data port's application over them."""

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
from appliance.frontend.api.openai import chat, completions, files_and_batches, models
from appliance.frontend.api.pooling import reranking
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
from appliance.frontend.generation.admission import AdmissionControl
from appliance.frontend.generation.grammar_client import GrammarClient
from appliance.frontend.generation.metering import Meter
from appliance.frontend.generation.observer import GenerationObserver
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
from appliance.telemetry.exposition import Exposition
from appliance.web.app import GuardedApp
from appliance.web.auth import Authenticator
from appliance.web.barrier import BarrierClient
from appliance.web.errors import ApiError
from appliance.web.peers import Peers

_ROUTE_MODULES = (
    *(generate, chat, completions, responses, anthropic, score, pooling),  # The busiest first.
    *(reranking, sessions, tokenize, parsing, files_and_batches, models, info),
    *(control, adapters, weights, pause, loads, experts),
)


def build_frontend(
    config: FrontendConfig, paths: Paths, telemetry: TelemetryConfig, number: int
) -> FrontendContext:
    """The services of the frontend with that number, not yet running."""
    peers = Peers(paths, number, config.num_frontends)
    prompts = PromptProcessor(config)
    vocabulary = prompts.encoder("text").vocabulary if config.text else None
    engine = BarrierClient(config.watchdog_seconds, config.routing, peers)
    keys = KeyRing(paths.keys)
    journal = Journal(paths.data.journal, Path(paths.runtime_dir))
    observer = GenerationObserver(
        telemetry, vocabulary, config.log_requests, config.log_requests_level
    )
    occupancy = Occupancy(paths.occupancy, number, config.num_frontends)
    service = GenerationService(
        engine=engine,
        keys=keys,
        admission=AdmissionControl(engine, occupancy, config.max_queued),
        meter=Meter(QuotaTable(paths.quotas), journal),
        grammars=GrammarClient(
            engine, paths.vocabulary, lambda: prompts.formats("text").grammar_vocabulary()
        ),
        vocabulary=vocabulary,
        observer=observer,
        peers=peers,
    )
    admin = AdminProxy(paths.admin_socket)
    call_limits = CallLimits(QuotaTable(paths.quotas.with_suffix(".calls")))
    preprocessing = PreprocessingPool()
    spool = ResponseSpool(paths.data.responses)
    return FrontendContext(
        config=config,
        models=ModelSelector(config.requests, AdapterCatalog(paths.adapters)),
        call_limits=call_limits,
        body_reader=BodyReader(preprocessing, call_limits, config.http.max_body_bytes),
        preprocessing=preprocessing,
        prompts=prompts,
        jobs=JobBuilder(config, prompts, Seeds(paths.seeds, config.requests.random_seed)),
        media=MediaLoader(config),
        pooling=PoolingJobs(config, prompts),
        service=service,
        job_router=JobRouter(config, engine),
        peers=peers,
        sessions=Sessions(peers),
        background_runs=BackgroundRuns(peers),
        responses=ResponseStore(admin, spool, config.tenant_response_bytes),
        keys=keys,
        journal=journal,
        observer=observer,
        log_settings=LogSettings(paths.logging, observer, peers),
        exposition=Exposition(paths.metrics, telemetry, engine),
        admin=admin,
        incoming_tensors_dir=paths.data.weights,
        started_at=int(time.time()),
    )


def create_app(frontend: FrontendContext) -> GuardedApp:
    """The data port's application, with the routes of every API."""
    http = frontend.config.http
    routers = [module.router for module in _ROUTE_MODULES]
    routers.append(clouds.router_for(http.vertex_path))
    authenticator = Authenticator(
        port="data",
        keys=frontend.keys,
        journal=frontend.journal,
        max_body_bytes=http.max_body_bytes,
        trusted_networks=http.trusted_networks,
        no_auth=http.no_auth,
        is_inference_open=http.open_inference,
    )
    app = GuardedApp("Appliance", routers, authenticator, _error_body)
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
    if path.startswith(anthropic.PREFIX):
        return anthropic.error_body(error)
    return error.body_with_sglang_keys()
