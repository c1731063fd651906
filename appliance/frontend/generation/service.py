"""The generation service: the one way from a route to the engine and back."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from appliance.access.keys import KeyRing
from appliance.frontend.generation.admission import AdmissionControl
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.generation.grammar_client import GrammarClient
from appliance.frontend.generation.metering import Meter
from appliance.frontend.generation.observer import GenerationObserver
from appliance.frontend.generation.patience import CallOutcome, PatienceEstimator
from appliance.frontend.generation.recovery import Failure
from appliance.frontend.generation.tracker import RequestTracker
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.messages import EngineInfo
from appliance.protocol.request import Request
from appliance.protocol.weights import State
from appliance.web.errors import unauthorized, unavailable
from appliance.web.peers import Peers

_TICK_SECONDS = 0.05
_TICKS_PER_KEEP_ALIVE = 40  # While an engine is away.


class GenerationService:
    """Admits calls, reserves their tokens and submits them. A `RequestTracker` has the rest."""

    def __init__(
        self,
        *,
        engine: EngineClient,
        keys: KeyRing,
        admission: AdmissionControl,
        meter: Meter,
        grammars: GrammarClient,
        vocabulary: Vocabulary | None,
        observer: GenerationObserver,
        peers: Peers,
    ) -> None:
        self.engine = engine
        self.meter = meter
        self.is_draining = False
        self._keys = keys
        self._admission = admission
        self._grammars = grammars
        self._vocabulary = vocabulary
        self._observer = observer
        self._patience = PatienceEstimator()
        self._tracker = RequestTracker(
            engine=engine, admission=admission, meter=meter, observer=observer, peers=peers
        )
        self._abort_by_name = peers.register(self._tracker.abort_by_name)

    @property
    def info(self) -> EngineInfo:
        """The engine's sizes and limits. Raises 503 until an engine has been heard from."""
        info = self.engine.info
        if info is None:
            raise unavailable("the server is starting")
        return info

    @property
    def state(self) -> State:
        """The state of the engine's weights. Raises 503 as `info` does."""
        self.require_started()
        return self.engine.state

    @property
    def unavailable_reason(self) -> str | None:
        """Why no request is taken now, if none is."""
        if self.is_draining:
            return "the server is shutting down"
        if reason := self.engine.unavailable_reason:
            return reason
        return None if self._keys.is_loaded else "the server is starting"

    @property
    def has_generations(self) -> bool:
        return bool(self._tracker.generations)

    def require_started(self) -> None:
        if self.engine.info is None:
            raise unavailable("the server is starting")

    async def compile_grammars(self, call: ApiCall) -> None:
        """Compiles a call's grammars, before `generate`, so that a bad one is refused at once."""
        fields_by_tag = {
            job.request.constraint.tag: job.grammar.field
            for job in call.jobs
            if job.grammar and job.request.constraint
        }
        try:
            for tag, field in fields_by_tag.items():
                await self._grammars.compile(field, tag, call.caller.tenant)
        except EngineUnavailableError as error:
            raise unavailable(str(error)) from None

    @contextmanager
    def generate(self, call: ApiCall) -> Iterator[Generation]:
        """Runs a call for as long as the block lasts. What is unfinished then is aborted."""
        generation = self._admit(call)
        try:
            if self._tracker.missed_abort_all(generation):
                self._abort_unsent(generation)
            else:
                self._submit(generation)
            yield generation
        finally:
            self._learn_patience(generation)
            # It is settled when the engine answers, for all that was computed until then.
            self._tracker.abort(generation)
            self._observer.on_reply_end(generation)

    async def abort(self, name: str | None, tenant: str | None) -> int:
        """Aborts the choices of that name and tenant in all frontends, where None is any.

        Returns their number.
        """
        counts = await self._abort_by_name.broadcast(name, tenant)
        return sum(counts.values())

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and fails those that outlast `seconds`."""
        self.is_draining = True
        tracker = self._tracker
        for generation in tracker.generations:
            if generation.call.is_offline:  # Admin sends it again later.
                tracker.fail(generation, unavailable("the server is shutting down"))
        deadline = time.monotonic() + seconds
        while tracker.generations and time.monotonic() < deadline:
            if not self.engine.available_addresses:  # One that dies now is not started again.
                break
            await asyncio.sleep(_TICK_SECONDS)
        self.abandon("the server shut down")

    def abandon(self, reason: str) -> None:
        """Fails all requests, which no engine will answer."""
        self._tracker.abandon(Failure(each, reason) for each in self._tracker.generations)

    async def run(self) -> None:
        """Looks after the requests that lack an engine, and ends those of revoked keys."""
        for tick in itertools.count():
            await asyncio.sleep(_TICK_SECONDS)
            self._tracker.resend_lost()
            if tick % _TICKS_PER_KEEP_ALIVE == 0:
                self._tracker.notify_stalled()
            self._fail_revoked()

    def _admit(self, call: ApiCall) -> Generation:
        key = self._keys.current(call.caller.id)  # It may have changed while the body arrived.
        if key is None:
            raise unauthorized("the API key was revoked")
        if reason := self.unavailable_reason:
            raise unavailable(reason)
        self._admission.check(call, key.tenant, self.info.max_running_requests)
        reservation, jobs = self.meter.reserve(key, call.jobs, call.is_offline)
        call = dataclasses.replace(call, caller=key, jobs=jobs)
        first_id = self.engine.reserve_ids(sum(job.request.n for job in jobs))
        generation = Generation(call, self._vocabulary, first_id)
        generation.headers |= reservation.headers
        unenforced = {name for job in jobs if job.grammar for name in job.grammar.unenforced}
        if unenforced:
            generation.headers["x-unenforced-keywords"] = ", ".join(sorted(unenforced))
        self._tracker.add(generation, reservation)
        return generation

    def _submit(self, generation: Generation) -> None:
        for choice in generation.choices:
            if choice.first_sample is choice:  # Its other samples follow it, in the same request.
                choice.request = self._engine_request(generation, choice)
                replica = self.engine.submit(choice.request)
            choice.replica = replica.number
            choice.weight_versions[0] = replica.state.weight_version

    def _abort_unsent(self, generation: Generation) -> None:
        """Ends a request without an engine, which could finish it before it read the abort."""
        for choice in generation.choices:
            choice.replica = None
            choice.weight_versions[0] = self.engine.state.weight_version
        self._tracker.abort(generation)

    def _engine_request(self, generation: Generation, first_sample: Choice) -> Request:
        """A prompt's request, with its id, its owner, and what decides its place in the queue."""
        call = generation.call
        request = first_sample.request
        tenant = call.caller.tenant
        # A disaggregated request must be in the same order on both of its workers.
        keeps_order = call.is_offline or request.bootstrap_room is not None
        return replace(
            request,
            id=generation.sequence_id(first_sample),
            identity=replace(request.identity, tenant=tenant),
            weight=call.caller.weight,
            frontend=self.engine.frontend,
            is_offline=call.is_offline,
            arrived_at=generation.submitted_at,
            patience=None if keeps_order else self._patience.patience(tenant),
        )

    def _learn_patience(self, generation: Generation) -> None:
        if generation.error or generation.call.is_offline:
            return
        now = time.monotonic()
        has_started = all(choice.tokens or choice.finish_reason for choice in generation.choices)
        outcome = CallOutcome(
            submitted_at=generation.submitted_at,
            started_at=(generation.first_token_at or now) if has_started else now,
            ended_at=now,
            is_disconnect=generation.num_unfinished > 0,
        )
        batch_size = self.engine.load.running // len(self.engine.replicas)
        self._patience.observe(generation.call.caller.tenant, outcome, batch_size)

    def _fail_revoked(self) -> None:
        generations = self._tracker.generations
        key_ids = {generation.call.caller.id for generation in generations}
        revoked = {key_id for key_id in key_ids if self._keys.current(key_id) is None}
        for generation in generations:
            if generation.call.caller.id in revoked:
                self._tracker.fail(generation, unauthorized("the API key was revoked"))
