"""What the routes of a front work with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request

from appliance.access.journal import Journal
from appliance.access.keys import KeyRing
from appliance.config.front import FrontConfig
from appliance.frontend.call_limits import CallLimits
from appliance.frontend.intake import Intake
from appliance.frontend.jobs import JobBuilder
from appliance.frontend.log_settings import LogSettings
from appliance.frontend.media.loader import MediaLoader
from appliance.frontend.observer import Observer
from appliance.frontend.placement import Placer
from appliance.frontend.pooling.jobs import PoolingJobs
from appliance.frontend.relay import AdminRelay
from appliance.frontend.responses.background import Runs
from appliance.frontend.responses.store import ResponseStore
from appliance.frontend.served import ServedModels
from appliance.frontend.service import GenerationService
from appliance.frontend.sessions import Sessions
from appliance.frontend.turns import Preparation
from appliance.telemetry.exposition import Exposition
from appliance.web.peers import Peers


@dataclass(frozen=True, slots=True)
class FrontContext:
    config: FrontConfig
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


async def _context(request: Request) -> FrontContext:
    context: FrontContext = request.app.state.front
    return context


Front = Annotated[FrontContext, Depends(_context)]
