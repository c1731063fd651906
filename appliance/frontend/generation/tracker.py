"""Tracks the generations in flight: gives each the engine's outputs, and settles it once."""

import asyncio
import logging
import time
from collections.abc import Iterable
from functools import partial

from appliance.access.quotas import Reservation
from appliance.frontend.generation.admission import AdmissionControl
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.generation.inspector import RequestInspector
from appliance.frontend.generation.metering import Meter
from appliance.frontend.generation.observer import GenerationObserver
from appliance.frontend.generation.recovery import Failure, Recovery
from appliance.protocol.client import EngineClient
from appliance.protocol.messages import Report
from appliance.protocol.output import FinishReason, Output
from appliance.protocol.replica import Replica
from appliance.web.barrier import serve_barrier
from appliance.web.errors import ApiError, unavailable
from appliance.web.peers import Peers

log = logging.getLogger(__name__)
_ABORT_POLL_SECONDS = 0.005  # An abort takes a step or two.


class RequestTracker:
    """This frontend's generations, from their admission until the engine has ended each sequence.

    A generation stays here after its client has left, so that it is charged for all that was
    computed. If its engine dies, it is sent again.
    """

    def __init__(
        self,
        *,
        engine: EngineClient,
        admission: AdmissionControl,
        meter: Meter,
        observer: GenerationObserver,
        peers: Peers,
    ) -> None:
        self._engine = engine
        self._admission = admission
        self._meter = meter
        self._observer = observer
        self._reservations: dict[Generation, Reservation] = {}  # Until each is settled.
        self._unfinished: dict[int, tuple[Generation, Choice]] = {}  # By sequence id.
        self._weight_versions: dict[Replica, str] = {}
        self._aborted_before = 0.0  # A call that arrived earlier has met an abort of all requests.
        self._recovery = Recovery(engine)
        self._inspector = RequestInspector(peers, self._reservations, self.abort)
        serve_barrier(peers, engine, self._unfinished, partial(self.resend_lost, at_once=True))
        engine.on_report = self._on_report
        engine.on_loss = self._on_engine_lost

    @property
    def generations(self) -> list[Generation]:
        """A copy of the list of those that are not settled, oldest first."""
        return list(self._reservations)

    def add(self, generation: Generation, reservation: Reservation) -> None:
        self._reservations[generation] = reservation
        self._meter.start(generation, reservation)
        self._admission.acquire(generation.call)
        for choice in generation.choices:
            self._unfinished[generation.sequence_id(choice)] = generation, choice

    def missed_abort_all(self, generation: Generation) -> bool:
        """Whether an abort of all requests came while the call was still being prepared."""
        return generation.call.exchange.arrived_at < self._aborted_before

    def abort(self, generation: Generation, choices: Iterable[Choice] | None = None) -> list[int]:
        """Aborts these choices, or all. Returns the sequence ids of those that were unfinished."""
        if choices is None:
            choices = generation.choices
        ids = [i for i in map(generation.sequence_id, choices) if i in self._unfinished]
        if ids:
            self._engine.abort(ids)
        for sequence_id in ids:
            _, choice = self._unfinished[sequence_id]
            choice.is_aborted = True
            if choice.replica is None:
                self._end_without_engine(sequence_id)
        return ids

    async def abort_by_name(self, name: str | None, tenant: str | None) -> int:
        """Aborts the choices of that name and tenant, where None is any.

        Returns their number, once they have ended.
        """
        if name is None and tenant is None:
            self._aborted_before = time.monotonic()
        aborted: list[int] = []
        for generation in self.generations:
            call = generation.call
            if tenant not in (None, call.caller.tenant):
                continue
            choices = generation.choices
            if name not in (None, call.name):
                named = zip(choices, call.choice_names, strict=False)
                choices = [choice for choice, names in named if name in names]
            aborted += self.abort(generation, choices)
        while any(sequence_id in self._unfinished for sequence_id in aborted):  # noqa: ASYNC110
            await asyncio.sleep(_ABORT_POLL_SECONDS)
        return len(aborted)

    def fail(self, generation: Generation, error: ApiError) -> None:
        """Gives the caller an error now. The generation is settled when the engine answers."""
        generation.fail(error)
        self.abort(generation)

    def abandon(self, failures: Iterable[Failure]) -> None:
        """Fails generations that no engine will answer, and settles each for what has arrived."""
        for generation, reason in list(failures):
            self.fail(generation, unavailable(f"{reason} during this request"))
            for sequence_id in map(generation.sequence_id, generation.choices):
                if sequence_id in self._unfinished:
                    self._end_without_engine(sequence_id)

    def resend_lost(self, at_once: bool = False) -> None:
        """Sends again the requests of a dead engine that are due, or with `at_once` all of them."""
        self.abandon(self._recovery.advance(at_once))

    def notify_stalled(self) -> None:
        """Wakes the readers of the generations whose engine is away."""
        away = {None, *(r.number for r in self._engine.replicas if r.unavailable_reason)}
        for generation in {g for g, choice in self._unfinished.values() if choice.replica in away}:
            generation.notify_stalled()

    def _on_report(self, replica: Replica, report: Report) -> None:
        now = time.monotonic()
        stopped_ids, previous_token_times = self._add_outputs(report, now)
        self._meter.count(report.outputs)
        if report.state:
            self._note_weight_version(replica, report.state.weight_version)
            if report.state.aborted_before > self._aborted_before:
                self._abort_earlier(report.state.aborted_before)
        self._observer.on_token_gaps(previous_token_times, now)
        if stopped_ids:
            self._engine.abort(stopped_ids)
        if self._recovery.has_waiting:
            self.resend_lost()

    def _add_outputs(self, report: Report, now: float) -> tuple[list[int], list[float]]:
        """Gives each output to its choice.

        Returns the sequences that met a stop string or their budget's end, which the engine cannot
        see; and for each token, when its sequence got the one before. This runs for every token,
        and so is inlined.
        """
        stopped_ids = []
        previous_token_times = []
        for output in report.outputs:
            entry = self._unfinished.get(output.id)
            if not entry:
                continue
            generation, choice = entry
            if output.tokens:
                previous = choice.last_token_at
                choice.last_token_at = now
                if not previous:
                    self._note_first_token(generation, now)
                elif not generation.call.is_offline:
                    count = len(output.tokens)
                    if count == 1:
                        previous_token_times.append(previous)
                    else:  # Tokens that come together share their wait.
                        previous_token_times += [now - (now - previous) / count] * count
            elif output.admitted:
                generation.admitted_at = generation.admitted_at or report.planned_at
            has_engine_ended = output.finish
            if len(choice.tokens) + len(output.tokens) >= choice.reserved_tokens:
                output = self._meter.extend(self._reservations[generation], choice, output)
            generation.add_output(choice, output)
            if choice.finish_reason:
                if not has_engine_ended:
                    stopped_ids.append(output.id)
                self._remove_sequence(output.id)
        return stopped_ids, previous_token_times

    def _note_first_token(self, generation: Generation, now: float) -> None:
        if not generation.first_token_at:
            generation.first_token_at = now
            self._observer.on_first_token(generation, now)

    def _note_weight_version(self, replica: Replica, version: str) -> None:
        if version == self._weight_versions.get(replica):
            return
        self._weight_versions[replica] = version
        for _, choice in self._unfinished.values():
            if choice.replica == replica.number:
                choice.weight_versions[len(choice.tokens)] = version

    def _abort_earlier(self, moment: float) -> None:
        """Completes the engine's abort of all, for requests that it held or had not received."""
        self._aborted_before = moment
        for generation in self.generations:
            if generation.call.exchange.arrived_at < moment:
                self.abort(generation)

    def _on_engine_lost(self, replica: Replica, reason: str) -> None:
        """Handles an engine that died or froze. A frozen one may return, so keeps its requests."""
        lost: dict[Generation, None] = {}  # An ordered set.
        for sequence_id, (generation, choice) in list(self._unfinished.items()):
            if choice.replica != replica.number:
                continue
            if choice.is_aborted:
                self._end_without_engine(sequence_id)
            else:
                lost[generation] = None
        if lost and not replica.is_frozen:
            log.warning("%d requests wait for another engine: %s", len(lost), reason)
            self.abandon(self._recovery.add_lost(lost, replica))

    def _end_without_engine(self, sequence_id: int) -> None:
        generation, choice = self._unfinished[sequence_id]
        output = Output(
            id=sequence_id, tokens=[], cached_tokens=choice.cached_tokens, finish=FinishReason.ABORT
        )
        generation.add_output(choice, output)
        self._remove_sequence(sequence_id)

    def _remove_sequence(self, sequence_id: int) -> None:
        generation, _ = self._unfinished.pop(sequence_id)
        self._admission.release_sequence(generation.call)
        if not generation.num_unfinished:
            self._settle(generation)

    def _settle(self, generation: Generation) -> None:
        """Charges a generation, before its reply ends, so that the caller finds it charged."""
        generation.ended_at = time.monotonic()
        self._admission.release_media(generation.call)
        usage = self._meter.settle(self._reservations.pop(generation), generation)
        self._observer.on_settled(generation, usage)
        self._inspector.on_settled(generation)
