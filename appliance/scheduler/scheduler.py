"""Continuous batching: `add`, `abort`, `plan`, `publish`, `commit`."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import count
from math import isnan

from msgspec.structs import replace

from appliance.config.engine import SchedulerConfig
from appliance.kv_cache.events import KVCacheEvents
from appliance.protocol.commands import FlushCache
from appliance.protocol.messages import Load
from appliance.protocol.output import FinishReason, Output
from appliance.protocol.plan import (
    NO_TOKEN,
    PAGE_SIZE,
    REJECTED,
    Admission,
    Grammar,
    Plan,
    PrerequisiteError,
    StepResult,
    pages_for,
)
from appliance.protocol.request import Request
from appliance.protocol.weights import PauseMode, Running
from appliance.scheduler.adapters import AdapterSlots, Fetch
from appliance.scheduler.fairness import FairQueue, choose_victim
from appliance.scheduler.pacing import prompt_budget
from appliance.scheduler.pages import Deliver, Pages
from appliance.scheduler.prefixes import Prefixes
from appliance.scheduler.rows import Rows, lay_out
from appliance.scheduler.sequence import Sequence
from appliance.scheduler.speculation import DraftPlanner

# Offline work gets this part of a step's tokens, so that a live request never waits long for the
# step in flight; and the second part once no live request has come for so many steps.
_BUSY_SHARE, _QUIET_SHARE, _QUIET_STEPS = 1 / 32, 1 / 2, 1000


class Scheduler:
    """Plans may run ahead of commits by any number of steps. Commits come in the plans' order."""

    def __init__(
        self,
        config: SchedulerConfig,
        fetch: Fetch,
        fetch_grammar: Callable[[str], Future[Grammar]],
        trail: KVCacheEvents | None = None,
        deliver: Deliver | None = None,
    ) -> None:
        self.adapters = AdapterSlots(config.adapter_slots, config.adapter_space, fetch)
        self.is_paused = self.is_asleep = False
        self._config = config
        self._fetch_grammar = fetch_grammar
        self._pages = Pages(config, trail, deliver)
        self._pool = self._pages.pools[0]  # The one that lends.
        self._drafts = DraftPlanner(config.drafting) if config.drafting else None
        self._prefixes = Prefixes()
        self._free_slots = list(reversed(range(config.slots)))
        self._arrivals = count()
        self._flushes = 0
        self._live: dict[int, Sequence] = {}
        self._offline: set[Sequence] = set()  # Those of `_live` that are.
        self._quiet_steps = _QUIET_STEPS
        self._waiting = FairQueue()
        self._holds: set[str] = set()  # While there is any, new requests stay out of the queue.
        self._held: dict[Sequence, None] = {}
        self._running: dict[Sequence, None] = {}  # In order of admission.
        self._leaving: set[Sequence] = set()  # Done or preempted, but part of a step in flight.
        self._in_flight: deque[tuple[Rows, Plan]] = deque()
        self._outputs: defaultdict[int, list[Output]] = defaultdict(list)

    @property
    def idle(self) -> bool:
        return not self._live and not self._in_flight

    @property
    def is_stopped(self) -> bool:
        return self.is_paused or self.is_asleep

    @property
    def is_drained(self) -> bool:
        """No request is left but those that are held."""
        return not (self._running or self._leaving or self._waiting)

    @property
    def lent_pages(self) -> int:
        return len(self._pool.lent)

    def waiting_tokens(self) -> int:
        return sum(len(s.tokens) for s in [*self._waiting, *self._held])

    def load(self) -> Load:
        running, (in_use, cached, in_windows) = len(self._running), self._pages.tokens
        offline = len(self._offline & self._running.keys()) if self._offline else 0
        waiting = len(self._live) - len(self._offline) - (running - offline)
        adapters = len(self.adapters), self.adapters.held
        return Load(running, waiting, in_use, cached, *adapters, offline, in_windows)

    def wanted_adapters(self) -> set[str]:
        return {s.identity.adapter for s in [*self._live.values(), *self._leaving]} - {""}

    def add(self, request: Request) -> None:
        identity = request.identity
        if not self._config.share_prefixes:
            # A salt of its own still lets its `n` sequences, and a resumed one, reuse its pages.
            identity = replace(identity, salt=(str(next(self._arrivals)),))
        account = self._waiting.account(identity.tenant, request.is_offline)
        group = [
            Sequence(request, i, identity, next(self._arrivals), account) for i in range(request.n)
        ]
        self._live.update((sequence.id, sequence) for sequence in group)
        if request.is_offline:
            self._offline.update(group)
        else:
            self._quiet_steps = 0
        group[0].lead(group[1:])
        group[0].may_fetch = True
        if self._holds and not request.resumed:  # One that has tokens is not new.
            self._held[group[0]] = None
        else:
            self._waiting.push(group[0])

    def abort(self, sequence_id: int, error: PrerequisiteError | None = None) -> None:
        if sequence := self._live.get(sequence_id):
            output = Output(sequence.id, [], sequence.cached_tokens, FinishReason.ABORT)
            if error:
                output.finish, output.error = FinishReason.ERROR, str(error)
                output.is_refusal, output.is_partners = error.is_refusal, error.is_partners
            self._outputs[sequence.request.frontend].append(output)
            self._finish(sequence, output)

    def abort_all(self, ids: Iterable[int]) -> None:
        # Followers first, or each would lead in turn.
        for sequence_id in sorted(ids, reverse=True):
            self.abort(sequence_id)

    def abort_frontend(self, frontend: int) -> None:
        self.abort_all(s.id for s in self._live.values() if s.request.frontend == frontend)

    def flush(self, tenant: str | None, adapters: frozenset[str] | None = None) -> int:
        """Running sequences go on with their pages, but no later one reuses them."""
        self._flushes += 1
        return self._pages.flush(
            FlushCache(tenant, adapters).covers, [*self._running, *self._leaving]
        )

    def hold(self, reason: str) -> None:
        self._holds.add(reason)

    def release(self, reason: str) -> None:
        self._holds.discard(reason)
        if not self._holds:
            for sequence in self._held:
                self._waiting.push(sequence)
            self._held.clear()

    def pause(self, mode: PauseMode) -> None:
        """This and the methods down to `plan` need all steps to have retired."""
        self.is_paused = True
        self.hold("pause")
        if mode == "abort":
            self._abort_arrived()
        elif mode == "retract":
            self._retract()

    def resume(self) -> None:
        self.is_paused = False
        self.release("pause")

    def sleep(self) -> None:
        """Nothing that is on the device is needed any more."""
        self.is_asleep = True
        self._retract()
        self.flush(None)
        self.adapters.clear()

    def wake(self) -> None:
        self.is_asleep = False

    def change_weights(self, running: Running, is_same: bool) -> None:
        if running == "abort":
            self._abort_arrived()
        elif running == "recompute":
            self._retract()
        if not is_same:
            self.flush(None)

    def lend(self, pages: int, longest: int) -> list[int]:
        """A request of `longest` tokens must still fit, since the borrower may wait for its end."""
        if self.is_asleep or not self._config.has_kv:
            return []
        return self._pool.lend(pages, pages_for(longest))

    def take_back(self, pages: list[int]) -> None:
        self._pool.take_back(pages)

    def plan(self, now: float = 0.0) -> Plan:
        """The next step: a token for each sequence that decodes, then prompts or else drafts.

        A plan with no rows needs no commit. `now` is on the clock of `Request.arrived_at`.
        """
        self._waiting.now = now
        plan = Plan(flushes=self._flushes)
        if self.is_stopped:
            return plan
        self.adapters.place_pinned(plan.loads)
        step_tokens = self._config.step_tokens
        rows, prompts, starved = self._plan_decodes(plan, False, self._config.slots)
        budget = prompt_budget(self._config, len(rows), prompts, self._waiting)
        chunks = self._plan_chunks(plan, prompts, budget, None if starved else False)
        is_blocked = sum(size for size, _ in chunks) < budget
        if self._offline and not chunks:
            share = _BUSY_SHARE if rows or self._quiet_steps < _QUIET_STEPS else _QUIET_SHARE
            spare = max(int(step_tokens * share), 1)
            more, begun, is_short = self._plan_decodes(plan, True, spare)
            rows, prompts, starved = rows + more, prompts + begun, starved or is_short
            admits = None if starved or self._waiting.has_live else True
            chunks = self._plan_chunks(plan, begun, spare - len(more), admits)
        self._quiet_steps += bool(rows or chunks)
        # A draft model reads every prompt, since any later request may share its pages.
        plan.feeds_drafter = bool(chunks or starved)
        drafts = self._plan_drafts(plan, rows) if rows and not plan.feeds_drafter else {}
        if rows or chunks:
            self._in_flight.append((owners := lay_out(plan, rows, drafts, chunks), plan))
            if self._config.groups_rows:
                plan.prefixes = self._prefixes.among(owners[: plan.decode_rows])
        elif prompts and not self._in_flight:  # They have used up the windows' pages.
            starved = True
        plan.preempted = self._make_room(starved, is_blocked)
        return plan

    def publish(self) -> None:
        """Caches the prompts of the oldest plan in flight. Its commit must be the next call.

        This needs no result, and nor does making room for the next prompts. So both are done
        while the device is still busy.
        """
        rows, plan = self._in_flight[0]
        for row in range(plan.decode_rows, len(rows)):
            if (sequence := rows[row]) and not sequence.done:
                self._pages.publish(sequence, plan.ends[row])
        for pool in self._pages.pools if plan.admissions else ():
            pool.evict_ahead(pages_for(self._config.step_tokens))

    def commit(self, result: StepResult) -> int:
        """Takes in the result of the oldest plan in flight. Returns the tokens that it gave."""
        rows, plan = self._in_flight.popleft()
        generated, outputs = 0, self._outputs
        has_more = any(
            [result.logprobs, result.prompt_logprobs, plan.taps, plan.routed_experts, plan.chains]
        )
        columns = zip(rows, plan.counts, result.tokens, strict=True)
        for row, (sequence, size, token) in enumerate(columns):
            if sequence is None:
                continue
            end = sequence.computed = sequence.computed + size
            is_plain = sequence.filled < end < sequence.last_end and not (has_more or sequence.done)
            if is_plain and token != NO_TOKEN and token not in sequence.stop_ids:
                # Nearly every row: `_commit_row` with nothing else to do, and no call.
                sequence.tokens.append(token)
                sequence.account.served += sequence.cost
                output = Output(sequence.id, [token], sequence.cached_tokens)
                output.preemptions = sequence.preemptions
                outputs[sequence.request.frontend].append(output)
                generated += 1
            else:
                generated += self._commit_row(sequence, row, plan.chains.get(row, []), result)
        for sequence in [s for s in self._leaving if s.computed == s.scheduled]:
            self._vacate(sequence)
        return generated

    def take_outputs(self) -> dict[int, list[Output]]:
        """The outputs since the last call, by front."""
        outputs, self._outputs = self._outputs, defaultdict(list)
        return outputs

    def check(self) -> None:
        """Asserts that no page or slot has leaked."""
        seated = [*self._running, *self._leaving]
        self._pages.check(seated)
        slots = self._free_slots + [sequence.slot for sequence in seated]
        assert sorted(slots) == list(range(self._config.slots)), "a slot leaked"
        self.adapters.check(sequence.identity.adapter for sequence in seated)

    def _abort_arrived(self) -> None:
        held = {sequence.request.id for sequence in self._held}
        self.abort_all(s.id for s in self._live.values() if s.request.id not in held)

    def _retract(self) -> None:
        for sequence in list(self._running):
            sequence.preemptions += 1
            self._leave(sequence)

    def _commit_row(
        self, sequence: Sequence, row: int, drafts: list[int], result: StepResult
    ) -> int:
        rejected = result.tokens[row + 1 : row + 1 + len(drafts)].count(REJECTED)
        accepted = len(drafts) - rejected
        sequence.scheduled -= rejected
        sequence.computed += accepted
        if drafts and self._drafts:
            self._drafts.settle(sequence, drafts, accepted)
        if sequence.done:
            return 0
        output = Output(sequence.id, [], sequence.cached_tokens, drafts=len(drafts))
        output.preemptions = sequence.preemptions
        if sequence.computed >= sequence.filled:
            self._release_siblings(sequence)
            for token in result.tokens[row : row + 1 + accepted]:
                output.finish = output.finish or sequence.accept(token, output.tokens)
        output.prompt_logprobs = result.prompt_logprobs.get(row)
        output.hidden, output.routed_experts = (
            result.hidden.get(row, b""),
            result.routed_experts.get(row, b""),
        )
        score = result.logprobs.get(row)
        if score and (output.tokens or (output.finish and score.requested_logprobs)):
            output.logprobs = [result.logprobs[row + i] for i in range(len(output.tokens) or 1)]
        if any(isnan(s.logprob) for s in (output.logprobs or []) + (output.prompt_logprobs or [])):
            output = Output(sequence.id, [], sequence.cached_tokens, FinishReason.ERROR)
        if not output.tokens:  # A chunk of the prompt is reported too, so that it can be charged.
            output.prompt_tokens = min(sequence.computed, len(sequence.request.prompt))
        self._outputs[sequence.request.frontend].append(output)
        if output.finish:
            self._finish(sequence, output)
        return len(output.tokens)

    def _plan_decodes(
        self, plan: Plan, is_offline: bool, most: int
    ) -> tuple[list[Sequence], list[Sequence], bool]:
        """Returns the rows, the sequences still in their prompts, and whether pages ran out."""
        rows: list[Sequence] = []
        prompts, starved = [], False
        running: Iterable[Sequence] = self._running
        if self._offline:
            running = [sequence for sequence in running if sequence.is_offline is is_offline][:most]
        if self._config.stages > 1:
            running = self._micro_batch(list(running))
        for sequence in running:
            position = sequence.scheduled
            if position < sequence.filled:
                prompts.append(sequence)
            elif position < sequence.last_end:
                if not position % PAGE_SIZE and not self._pages.find_one(plan, sequence):
                    starved = True
                    continue
                sequence.scheduled = position + 1
                rows.append(sequence)
        if starved and self._pages.pools[self._pages.short_lane].available:
            # A chunk in flight may free a window's pages.
            starved = all(earlier.kind == "decode" for _, earlier in self._in_flight)
        return rows, prompts, starved

    def _micro_batch(self, running: list[Sequence]) -> list[Sequence]:
        """Each stage gets its share of those that decode. None of them is in another stage."""
        prompts = [s for s in running if s.scheduled < s.filled]
        ready = [s for s in running if s.filled <= s.scheduled == s.computed]
        return prompts + ready[: -(-(len(running) - len(prompts)) // self._config.stages)]

    def _plan_drafts(self, plan: Plan, rows: list[Sequence]) -> dict[Sequence, list[int]]:
        if not self._drafts:
            return {}
        chains, plan.feeds_drafter = self._drafts.choose(rows)
        for sequence, chain in chains.items():
            for depth in range(len(chain)):
                if not self._pages.find_one(plan, sequence):
                    del chain[depth:]
                    break
                sequence.scheduled += 1
        return chains

    def _plan_chunks(
        self, plan: Plan, begun: list[Sequence], budget: int, admits_offline: bool | None
    ) -> list[tuple[int, Sequence]]:
        """It admits offline sequences, live ones, or with None, neither."""
        chunks = []
        begun = sorted(begun, key=lambda sequence: sequence.account.served)
        while budget > 0 and (sequence := self._next_prompt(plan, begun, admits_offline)):
            size = sequence.filled - sequence.scheduled
            size = min(size, budget) if self._config.has_kv else size
            if not (size := self._pages.fit(plan, sequence, size)):
                admits_offline = None  # Nobody may take the pages that it waits for.
                continue
            sequence.scheduled += size
            if not sequence.preemptions:  # Nobody pays for being preempted.
                sequence.account.served += size * sequence.cost
            chunks.append((size, sequence))
            budget -= size
        return chunks

    def _next_prompt(self, plan: Plan, begun: list[Sequence], kind: bool | None) -> Sequence | None:
        """A prompt that has begun goes on, unless a tenant that has had less is waiting."""
        head = self._head(kind, set()) if kind is not None and self._free_slots else None
        is_due = head and not (begun and begun[0].account.served <= head.account.served)
        if head and is_due and self._admit(plan, head):
            return head
        return begun.pop(0) if begun else None

    def _head(self, is_offline: bool, draining: set[str]) -> Sequence | None:
        """The first in turn whose prerequisites are met. Asking sets the others' in motion."""
        for sequence in self._waiting.in_turn(is_offline):
            try:
                if all([self._has_grammar(sequence), self._pages.is_delivered(sequence)]) and (
                    not sequence.identity.adapter or self.adapters.is_ready(sequence, draining)
                ):
                    return sequence
            except PrerequisiteError as error:
                self.abort(sequence.id, error)
        return None

    def _has_grammar(self, sequence: Sequence) -> bool:
        if not (constraint := sequence.request.constraint):
            return True
        sequence.grammar = sequence.grammar or self._fetch_grammar(constraint.tag)
        return sequence.grammar.done() and bool(sequence.grammar.result())

    def _admit(self, plan: Plan, sequence: Sequence) -> bool:
        if (lease := self._pages.acquire(sequence, self._running)) is None:
            return False
        self._waiting.take(sequence)
        self._running[sequence] = None
        sequence.account.running += 1
        slot = self._free_slots.pop()
        adapter = self.adapters.hold(sequence, plan.loads)
        sequence.seat(slot, lease)
        if self._drafts:
            self._drafts.seat(sequence)
        request, resumed = sequence.request, bool(sequence.preemptions)
        tokens = sequence.tokens[:]
        plan.admissions.append(
            Admission(
                slot,
                request,
                sequence.seed,
                tokens,
                lease.reused,
                resumed,
                adapter,
                lease.attn_dp_rank,
            )
        )
        if not resumed:
            self._outputs[request.frontend].append(
                Output(sequence.id, [], sequence.cached_tokens, admitted=True)
            )
        self._pages.announce(plan, sequence)
        return True

    def _make_room(self, starved: bool, blocked: bool) -> bool:
        """Preempts a sequence if pages ran out, or if one that waits has a better claim."""
        draining: set[str] = set()  # The adapters that are in a live sequence's way.
        claimant = self._head(False, draining) if blocked and not starved else None
        if self._leaving or not self._running:
            return False
        if starved:
            beside = [s for s in self._running if s.lease.attn_dp_rank == self._pages.short_lane]
            victim = choose_victim(beside or self._running, None)
        elif claimant:
            victim = choose_victim(self._running, claimant)
        else:
            in_the_way = (
                s for s in self._running if s.is_offline and s.identity.adapter in draining
            )
            victim = next(in_the_way, None) if draining else None
        if victim:
            victim.preemptions += 1
            self._leave(victim)
        return victim is not None

    def _finish(self, sequence: Sequence, last: Output) -> None:
        last.preemptions = sequence.preemptions
        computed = max(sequence.computed, sequence.most_computed)
        last.prompt_tokens = min(computed, len(sequence.request.prompt))
        sequence.done = True
        sequence.end_delivery()
        del self._live[sequence.id]
        self._offline.discard(sequence)
        if heirs := [sibling for sibling in sequence.siblings if not sibling.done]:
            heirs[0].lead(heirs[1:])
            if sequence in self._held:
                self._held[heirs[0]] = None
            else:
                self._waiting.push(heirs[0])
        if sequence in self._running:
            self._leave(sequence)
        elif sequence in self._held:
            del self._held[sequence]
        else:
            self._waiting.discard(sequence)

    def _release_siblings(self, leader: Sequence) -> None:
        for sibling in leader.siblings:
            if not sibling.done:
                self._waiting.push(sibling, has_begun=True)
        leader.siblings = []

    def _leave(self, sequence: Sequence) -> None:
        del self._running[sequence]
        sequence.account.running -= 1
        self._leaving.add(sequence)
        if sequence.computed == sequence.scheduled:
            self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        """The one place where a sequence gives up its slot, its pages and its adapter."""
        self._leaving.remove(sequence)
        sequence.most_computed = max(sequence.most_computed, sequence.computed)
        self._pages.release(sequence)
        self.adapters.release(sequence)
        del sequence.lease
        self._free_slots.append(sequence.slot)
        if not sequence.done:
            self._waiting.push(sequence, has_begun=True)
