"""Drives a scheduler with a fake device, whose KV cells and states are hashes of their context."""

import random
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from appliance.config.cache_groups import (
    MAX_SNAPSHOT_LAG,
    CachePool,
    FullAttentionSpec,
    RecurrentStateSpec,
    SlidingWindowSpec,
    StateLimits,
    state_pool,
)
from appliance.config.engine import DraftingConfig, SchedulerConfig
from appliance.config.model import AttentionSpec
from appliance.config.recurrent import ShortConvSpec
from appliance.distributed.worker_links import Workers
from appliance.kv_cache.connector import KVConnector
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.offload.host_table import HostTable
from appliance.kv_cache.offload.page_store import PageStore
from appliance.kv_cache.offload.queue import OffloadQueue
from appliance.protocol.kv_events import BlockStored
from appliance.protocol.output import TokenLogprobs
from appliance.protocol.plan import (
    FULL_ATTENTION,
    NO_ADAPTER,
    NO_TOKEN,
    NULL_PAGE,
    PAGE_SIZE,
    PREFIX_UNIT,
    REJECTED,
    Admission,
    PrerequisiteError,
    StepResult,
    pages_for,
)
from appliance.protocol.request import Identity, Request, Sampling
from appliance.scheduler.scheduler import Scheduler
from appliance.scheduler.sequence import sample_seed
from tests.support.engine import FREE_DRAFTS, Reply

VOCABULARY = 5
ARENA = 12


def first_context(tenant, adapter):
    return len(tenant) + sum(adapter.encode())


def cells(tokens, tenant, adapter=""):
    """The KV of each of these tokens."""
    contexts = [first_context(tenant, adapter)]
    for token in tokens:
        contexts.append(hash((contexts[-1], token)))
    return contexts[1:]


def sample(context, seed):
    return hash((tuple(context), seed)) % VOCABULARY


def naive_output(request, index):
    """The output of one of a request's sequences, computed with no scheduler and no cache."""
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_tokens):
        context = cells(tokens, request.identity.tenant, request.identity.adapter)
        tokens.append(sample(context, sample_seed(request, index)))
        if tokens[-1] in request.sampling.stop_ids:
            break
    return tokens[len(request.prompt) :]


def request(id, prompt, count=4, tenant="", **fields):
    return Request(id, list(prompt), Sampling(count), **{"identity": Identity(tenant)} | fields)


def window_spec(window, is_hybrid=False):
    rewind_tokens = MAX_SNAPSHOT_LAG if is_hybrid else PAGE_SIZE
    attention = AttentionSpec(1, 1, 1, window=window)
    return SlidingWindowSpec(attention=attention, layers=(), rewind_tokens=rewind_tokens)


def cache_pools(pages, windows, snapshots=0):
    """`windows` maps the window of each sliding-window group to its number of pages."""
    pools = [CachePool(FullAttentionSpec(attention=AttentionSpec(1, 1, 1), layers=()), pages)]
    for window, num_pages in windows.items():
        pools.append(CachePool(window_spec(window, bool(snapshots)), num_pages))
    if snapshots:
        mixer = ShortConvSpec(conv_channels=1, conv_width=2)
        spec = RecurrentStateSpec(layers=(), mixer=mixer, max_drafts=5, limits=StateLimits())
        pools.append(CachePool(spec, snapshots))
    return tuple(pools)


@dataclass
class Slot:
    admission: Admission
    tokens: list
    num_computed: int
    # A hybrid's state has seen `state_length` tokens. Accepted drafts follow a step later.
    state: object = None
    state_length: int = 0


class FakeDevice:
    """Runs plans as the model runner would, and asserts that each row reads its own context."""

    def __init__(self, config, draft_accuracy):
        self.config = config
        self.draft_accuracy = draft_accuracy
        self.rng = random.Random(0)
        self.kv = defaultdict(lambda: [None] * PAGE_SIZE)  # By cache group and page.
        self.host = {}  # By cache group and host slot.
        self.page_tables = defaultdict(dict)  # By cache group and slot.
        self.slots = {}
        self.snapshots = {}  # By page.
        self.is_hybrid = state_pool(config.pools) is not None
        self.num_kv_groups = len(config.pools) - self.is_hybrid
        self.arena = [""] * ARENA
        self.adapter_ranges = {NO_ADAPTER: slice(0, 0)}

    def load_adapter(self, slot, offset, adapter):
        self.adapter_ranges[slot] = slice(offset, offset + adapter.size)
        self.arena[self.adapter_ranges[slot]] = adapter.values

    def save(self, moves):
        for host_slot, pages, snapshot_slots in moves:
            for slot in snapshot_slots:
                self.host |= {(group, slot): None for group in range(self.num_kv_groups)}
                self.host["snapshot", slot] = self.snapshots[pages[-1]]
            if not snapshot_slots:
                self.host["snapshot", host_slot] = None
            for group, page in enumerate(pages[: self.num_kv_groups]):
                if page != NULL_PAGE:
                    self.host[group, host_slot] = list(self.kv[group, page])
                elif pages[FULL_ATTENTION] != NULL_PAGE:  # The slot has a new owner.
                    self.host.pop((group, host_slot), None)

    def run(self, plan):
        config = self.config
        assert plan.num_tokens - plan.num_draft_tokens <= config.step_tokens + config.num_slots
        is_prefill = [row >= plan.num_single_token_rows for row in range(len(plan.slots))]
        assert [query_len > 1 for query_len in plan.query_lens] == is_prefill
        self.apply(plan)
        self.check_prefixes(plan)
        drafts = {}
        for row, tokens in plan.draft_tokens.items():
            drafts |= dict(enumerate(tokens, row + 1))
        result = StepResult([])
        for row, slot in enumerate(plan.slots):
            pages = self.page_tables[FULL_ATTENTION, slot].values()
            ranks = {(page - 1) // config.pools[FULL_ATTENTION].num_pages for page in pages}
            assert ranks == {self.slots[slot].admission.attn_dp_rank}
            if row in drafts and not self.is_accepted(drafts[row], result.tokens[-1]):
                self.write(slot, plan.seq_lens[row] - 1, "rejected")
                result.tokens.append(REJECTED)
            else:
                self.run_row(plan, row, result)
        return result

    def apply(self, plan):
        for admission in plan.admissions:
            tokens = list(admission.tokens)
            self.slots[admission.slot] = Slot(admission, tokens, admission.num_computed_tokens)
            self.page_tables[FULL_ATTENTION, admission.slot] = {}
        for slot, group, first, pages in plan.grants:
            self.page_tables[group, slot] |= dict(enumerate(pages, first))
        for group, source, target in plan.copies:
            self.kv[group, target] = list(self.kv[group, source])
        for host_slot, pages, snapshot_slots in plan.restores:
            for group, page in enumerate(pages[: self.num_kv_groups]):
                if page != NULL_PAGE:
                    self.kv[group, page] = list(self.host[group, host_slot])
            if snapshot_slots:
                (self.snapshots[pages[-1]],) = {self.host["snapshot", s] for s in snapshot_slots}
        for slot, page, length in plan.state_loads:
            self.slots[slot].state = self.snapshots[page]
            self.slots[slot].state_length = length

    def run_row(self, plan, row, result):
        slot = plan.slots[row]
        state = self.slots[slot]
        identity = state.admission.request.identity
        start = state.num_computed
        end = state.num_computed = start + plan.query_lens[row]
        assert end == plan.seq_lens[row] or (self.config.drafting and end < plan.seq_lens[row])
        if row >= plan.num_single_token_rows:
            pages = list(self.page_tables[FULL_ATTENTION, slot].values())
            assert plan.prefill_pages[row - plan.num_single_token_rows] == pages[: pages_for(end)]
        adapter = "".join(self.arena[self.adapter_ranges[state.admission.adapter_slot]])
        assert adapter == identity.adapter

        context = self.read(FULL_ATTENTION, slot, range(start))
        for position in range(start, end):
            previous = context[-1] if context else first_context(identity.tenant, adapter)
            context.append(hash((previous, state.tokens[position])))
            self.write(slot, position, context[-1])
        # A layer writes all its new cells, and only then reads its window.
        for group, pool in enumerate(self.config.pools[1 : self.num_kv_groups], 1):
            first_seen = max(start + 1 - pool.spec.window, 0)
            assert self.read(group, slot, range(first_seen, end)) == context[first_seen:]
        is_draft = row > 0 and plan.slots[row - 1] == slot
        if self.is_hybrid and not is_draft:
            self.advance_state(plan, row, context)

        result.tokens.append(sample(context, state.admission.seed))
        if end >= len(state.admission.tokens):
            state.tokens.append(result.tokens[-1])
        for span in (span for span in plan.prompt_logprob_spans if span.row == row):
            assert start <= span.start < span.stop <= end
            result.prompt_logprobs[row] = [
                TokenLogprobs(cell, [], [], []) for cell in context[span.start : span.stop]
            ]

    def advance_state(self, plan, row, context):
        """The state after a token is that token's KV cell. A prefill saves it only where told."""
        slot = plan.slots[row]
        own = self.slots[slot]
        assert own.state == (context[own.state_length - 1] if own.state_length else None)
        num_pending = len(context) - plan.query_lens[row] - own.state_length
        assert 0 <= num_pending <= (5 if row < plan.num_decode_rows else 0)
        table = self.page_tables[self.num_kv_groups, slot]
        for length in range(own.state_length + 1, len(context) + 1):
            page = NULL_PAGE if length % PAGE_SIZE else table[length // PAGE_SIZE - 1]
            if plan.query_lens[row] > 1:
                assert ((row, length) in plan.snapshots) == (page != NULL_PAGE)
            self.snapshots[page] = context[length - 1]
        own.state = context[-1]
        own.state_length = len(context)

    def read(self, group, slot, positions):
        table = self.page_tables[group, slot]
        return [self.kv[group, table[at // PAGE_SIZE]][at % PAGE_SIZE] for at in positions]

    def write(self, slot, position, cell):
        index, offset = divmod(position, PAGE_SIZE)
        for group in range(self.num_kv_groups):
            self.kv[group, self.page_tables[group, slot][index]][offset] = cell

    def check_prefixes(self, plan):
        """What the first row's pages hold must be what each row's own do."""
        rows = [row for prefix in plan.prefixes for row in prefix.rows]
        assert len(set(rows)) == len(rows) and all(row < plan.num_decode_rows for row in rows)
        for length, members in plan.prefixes:
            slots = [plan.slots[row] for row in members]
            first, *others = (self.read(FULL_ATTENTION, slot, range(length)) for slot in slots)
            assert length and not length % PREFIX_UNIT and others == [first] * len(others)
            assert all(length <= self.slots[slot].num_computed for slot in slots)

    def is_accepted(self, draft, sampled):
        if sampled == REJECTED:
            return False
        return self.rng.random() < self.draft_accuracy if draft == NO_TOKEN else draft == sampled


class Rig:
    """A scheduler, a fake device, and the loop between them."""

    def __init__(
        self,
        pages=64,
        slots=8,
        step_tokens=64,
        depth=1,
        prefix_caching=True,
        adapter_slots=4,
        read_steps=0,
        drafter=None,
        costs=FREE_DRAFTS,
        windows=None,
        snapshots=0,
        attn_dp_size=1,
        pp_size=1,
        host_pages=0,
        pace=0,
        burst_tokens=0,
        min_saved_tokens=8192,
    ):
        """`drafter` is "ngram", or the share of a draft model's tokens that are right."""
        drafting = None
        if drafter is not None:
            drafting = DraftingConfig(length=5, has_model=drafter != "ngram", costs=costs)
        self.config = SchedulerConfig(
            pools=cache_pools(pages, windows or {}, snapshots),
            num_slots=slots,
            step_tokens=step_tokens,
            pace=pace,
            burst_tokens=burst_tokens,
            enable_prefix_caching=prefix_caching,
            shared_prefix_min_saved_tokens=min_saved_tokens,
            adapter_slots=adapter_slots,
            adapter_space=ARENA,
            drafting=drafting,
            attn_dp_size=attn_dp_size,
            pp_size=pp_size,
        )
        self.device = FakeDevice(self.config, drafter)
        table = HostTable(host_pages, slots_per_snapshot=2 if snapshots else 0)
        host = SimpleNamespace(page_bytes=1, save=self.device.save)
        self.store = PageStore(table, host, Workers(), [])
        self.connector = None
        if host_pages:
            self.connector = KVConnector(
                namespace=lambda: "weights",
                events=KVCacheEvents(),
                offload=OffloadQueue(table, saves=True),
            )
        self.scheduler = Scheduler(
            self.config,
            fetch_adapter=self.fetch_adapter,
            fetch_grammar=None,
            clock=float,
            connector=self.connector,
        )
        self.depth = pp_size if pp_size > 1 else depth
        self.read_steps = read_steps
        self.reads = []
        self.num_adapter_loads = 0
        self.announced = {}  # What a router knows: each block's parent, by its hash.
        self.in_flight = deque()
        self.replies = defaultdict(Reply)
        self.finished = []
        self.plans = []

    def fetch_adapter(self, name):
        """An adapter's content is its name, and reading it takes `read_steps`."""
        self.reads.append(SimpleNamespace(steps=self.read_steps, name=name, future=Future()))
        return self.reads[-1].future

    def step(self, now=0.0):
        self.advance_reads()
        if self.connector:
            self.drain_connector()
        plan = self.scheduler.plan(now)
        for load in plan.adapter_loads:
            self.device.load_adapter(*load)
            self.num_adapter_loads += 1
        assert plan.slots or not (plan.admissions or plan.grants)
        if plan.slots:
            if self.config.pp_size > 1:  # No step in flight has sampled yet.
                in_flight = self.plans[len(self.plans) - len(self.in_flight) :]
                unsampled = {slot for earlier in in_flight for slot in earlier.slots}
                assert unsampled.isdisjoint(plan.slots[: plan.num_decode_rows])
            self.plans.append(plan)
            self.in_flight.append(self.device.run(plan))
        while len(self.in_flight) > (self.depth - 1 if plan.slots else 0):
            self.scheduler.cache_prefills()
            self.scheduler.commit(self.in_flight.popleft())
        for output in self.scheduler.outputs.take().get(0, []):
            self.replies[output.id].add(output)
            if output.finish:
                self.finished.append(output.id)
        self.scheduler.check()

    def drain(self):
        for _ in range(20_000):
            self.step()
            if self.scheduler.is_idle:
                load = self.scheduler.load()
                assert (load.running, load.waiting, load.kv_tokens_in_use) == (0, 0, 0)
                assert not any([*load.group_tokens_in_use.values(), load.snapshots_in_use])
                return
        pytest.fail("the scheduler made no progress")

    def advance_reads(self):
        for read in self.reads:
            read.steps -= 1
            if read.steps == -1 and read.name == "unreadable":
                read.future.set_exception(PrerequisiteError("unreadable"))
            elif read.steps == -1:
                read.future.set_result(SimpleNamespace(size=len(read.name), values=read.name))

    def drain_connector(self):
        """Does what the offloader and a KV-aware router do."""
        self.connector.offload.unpin_restored()
        self.store.save(self.connector.offload.take_offers())
        for event in self.connector.events.drain():
            if isinstance(event, BlockStored):
                parent = event.parent_block_hash
                assert parent is None or parent in self.announced
                assert len(event.token_ids) == PAGE_SIZE * len(event.block_hashes)
                assert self.announced.keys().isdisjoint(event.block_hashes)
                parents = [parent, *event.block_hashes]
                self.announced |= dict(zip(event.block_hashes, parents, strict=False))
            else:
                for gone in getattr(event, "block_hashes", list(self.announced)):
                    del self.announced[gone]
                assert set(self.announced.values()) <= {None, *self.announced}
