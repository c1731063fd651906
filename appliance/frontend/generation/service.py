"""The generation service: the one way from a route to the engine and back."""

import asyncio
import dataclasses
import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from appliance.access.keys import KeyRing
from appliance.access.quotas import Reservation
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.generation.grammar_client import GrammarClient
from appliance.frontend.generation.inspector import RequestInspector
from appliance.frontend.generation.metering import Meter
from appliance.frontend.generation.observer import GenerationObserver
from appliance.frontend.generation.occupancy import Occupancy, Resource
from appliance.frontend.generation.patience import CallOutcome, PatienceEstimator
from appliance.frontend.generation.recovery import Failure, Recovery
from appliance.frontend.inputs import limits
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.messages import EngineInfo, Report
from appliance.protocol.output import FinishReason, Output
from appliance.protocol.replica import Replica
from appliance.protocol.request import Request
from appliance.protocol.weights import State
from appliance.web.barrier import serve_barrier
from appliance.web.errors import ApiError, invalid, unauthorized, unavailable
from appliance.web.peers import Peers

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.05
_STALL_TICKS = 40  # Between two keep-alives.


class GenerationService:
    def __init__(
        self,
        engine: EngineClient,
        keys: KeyRing,
        meter: Meter,
        grammars: GrammarClient,
        vocabulary: Vocabulary | None,
        max_queued: int,
        observer: GenerationObserver,
        occupancy: Occupancy,
        peers: Peers,
    ) -> None:
        self.engine = engine
        self._keys = keys
        self.meter = meter
        self._grammars = grammars
        self._vocabulary = vocabulary
        self._max_queued = max_queued
        self._observer = observer
        self._occupancy = occupancy
        self._aborts = peers.register(self._abort_named)
        self._live: dict[Generation, Reservation] = {}  # Until settled.
        self._open: dict[int, tuple[Generation, Choice]] = {}  # Unfinished, by sequence id.
        self._labels: dict[Replica, str] = {}  # Of the weights.
        self._recovery = Recovery(engine)
        self._patience = PatienceEstimator()
        self._aborted_before = 0.0  # A call that arrived earlier has met an abort of all requests.
        serve_barrier(peers, engine, self._open, self._send_recovered)
        self._inspector = RequestInspector(peers, self._live, lambda g: self._abort(g, g.choices))
        self.is_draining = False
        engine.on_report, engine.on_loss = self._dispatch, self._lose

    @property
    def info(self) -> EngineInfo:
        if self.engine.info is None:
            raise unavailable("the server is starting")
        return self.engine.info

    @property
    def state(self) -> State:
        _ = self.info
        return self.engine.state

    @property
    def unavailable_reason(self) -> str | None:
        """Why no request is taken now, if none is."""
        if self.is_draining:
            return "the server is shutting down"
        return self.engine.unavailable_reason or (
            None if self._keys.is_loaded else "the server is starting"
        )

    async def compile(self, call: ApiCall) -> None:
        """Comes before `generate`."""
        fields = {
            j.request.constraint.tag: j.grammar.field
            for j in call.jobs
            if j.grammar and j.request.constraint
        }
        try:
            for tag, field in fields.items():
                await self._grammars.check(field, tag, call.caller.tenant)
        except EngineUnavailableError as error:
            raise unavailable(str(error)) from None

    @contextmanager
    def generate(self, call: ApiCall) -> Iterator[Generation]:
        """Whichever way the block is left, the engine stops working on what is unfinished."""
        key = self._keys.current(call.caller.id)  # It may have changed while the body arrived.
        if key is None:
            raise unauthorized("the API key was revoked")
        count = sum(job.request.n for job in call.jobs)
        self._check_room(count, key.tenant, _queue(call))
        for number in {job.request.replica for job in call.jobs}:
            if number is not None and (
                unavailable_reason := self.engine.replicas[number].unavailable_reason
            ):
                raise unavailable(f"replica {number}: {unavailable_reason}")
        # A small file can become many megabytes.
        size, room = _media_bytes(call), limits.MAX_OPEN_MEDIA_BYTES
        if size and not self._occupancy.admits(Resource.MEDIA_BYTES, key.tenant, size, room):
            raise unavailable("too many media are waiting: try again")
        reservation, jobs = self.meter.reserve(key, call.jobs, call.is_offline)
        call = dataclasses.replace(call, caller=key, jobs=jobs)
        generation = Generation(call, self._vocabulary, self.engine.reserve_ids(count))
        generation.headers |= reservation.headers
        if unenforced := {name for job in jobs if job.grammar for name in job.grammar.unenforced}:
            generation.headers["x-unenforced-keywords"] = ", ".join(sorted(unenforced))
        self._live[generation] = reservation
        self.meter.start(generation)
        self._occupancy.add(_queue(call), key.tenant, count)
        if size:
            self._occupancy.add(Resource.MEDIA_BYTES, key.tenant, size)
        try:
            for choice in generation.choices:
                self._open[generation.first_id + choice.index] = generation, choice
            if call.exchange.arrived_at < self._aborted_before:  # It was still being prepared then.
                self._abort_unsent(generation)
            else:
                self._submit(generation)
            yield generation
        finally:
            self._learn_patience(generation)
            # It is settled when the engine answers, for all that was computed until then.
            self._abort(generation, generation.choices)
            self._observer.on_reply_end(generation)

    async def abort(self, name: str | None, tenant: str | None) -> int:
        """Ends the choices of that name and tenant, where None is any. Returns their number."""
        return sum((await self._aborts.broadcast(name, tenant)).values())

    async def _abort_named(self, name: str | None, tenant: str | None) -> int:
        ended: list[int] = []
        if name is None and tenant is None:
            self._aborted_before = time.monotonic()
        for generation in list(self._live):
            call = generation.call
            if tenant not in (None, call.caller.tenant):
                continue
            choices = generation.choices
            if name is not None and name != call.name:
                choices = [
                    c for c, names in zip(choices, call.choice_names, strict=False) if name in names
                ]
            ended += self._abort(generation, choices)
        while any(i in self._open for i in ended):  # noqa: ASYNC110 (a step or two)
            await asyncio.sleep(0.005)
        return len(ended)

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and fails those that outlast `seconds`."""
        self.is_draining = True
        for generation in [g for g in self._live if g.call.is_offline]:  # It is sent again later.
            self._fail(generation, unavailable("the server is shutting down"))
        deadline = time.monotonic() + seconds
        # An engine that dies now is not started again.
        while self._live and self.engine.available_addresses and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS)
        self._abandon((generation, "the server shut down") for generation in self._live)

    async def run(self) -> None:
        """Ends the requests of keys that have been revoked, and tends those that lack an engine."""
        for tick in itertools.count():
            await asyncio.sleep(_TICK_SECONDS)
            self._abandon(self._recovery.advance())
            if not tick % _STALL_TICKS:
                away = {None, *(r.number for r in self.engine.replicas if r.unavailable_reason)}
                for generation in {g for g, c in self._open.values() if c.replica in away}:
                    generation.stall()
            key_ids = {generation.call.caller.id for generation in self._live}
            if revoked := {key_id for key_id in key_ids if self._keys.current(key_id) is None}:
                for generation in [g for g in self._live if g.call.caller.id in revoked]:
                    self._fail(generation, unauthorized("the API key was revoked"))

    def _submit(self, generation: Generation) -> None:
        for choice in generation.choices:
            if choice.first_sample is choice:
                choice.request = self._engine_request(generation, choice)
                replica = self.engine.submit(choice.request)
            choice.replica = replica.number
            choice.versions[0] = replica.state.weight_version

    def _abort_unsent(self, generation: Generation) -> None:
        """Ends a request without an engine, which could finish it before it read the abort."""
        for choice in generation.choices:
            choice.replica = None
            choice.versions[0] = self.engine.state.weight_version
        self._abort(generation, generation.choices)

    def _engine_request(self, generation: Generation, first_sample: Choice) -> Request:
        """A prompt's request, with its id, its owner, and what decides its turn."""
        call, request = generation.call, first_sample.request
        tenant = call.caller.tenant
        # A request's two halves must be in the same order on both of their workers.
        keeps_order = call.is_offline or request.bootstrap_room is not None
        return replace(
            request,
            id=generation.first_id + first_sample.index,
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
        ending = CallOutcome(
            submitted_at=generation.submitted_at,
            started_at=(generation.first_token_at or now) if has_started else now,
            ended_at=now,
            is_disconnect=bool(generation.num_unfinished),
        )
        running = self.engine.load.running // len(self.engine.replicas)
        self._patience.observe(generation.call.caller.tenant, ending, running)

    def _check_room(self, count: int, tenant: str, queue: Resource) -> None:
        if unavailable_reason := self.unavailable_reason:
            raise unavailable(unavailable_reason)
        slots, load = self.info.max_running_requests, self.engine.load
        if count > slots + self._max_queued:
            raise invalid(
                "n", f"{count:,} sequences, but {slots:,} can run and {self._max_queued:,} can wait"
            )
        # When the engine has a queue, it is the pool that limits the batch, and not the slots.
        is_full = load.waiting and any(
            map(self._occupancy.total, (Resource.ONLINE_SEQUENCES, Resource.OFFLINE_SEQUENCES))
        )
        room = self._max_queued + (load.running - load.offline if is_full else slots)
        if not self._occupancy.admits(queue, tenant, count, room):
            raise unavailable(f"the queue is full ({self._max_queued:,} may wait): try again")

    def _dispatch(self, replica: Replica, report: Report) -> None:
        now, stopped, earlier = time.monotonic(), [], []
        for output in report.outputs:
            if entry := self._open.get(output.id):
                generation, choice = entry
                if output.tokens:
                    if choice.last_token_at:
                        if not generation.call.is_offline:
                            then, count = choice.last_token_at, len(output.tokens)
                            if count == 1:
                                earlier.append(then)
                            else:  # Tokens that come together share their wait.
                                earlier += [then + (now - then) * (1 - 1 / count)] * count
                    elif not generation.first_token_at:
                        generation.first_token_at = now
                        self._observer.on_first_token(generation, now)
                    choice.last_token_at = now
                elif output.admitted:
                    generation.admitted_at = generation.admitted_at or report.planned_at
                generation.add_output(choice, output)
                if choice.finish_reason:
                    self._close(output.id)
                    if not output.finish:  # A stop string, which the engine cannot see.
                        stopped.append(output.id)
                    if not generation.num_unfinished:
                        self._settle(generation)
        self.meter.count(report.outputs)
        if report.state and (label := report.state.weight_version) != self._labels.get(replica):
            self._labels[replica] = label
            for _, choice in self._open.values():
                if choice.replica == replica.number:
                    choice.versions[len(choice.tokens)] = label
        if report.state and report.state.aborted_before > self._aborted_before:
            self._abort_earlier(report.state.aborted_before)
        self._observer.on_token_gaps(earlier, now)
        if stopped:
            self.engine.abort(stopped)
        if self._recovery:
            self._abandon(self._recovery.advance())

    def _abort(self, generation: Generation, choices: Iterable[Choice]) -> list[int]:
        if ids := [i for c in choices if (i := generation.first_id + c.index) in self._open]:
            self.engine.abort(ids)
        for sequence_id in ids:
            (choice := self._open[sequence_id][1]).is_aborted = True
            if choice.replica is None:
                self._end_unanswered(sequence_id)
        return ids

    def _abort_earlier(self, moment: float) -> None:
        """Completes the engine's abort, for the requests that it held or had not yet received."""
        self._aborted_before = moment
        for generation in [g for g in self._live if g.call.exchange.arrived_at < moment]:
            self._abort(generation, generation.choices)

    def _send_recovered(self) -> None:
        self._abandon(self._recovery.advance(at_once=True))

    def _fail(self, generation: Generation, error: ApiError) -> None:
        generation.fail(error)
        self._abort(generation, generation.choices)

    def _lose(self, replica: Replica, reason: str) -> None:
        """It has died; or it is frozen, and then its requests wait for its end or its return."""
        held = {i: entry for i, entry in self._open.items() if entry[1].replica == replica.number}
        for sequence_id in [i for i, (_, choice) in held.items() if choice.is_aborted]:
            del held[sequence_id]
            self._end_unanswered(sequence_id)
        if held and not replica.is_frozen:
            lost = dict.fromkeys(generation for generation, _ in held.values())
            log.warning("%d requests wait for another engine: %s", len(lost), reason)
            self._abandon(self._recovery.adopt(lost, replica))

    def _abandon(self, failures: Iterable[Failure]) -> None:
        """For when no engine will answer: each is settled for what has arrived."""
        for generation, reason in list(failures):
            self._fail(generation, unavailable(f"{reason} during this request"))
            for choice in generation.choices:
                if (sequence_id := generation.first_id + choice.index) in self._open:
                    self._end_unanswered(sequence_id)

    def _end_unanswered(self, sequence_id: int) -> None:
        generation, choice = self._open[sequence_id]
        generation.add_output(
            choice, Output(sequence_id, [], choice.cached_tokens, FinishReason.ABORT)
        )
        self._close(sequence_id)
        if not generation.num_unfinished:
            self._settle(generation)

    def _close(self, sequence_id: int) -> None:
        call = self._open.pop(sequence_id)[0].call
        self._occupancy.add(_queue(call), call.caller.tenant, -1)

    def _settle(self, generation: Generation) -> None:
        """Before the reply ends, so that a caller who has it finds it charged."""
        generation.ended_at = time.monotonic()
        if size := _media_bytes(generation.call):
            self._occupancy.add(Resource.MEDIA_BYTES, generation.call.caller.tenant, -size)
        usage = self.meter.settle(self._live.pop(generation), generation)
        self._observer.on_settled(generation, usage)
        self._inspector.on_settled(generation)


def _queue(call: ApiCall) -> Resource:
    return Resource.OFFLINE_SEQUENCES if call.is_offline else Resource.ONLINE_SEQUENCES


def _media_bytes(call: ApiCall) -> int:
    return sum(len(item.data) for job in call.jobs for item in job.request.media)
