"""Drives a scheduler with a fake device, whose KV cell is a hash of its context."""

import random
from collections import defaultdict, deque
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from appliance.config.engine import DraftingConfig, SchedulerConfig
from appliance.distributed.worker_links import Workers
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.offload.host_table import HostTable
from appliance.kv_cache.offload.page_store import PageStore
from appliance.protocol.kv_events import BlockStored
from appliance.protocol.output import TokenLogprobs
from appliance.protocol.plan import (
    NO_ADAPTER,
    NO_TOKEN,
    PAGE_SIZE,
    PREFIX_UNIT,
    REJECTED,
    PrerequisiteError,
    StepResult,
    pages_for,
)
from appliance.protocol.request import Identity, Request, Sampling
from appliance.scheduler.scheduler import Scheduler
from appliance.scheduler.sequence import Account, Sequence
from tests.support.engine import FREE_DRAFTS, Reply

VOCABULARY, ARENA = 5, 12


def origin(tenant, adapter):
    return len(tenant) + sum(adapter.encode())


def cells(tokens, tenant, adapter=""):
    chain = [origin(tenant, adapter)]
    for token in tokens:
        chain.append(hash((chain[-1], token)))
    return chain[1:]


def choose(context, seed):
    return hash((tuple(context), seed)) % VOCABULARY


def naive(request, index):
    seed, tokens = (
        Sequence(request, index, request.identity, 0, Account()).seed,
        list(request.prompt),
    )
    for _ in range(request.sampling.max_tokens):
        tokens.append(
            choose(cells(tokens, request.identity.tenant, request.identity.adapter), seed)
        )
        if tokens[-1] in request.sampling.stop_ids:
            break
    return tokens[len(request.prompt) :]


class Rig:
    def __init__(
        self,
        pages=64,
        slots=8,
        step_tokens=64,
        depth=1,
        share=True,
        adapter_slots=4,
        read_steps=0,
        drafter=None,
        costs=FREE_DRAFTS,
        window=0,
        window_pages=0,
        attn_dp_size=1,
        stages=1,
        host_pages=0,
        pace=0,
    ):
        """`drafter` is "lookup", or the share of a draft model's tokens that are right."""
        drafting = None if drafter is None else DraftingConfig(5, drafter != "lookup", costs)
        self.config = SchedulerConfig(
            pages,
            slots,
            step_tokens,
            share,
            adapter_slots,
            ARENA,
            True,
            drafting,
            window,
            window_pages,
            attn_dp_size,
            stages,
            pace,
            groups_rows=True,
        )
        self.drafter, self.rng = drafter, random.Random(0)
        table, self.host, self.announced = HostTable(host_pages), defaultdict(dict), {}
        self.trail = KVCacheEvents(lambda: "weights", table, True, True) if host_pages else None
        self.store = PageStore(table, SimpleNamespace(page_bytes=1, save=self.save), Workers(), [])
        self.scheduler = Scheduler(self.config, self.fetch, None, self.trail)
        self.arena, self.stretches = [""] * ARENA, {NO_ADAPTER: slice(0, 0)}
        self.read_steps, self.reads, self.loads = read_steps, [], 0
        self.depth = stages if stages > 1 else depth
        self.kv = defaultdict(lambda: [None] * PAGE_SIZE)
        self.window_kv = defaultdict(lambda: [None] * PAGE_SIZE)
        self.seats, self.tables, self.window_tables = {}, {}, defaultdict(dict)
        self.in_flight = deque()
        self.replies = defaultdict(Reply)
        self.finished, self.plans = [], []

    def fetch(self, name):
        """An adapter's content is its name."""
        self.reads.append([self.read_steps, name, Future()])
        return self.reads[-1][2]

    def step(self, now=0.0):
        for read in self.reads:
            read[0] -= 1
            if read[0] == -1 and read[1] == "unreadable":
                read[2].set_exception(PrerequisiteError("unreadable"))
            elif read[0] == -1:
                read[2].set_result(SimpleNamespace(size=len(read[1]), values=read[1]))
        if self.trail:
            self.follow_trail(self.trail)
        plan = self.scheduler.plan(now)
        for slot, offset, adapter in plan.loads:
            self.stretches[slot] = slice(offset, offset + adapter.size)
            self.arena[self.stretches[slot]] = adapter.values
            self.loads += 1
        assert plan.slots or not (plan.admissions or plan.grants)
        if plan.slots:
            if self.config.stages > 1:  # No step in flight has sampled yet.
                sampling = {
                    s
                    for earlier in self.plans[len(self.plans) - len(self.in_flight) :]
                    for s in earlier.slots
                }
                assert sampling.isdisjoint(plan.slots[: plan.decode_rows])
            self.plans.append(plan)
            self.in_flight.append(self.run(plan))
        while len(self.in_flight) > (self.depth - 1 if plan.slots else 0):
            self.scheduler.publish()
            self.scheduler.commit(self.in_flight.popleft())
        for output in self.scheduler.take_outputs().get(0, []):
            self.replies[output.id].add(output)
            self.finished += [output.id] if output.finish else []
        self.scheduler.check()

    def follow_trail(self, trail):
        self.store.table.unpin(trail.restoring)
        self.store.save(trail.offers)
        for event in trail.events:  # As a router does.
            if isinstance(event, BlockStored):
                parent = event.parent_block_hash
                assert parent is None or parent in self.announced
                assert len(event.token_ids) == PAGE_SIZE * len(event.block_hashes)
                assert self.announced.keys().isdisjoint(event.block_hashes)
                self.announced |= dict(
                    zip(event.block_hashes, [parent, *event.block_hashes], strict=False)
                )
            else:
                for gone in getattr(event, "block_hashes", list(self.announced)):
                    del self.announced[gone]
                assert set(self.announced.values()) <= {None, *self.announced}
        trail.restoring, trail.offers, trail.events = [], [], []

    def save(self, moves):
        for slot, page, window_page in moves:
            self.host[slot] = {"main": list(self.kv[page]) if page else self.host[slot]["main"]}
            if window_page:
                self.host[slot]["window"] = list(self.window_kv[window_page])

    def drain(self):
        for _ in range(20_000):
            self.step()
            if self.scheduler.idle:
                load = self.scheduler.load()
                assert (load.running, load.waiting) == (0, 0)
                assert (load.kv_tokens_in_use, load.window_tokens_in_use) == (0, 0)
                return
        pytest.fail("the scheduler made no progress")

    def run(self, plan):
        assert sum(plan.counts) - plan.drafts <= self.config.step_tokens + self.config.slots
        assert [count > 1 for count in plan.counts] == [
            row >= plan.short_rows for row in range(len(plan.slots))
        ]
        for admission in plan.admissions:
            self.seats[admission.slot] = [admission, list(admission.tokens), admission.computed]
        for slot, first, pages, is_window in plan.grants:
            if is_window:
                self.window_tables[slot] |= dict(enumerate(pages, first))
            else:
                self.tables[slot] = (self.tables[slot][:first] if first else []) + pages
        for source, target in plan.copies:
            self.kv[target] = list(self.kv[source])
        for source, target in plan.window_copies:
            self.window_kv[target] = list(self.window_kv[source])
        for slot, page, window_page in plan.restores:
            self.kv[page] = list(self.host[slot]["main"])
            if window_page:
                self.window_kv[window_page] = list(self.host[slot]["window"])
        self.check_prefixes(plan)
        result, drafts = StepResult([]), {}
        for row, chain in plan.chains.items():
            drafts |= dict(enumerate(chain, row + 1))
        for row, (slot, count) in enumerate(zip(plan.slots, plan.counts, strict=True)):
            admission, tokens, start = self.seats[slot]
            table = self.tables[slot]
            assert {(page - 1) // self.config.pages for page in table} == {admission.attn_dp_rank}
            if row in drafts and not self.stands(drafts[row], result.tokens[-1]):
                page, offset = divmod(plan.ends[row] - 1, PAGE_SIZE)
                self.kv[table[page]][offset] = "rejected"
                if self.config.window:
                    self.window_kv[self.window_tables[slot][page]][offset] = "rejected"
                result.tokens.append(REJECTED)
                continue
            end = self.seats[slot][2] = start + count
            assert end == plan.ends[row] or (self.config.drafting and end < plan.ends[row])
            if row >= plan.short_rows:
                assert plan.prefill_pages[row - plan.short_rows] == table[: pages_for(end)]
            context = [self.kv[table[i // PAGE_SIZE]][i % PAGE_SIZE] for i in range(start)]
            adapter = "".join(self.arena[self.stretches[admission.adapter]])
            assert adapter == admission.request.identity.adapter
            for i in range(start, end):
                previous = (
                    context[-1] if context else origin(admission.request.identity.tenant, adapter)
                )
                context.append(hash((previous, tokens[i])))
                self.kv[table[i // PAGE_SIZE]][i % PAGE_SIZE] = context[-1]
            if self.config.window:
                self.slide(self.window_tables[slot], context, start)
            result.tokens.append(choose(context, admission.seed))
            if end >= len(admission.tokens):
                tokens.append(result.tokens[-1])
            for span in (span for span in plan.spans if span.row == row):
                assert start <= span.start < span.stop <= end
                result.prompt_logprobs[row] = [
                    TokenLogprobs(c, [], [], []) for c in context[span.start : span.stop]
                ]
        return result

    def check_prefixes(self, plan):
        """What the first row's pages hold must be what each row's own do."""
        rows = [row for prefix in plan.prefixes for row in prefix.rows]
        assert len(set(rows)) == len(rows) and all(row < plan.decode_rows for row in rows)
        for length, members in plan.prefixes:
            slots = [plan.slots[row] for row in members]
            first, *others = (
                [self.kv[page] for page in self.tables[slot][: length // PAGE_SIZE]]
                for slot in slots
            )
            assert length and not length % PREFIX_UNIT and others == [first] * len(others)
            assert all(length <= self.seats[slot][2] for slot in slots)

    def slide(self, table, context, start):
        """A windowed layer writes all its new cells, and only then reads."""
        for i in range(start, len(context)):
            self.window_kv[table[i // PAGE_SIZE]][i % PAGE_SIZE] = context[i]
        for i in range(max(start + 1 - self.config.window, 0), len(context)):
            assert self.window_kv[table[i // PAGE_SIZE]][i % PAGE_SIZE] == context[i]

    def stands(self, draft, sample):
        if sample == REJECTED:
            return False
        return self.rng.random() < self.drafter if draft == NO_TOKEN else draft == sample


def request(id, prompt, count=4, tenant="", **fields):
    return Request(id, list(prompt), Sampling(count), **{"identity": Identity(tenant)} | fields)
