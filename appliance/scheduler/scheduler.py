"""The scheduler: continuous batching with chunked prefill and preemption."""

from collections import deque
from collections.abc import Callable, Iterable, Reversible
from dataclasses import dataclass, field
from typing import Literal

from appliance.config.cache_groups import CachePool
from appliance.config.engine import SchedulerConfig
from appliance.kv_cache.connector import KVConnector
from appliance.protocol.commands import FlushCache
from appliance.protocol.messages import Load
from appliance.protocol.plan import PAGE_SIZE, Plan, PrerequisiteError, StepResult, cdiv
from appliance.protocol.request import Request
from appliance.scheduler.adapters import AdapterSlots, FetchAdapter
from appliance.scheduler.fairness import choose_victim
from appliance.scheduler.kv_allocator import KVAllocator
from appliance.scheduler.media_gate import FetchMedia, MediaGate
from appliance.scheduler.outputs import OutputProcessor
from appliance.scheduler.pacing import OfflinePacer, prefill_budget
from appliance.scheduler.pause_gate import PauseGate
from appliance.scheduler.prefix_gate import PrefixGate
from appliance.scheduler.prerequisites import FetchGrammar, Prerequisites
from appliance.scheduler.rows import Chunk, Rows, lay_out_rows
from appliance.scheduler.sequence import Sequence
from appliance.scheduler.sequence_table import SequenceTable
from appliance.scheduler.shared_prefixes import SharedPrefixes
from appliance.scheduler.speculation import DraftPlanner

_Admits = Literal["online", "offline", "none"]  # Which waiting sequences may be admitted.


@dataclass(slots=True)
class _Running:
    """The running sequences that could take part in a step."""

    decodes: list[Sequence] = field(default_factory=list)  # Each has been scheduled one token.
    prefilling: list[Sequence] = field(default_factory=list)  # Still inside their prompts.
    is_out_of_pages: bool = False


class Scheduler:
    """Plans each step's batch, and takes in its result.

    Plans may run ahead of commits by any number of steps. Commits come in the plans' order.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        *,
        fetch_adapter: FetchAdapter,
        fetch_grammar: FetchGrammar,
        clock: Callable[[], float],
        connector: KVConnector | None = None,
        fetch_media: FetchMedia | None = None,
    ) -> None:
        """`clock` is that of `Request.arrived_at`."""
        self._config = config
        self._draft_planner = DraftPlanner(config.drafting) if config.drafting else None
        self.adapters = AdapterSlots(config.adapter_slots, config.adapter_space, fetch_adapter)
        self.kv = KVAllocator(config, connector)
        self._sequences = SequenceTable(config, self.kv, self.adapters)
        self.outputs = OutputProcessor(self._sequences, self._draft_planner)
        self.gate = PauseGate(self._sequences, self.outputs, self.adapters, clock)
        self._media = MediaGate(fetch_media, self.kv) if fetch_media else None
        prefixes = PrefixGate(self._sequences.running, self.kv) if config.pools else None
        self._prerequisites = Prerequisites(
            fetch_grammar, self.kv, self.adapters, self.outputs, self._media, prefixes
        )
        self._offline_pacer = OfflinePacer(config.step_tokens)
        min_saved = config.shared_prefix_min_saved_tokens
        self._shared_prefixes = None if min_saved is None else SharedPrefixes(min_saved)
        self._max_length: int | None = None  # Once the pools have been resized.
        self._in_flight: deque[tuple[Plan, Rows]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._sequences.unfinished and not self._in_flight

    @property
    def is_drained(self) -> bool:
        """Whether no request is left but those that are held."""
        sequences = self._sequences
        return not (sequences.running or sequences.leaving or sequences.waiting)

    def load(self) -> Load:
        sequences = self._sequences
        num_running = len(sequences.running)
        num_offline = len(sequences.offline & sequences.running.keys()) if sequences.offline else 0
        num_online = len(sequences.unfinished) - len(sequences.offline)
        usage = self.kv.usage()
        return Load(
            running=num_running,
            waiting=num_online - (num_running - num_offline),
            offline=num_offline,
            kv_tokens_in_use=usage.in_use,
            kv_tokens_cached=usage.cached,
            group_tokens_in_use=usage.in_use_by_group,
            snapshots_in_use=usage.snapshots_in_use,
            snapshots_cached=usage.snapshots_cached,
            adapters_on_device=len(self.adapters),
            adapters_in_use=self.adapters.num_held,
        )

    def num_waiting_tokens(self) -> int:
        return sum(len(s.tokens) for s in [*self._sequences.waiting, *self._sequences.held])

    def wanted_adapters(self) -> set[str]:
        """The digests of the adapters that any sequence uses or waits for."""
        sequences = [*self._sequences.unfinished.values(), *self._sequences.leaving]
        return {sequence.identity.adapter for sequence in sequences} - {""}

    def add(self, request: Request) -> None:
        if not request.is_offline:
            self._offline_pacer.note_online_request()
        # A request that was resumed after its engine died is not new, and so is not held.
        self._sequences.add(request, is_held=self.gate.is_holding and not request.resumed)
        if self._max_length is not None:  # Its frontend may have had the earlier limit.
            self._fit(range(request.id, request.id + request.n), self._max_length)

    def longest_length(self, num_more_tokens: int) -> int:
        """The longest that any sequence can be after so many more tokens. Any thread may ask."""
        sequences = list(self._sequences.unfinished.values())
        return max(
            (min(len(s.tokens) + num_more_tokens, s.max_length) for s in sequences), default=0
        )

    def resize(self, pools: tuple[CachePool, ...], max_length: int) -> None:
        """Takes new, empty pools, which hold a sequence of `max_length`. It must be asleep."""
        assert self.gate.is_asleep
        self.kv.reset(pools)
        self._max_length = max_length
        self._fit(sorted(self._sequences.unfinished), max_length)

    def abort(self, sequence_ids: Iterable[int]) -> None:
        self.outputs.abort_all(sequence_ids)

    def abort_frontend(self, frontend: int) -> None:
        """Aborts all requests of a frontend that has died."""
        unfinished = self._sequences.unfinished.values()
        self.abort(s.id for s in unfinished if s.request.frontend == frontend)

    def flush(self, tenant: str | None = None, adapters: frozenset[str] | None = None) -> int:
        """Forgets cached prefixes, where None means any. Returns their tokens."""
        return self._sequences.flush_prefixes(FlushCache(tenant, adapters).covers)

    def plan(self, now: float = 0.0) -> Plan:
        """The next step: a token for each sequence that decodes, then prefills or else drafts.

        A plan with no rows needs no commit.
        """
        self._sequences.waiting.now = now
        plan = Plan(num_flushes=self.kv.num_flushes)
        if self.gate.is_stopped:
            return plan
        self.adapters.load_pinned(plan.adapter_loads)
        if self._media:
            self._media.begin_plan()

        running = self._schedule_decodes(plan, is_offline=False, limit=self._config.num_slots)
        budget = prefill_budget(
            self._config, len(running.decodes), running.prefilling, self._sequences.waiting
        )
        admits: _Admits = "none" if running.is_out_of_pages else "online"
        chunks = self._schedule_prefills(plan, running.prefilling, budget, admits)
        has_spare_budget = sum(chunk.num_tokens for chunk in chunks) < budget
        if self._sequences.offline and not chunks:
            chunks = self._schedule_offline(plan, running)

        # A draft model reads every prompt, since any later request may share its pages.
        plan.updates_drafter = bool(chunks) or running.is_out_of_pages
        if running.decodes or chunks:
            self._lay_out(plan, running.decodes, chunks)
        elif running.prefilling and not (self._in_flight or self._encoder_budget(running, budget)):
            running.is_out_of_pages = True  # Prompts have used up a group's pages.

        victim = self._choose_victim(
            is_out_of_pages=running.is_out_of_pages, has_spare_budget=has_spare_budget
        )
        if victim:
            self._sequences.preempt(victim)
            plan.has_preempted = True
        plan.encoder_budget = self._encoder_budget(running, budget)  # A claimant may need it too.
        return plan

    def cache_prefills(self) -> None:
        """Caches the prompts of the oldest plan in flight. Its commit must be the next call.

        This needs no result, and nor does making room for the next prompts. So both are done
        while the device is still busy.
        """
        plan, rows = self._in_flight[0]
        for row in range(plan.num_decode_rows, len(rows)):
            sequence = rows[row]
            if sequence and not sequence.is_finished:
                self.kv.cache_prefill(sequence, plan.seq_lens[row])
        if plan.admissions:
            self.kv.evict_ahead(self._config.step_tokens)

    def commit(self, result: StepResult) -> int:
        """Takes in the result of the oldest plan in flight. Returns the tokens that it gave."""
        plan, rows = self._in_flight.popleft()
        num_generated = self.outputs.process(plan, rows, result)
        self._sequences.free_retired()
        return num_generated

    def check(self) -> None:
        """Asserts that no page, slot or adapter has leaked."""
        self._sequences.check()

    def _fit(self, sequence_ids: Reversible[int], max_length: int) -> None:
        """Has these sequences end at `max_length`, and fails those that are past it."""
        for sequence_id in reversed(sequence_ids):  # As in `abort_all`.
            sequence = self._sequences.unfinished[sequence_id]
            if sequence.max_length <= max_length:
                continue
            if len(sequence.tokens) < max_length:
                sequence.max_length = max_length
                sequence.max_computed_tokens = max_length - 1
            else:
                reason = f"other models have left this one room for only {max_length:,} tokens"
                self.outputs.abort(sequence_id, PrerequisiteError(reason))

    def _schedule_decodes(self, plan: Plan, *, is_offline: bool, limit: int) -> _Running:
        """Schedules a token for each online, or each offline, sequence that is past its prompt."""
        candidates: Iterable[Sequence] = self._sequences.running
        if self._sequences.offline:
            candidates = [s for s in candidates if s.is_offline is is_offline][:limit]
        if self._config.pp_size > 1:
            candidates = self._micro_batch(list(candidates))
        running = _Running()
        for sequence in candidates:
            position = sequence.num_scheduled_tokens
            if position < sequence.num_prefill_tokens:
                running.prefilling.append(sequence)
            elif position < sequence.max_computed_tokens:
                if position % PAGE_SIZE == 0 and not self.kv.reserve_decode(plan, sequence):
                    running.is_out_of_pages = True
                    continue
                sequence.num_scheduled_tokens = position + 1
                running.decodes.append(sequence)
        if running.is_out_of_pages and self.kv.has_full_attention_pages:
            # Another group ran out, and a prefill chunk in flight may free its pages on retiring.
            running.is_out_of_pages = all(each.kind == "decode" for each, _ in self._in_flight)
        return running

    def _encoder_budget(self, running: _Running, online_budget: int) -> int:
        """The tower's share of this step, in prompt tokens. It is 0 if nobody waits for it."""
        if self._media and self._media.has_online_waiting:
            return online_budget
        if not (self._media and self._media.has_offline_waiting):
            return 0
        has_online_decodes = any(not sequence.is_offline for sequence in running.decodes)
        return self._offline_pacer.budget(has_online_decodes=has_online_decodes)

    def _micro_batch(self, candidates: list[Sequence]) -> list[Sequence]:
        """The prefills, and one pipeline stage's share of the decodes that are in no stage."""
        prefilling = [s for s in candidates if s.num_scheduled_tokens < s.num_prefill_tokens]
        ready = [
            s
            for s in candidates
            if s.num_prefill_tokens <= s.num_scheduled_tokens == s.num_computed_tokens
        ]
        decodes_per_stage = cdiv(len(candidates) - len(prefilling), self._config.pp_size)
        return prefilling + ready[:decodes_per_stage]

    def _schedule_offline(self, plan: Plan, running: _Running) -> list[Chunk]:
        """Adds offline work to a step with no online prefill. Its sequences join `running`."""
        budget = self._offline_pacer.budget(has_online_decodes=bool(running.decodes))
        offline = self._schedule_decodes(plan, is_offline=True, limit=budget)
        running.decodes += offline.decodes
        running.prefilling += offline.prefilling
        running.is_out_of_pages |= offline.is_out_of_pages
        must_yield = running.is_out_of_pages or self._sequences.waiting.has_online
        admits: _Admits = "none" if must_yield else "offline"
        budget -= len(offline.decodes)
        return self._schedule_prefills(plan, offline.prefilling, budget, admits)

    def _schedule_prefills(
        self, plan: Plan, prefilling: list[Sequence], budget: int, admits: _Admits
    ) -> list[Chunk]:
        """Spends `budget` tokens on the prompts that have begun, and on newly admitted ones."""
        chunks = []
        in_turn = deque(sorted(prefilling, key=lambda sequence: sequence.account.served))
        while budget > 0:
            sequence = self._next_prefill(plan, in_turn, admits)
            if not sequence:
                break
            num_tokens = sequence.num_prefill_tokens - sequence.num_scheduled_tokens
            if self._config.pools:  # An encoder keeps no KV, and so takes a prompt whole.
                num_tokens = min(num_tokens, budget)
            if self._media and sequence.request.media:
                num_tokens = self._media.limit_chunk(plan, sequence, num_tokens)
                if not num_tokens:
                    continue
            num_tokens = self.kv.reserve(plan, sequence, num_tokens)
            if not num_tokens:
                admits = "none"  # Nobody may take the pages that it waits for.
                continue
            sequence.num_scheduled_tokens += num_tokens
            if not sequence.num_preemptions:  # Nobody pays for being preempted.
                sequence.account.served += num_tokens * sequence.token_cost
            chunks.append(Chunk(sequence, num_tokens))
            budget -= num_tokens
        return chunks

    def _next_prefill(
        self, plan: Plan, prefilling: deque[Sequence], admits: _Admits
    ) -> Sequence | None:
        """A prompt that has begun, unless a tenant that has been served less is waiting."""
        newcomer = None
        if admits != "none" and self._sequences.has_free_slot:
            newcomer = self._prerequisites.first_ready(
                self._sequences.waiting, is_offline=admits == "offline", draining_adapters=set()
            )
        if newcomer:
            goes_first = not prefilling or newcomer.account.served < prefilling[0].account.served
            if goes_first and self._admit(plan, newcomer):
                return newcomer
        return prefilling.popleft() if prefilling else None

    def _admit(self, plan: Plan, sequence: Sequence) -> bool:
        if not self._sequences.admit(sequence, plan):
            return False
        if self._draft_planner:
            self._draft_planner.admit(sequence)
        if not sequence.num_preemptions:
            self.outputs.report_admission(sequence)
        return True

    def _lay_out(self, plan: Plan, decodes: list[Sequence], chunks: list[Chunk]) -> None:
        """Completes a plan that has rows, and counts it as in flight."""
        drafts = {} if plan.updates_drafter else self._schedule_drafts(plan, decodes)
        rows = lay_out_rows(plan, decodes, drafts, chunks)
        if self._shared_prefixes:
            plan.prefixes = self._shared_prefixes.among(rows[: plan.num_decode_rows])
        self._in_flight.append((plan, rows))
        self._offline_pacer.note_step()

    def _schedule_drafts(self, plan: Plan, decodes: list[Sequence]) -> dict[Sequence, list[int]]:
        """The draft tokens that are worth verifying, as far as there are pages for them."""
        if not self._draft_planner:
            return {}
        drafts, plan.updates_drafter = self._draft_planner.choose(decodes)
        for sequence, tokens in drafts.items():
            for index in range(len(tokens)):
                if not self.kv.reserve_decode(plan, sequence):
                    del tokens[index:]
                    break
                sequence.num_scheduled_tokens += 1
        return drafts

    def _choose_victim(self, *, is_out_of_pages: bool, has_spare_budget: bool) -> Sequence | None:
        """The sequence to preempt, if pages ran out or a waiting one has a better claim."""
        running = self._sequences.running
        draining_adapters: set[str] = set()  # Those in the way of an online sequence.
        claimant = None
        if has_spare_budget and not is_out_of_pages:
            claimant = self._prerequisites.first_ready(
                self._sequences.waiting, is_offline=False, draining_adapters=draining_adapters
            )
        if self._sequences.leaving or not running:  # What those free may be enough.
            return None
        if is_out_of_pages:
            on_rank = [s for s in running if s.pages.attn_dp_rank == self.kv.starved_rank]
            return choose_victim(on_rank or running, claimant=None)
        if claimant:
            return choose_victim(running, claimant)
        if not draining_adapters:
            return None
        in_the_way = (
            s for s in running if s.is_offline and s.identity.adapter in draining_adapters
        )
        return next(in_the_way, None)
