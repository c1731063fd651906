"""What the routes of a front work with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request

from appliance.access.journal import Journal
from appliance.access.keys import KeyRing
from appliance.config.frontend import FrontendConfig
from appliance.frontend.admin_proxy import AdminRelay
from appliance.frontend.api.pooling.jobs import PoolingJobs
from appliance.frontend.api.responses.background import Runs
from appliance.frontend.api.responses.store import ResponseStore
from appliance.frontend.generation.observer import Observer
from appliance.frontend.generation.service import GenerationService
from appliance.frontend.inputs.call_limits import CallLimits
from appliance.frontend.inputs.intake import Intake
from appliance.frontend.inputs.jobs import JobBuilder
from appliance.frontend.inputs.media.loader import MediaLoader
from appliance.frontend.inputs.replica_routing import Placer
from appliance.frontend.inputs.sessions import Sessions
from appliance.frontend.inputs.turns import Preparation
from appliance.frontend.log_settings import LogSettings
from appliance.frontend.served import ServedModels
from appliance.telemetry.exposition import Exposition
from appliance.web.peers import Peers


@dataclass(frozen=True, slots=True)
class FrontendContext:
    config: FrontendConfig
    models: ServedModels
    calls: CallLimits
    intake: Intake
    preparation: Preparation
    jobs: JobBuilder
    media: MediaLoader
    pooling: PoolingJobs
    service: GenerationService
    placer: Placer
    peers: Peers
    sessions: Sessions
    runs: Runs
    responses: ResponseStore
    keys: KeyRing
    journal: Journal
    observer: Observer
    log_settings: LogSettings
    exposition: Exposition
    admin: AdminRelay
    incoming: Path  # Where a request's tensors wait for the engine.
    started_at: int


async def _context(request: Request) -> FrontendContext:
    context: FrontendContext = request.app.state.frontend
    return context


Frontend = Annotated[FrontendContext, Depends(_context)]
