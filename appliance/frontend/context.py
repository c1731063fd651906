"""The parts of a frontend that its routes work with."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request

from appliance.access.journal import Journal
from appliance.access.keys import KeyRing
from appliance.config.frontend import FrontendConfig
from appliance.frontend.admin_proxy import AdminProxy
from appliance.frontend.api.pooling.jobs import PoolingJobs
from appliance.frontend.api.responses.background import BackgroundRuns
from appliance.frontend.api.responses.store import ResponseStore
from appliance.frontend.generation.service import GenerationService
from appliance.frontend.inputs.body_reader import BodyReader
from appliance.frontend.inputs.call_limits import CallLimits
from appliance.frontend.inputs.job_builder import JobBuilder
from appliance.frontend.inputs.media.loader import MediaLoader
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.frontend.inputs.replica_routing import JobRouter
from appliance.frontend.inputs.sessions import Sessions
from appliance.frontend.inputs.thread_pools import PreprocessingPool
from appliance.frontend.log_settings import LogSettings
from appliance.frontend.model_selection import ModelSelector
from appliance.frontend.served_models import ServedModels
from appliance.telemetry.exposition import Exposition
from appliance.web.bodies import ParsedRequest
from appliance.web.peers import Peers
from appliance.web.routing import caller_of


@dataclass(frozen=True, slots=True, kw_only=True)
class FrontendContext:
    """A frontend's services for one model. A route gets them through a `Frontend` parameter."""

    config: FrontendConfig
    models: ModelSelector
    prompts: PromptProcessor
    jobs: JobBuilder
    media: MediaLoader
    pooling: PoolingJobs
    service: GenerationService
    job_router: JobRouter
    peers: Peers
    sessions: Sessions
    started_at: int

    # All models share these:
    served_models: ServedModels
    call_limits: CallLimits
    body_reader: BodyReader
    preprocessing: PreprocessingPool
    background_runs: BackgroundRuns
    responses: ResponseStore
    keys: KeyRing
    journal: Journal
    log_settings: LogSettings
    exposition: Exposition
    admin: AdminProxy
    incoming_tensors_dir: Path  # Where a request's tensors wait for the engine.


async def _context(request: Request) -> FrontendContext:
    context: FrontendContext = request.app.state.frontend
    return context


async def _named_context(request: Request) -> AsyncIterator[FrontendContext]:
    default: FrontendContext = request.app.state.frontend
    body = await request.json() if isinstance(request, ParsedRequest) else request.query_params
    name = body.get("model") if isinstance(body, Mapping) else getattr(body, "model", None)
    name = name if isinstance(name, str) else ""
    if default.served_models.is_plain(name):
        yield default
    else:
        async with default.served_models.serving(caller_of(request), name) as context:
            yield context


Frontend = Annotated[FrontendContext, Depends(_context)]  # The default model's.
# That of the model in a call's body, or with no body in its query. If none has it, the default's.
NamedFrontend = Annotated[FrontendContext, Depends(_named_context)]
