"""The data port's application."""

from fastapi.middleware.cors import CORSMiddleware

from appliance.frontend.api import own_key
from appliance.frontend.api.anthropic import routes as anthropic
from appliance.frontend.api.openai import (
    chat,
    completions,
    files_and_batches,
    models,
    stored_completions,
)
from appliance.frontend.api.pooling import reranking
from appliance.frontend.api.pooling import routes as pooling
from appliance.frontend.api.responses import routes as responses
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
from appliance.web.app import GuardedApp
from appliance.web.auth import Authenticator
from appliance.web.errors import ApiError

_ROUTE_MODULES = (
    *(generate, chat, completions, responses, anthropic, score, pooling),  # The busiest first.
    *(reranking, sessions, tokenize, parsing, files_and_batches, stored_completions, models, info),
    *(control, adapters, weights, pause, loads, experts, own_key),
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
