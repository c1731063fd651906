"""The parts of a frontend that its routes work with."""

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
from appliance.frontend.generation.observer import GenerationObserver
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
from appliance.telemetry.exposition import Exposition
from appliance.web.peers import Peers


@dataclass(frozen=True, slots=True, kw_only=True)
class FrontendContext:
    """One frontend's services. A route gets them through a `Frontend` parameter."""

    config: FrontendConfig
    models: ModelSelector
    call_limits: CallLimits
    body_reader: BodyReader
    preprocessing: PreprocessingPool
    prompts: PromptProcessor
    jobs: JobBuilder
    media: MediaLoader
    pooling: PoolingJobs
    service: GenerationService
    job_router: JobRouter
    peers: Peers
    sessions: Sessions
    background_runs: BackgroundRuns
    responses: ResponseStore
    keys: KeyRing
    journal: Journal
    observer: GenerationObserver
    log_settings: LogSettings
    exposition: Exposition
    admin: AdminProxy
    incoming_tensors_dir: Path  # Where a request's tensors wait for the engine.
    started_at: int


async def _context(request: Request) -> FrontendContext:
    context: FrontendContext = request.app.state.frontend
    return context


Frontend = Annotated[FrontendContext, Depends(_context)]
