"""Drives a scheduler with a fake device, whose KV cell is a hash of its context."""

from collections import defaultdict, deque

import pytest

from appliance.config.engine import SchedulerConfig
from appliance.protocol.output import Score
from appliance.protocol.plan import PAGE_SIZE, StepResult, pages_for
from appliance.protocol.request import Identity, Request, Sampling
from appliance.scheduler.scheduler import Scheduler
from appliance.scheduler.sequence import Account, Sequence
from tests.support.engine import Reply

VOCABULARY = 5


def cells(tokens, tenant):
    chain = [len(tenant)]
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
        tokens.append(choose(cells(tokens, request.identity.tenant), seed))
        if tokens[-1] in request.sampling.stop_ids:
            break
    return tokens[len(request.prompt) :]


class Rig:
    def __init__(self, pages=64, slots=8, step_tokens=64, depth=1, share=True):
        self.config = SchedulerConfig(pages, slots, step_tokens, share)
        self.scheduler = Scheduler(self.config)
        self.depth = depth
        self.kv = defaultdict(lambda: [None] * PAGE_SIZE)
        self.seats, self.tables = {}, {}
        self.in_flight = deque()
        self.replies = defaultdict(Reply)
        self.finished, self.plans = [], []

    def step(self):
        plan = self.scheduler.plan()
        if plan.slots:
            self.plans.append(plan)
            self.in_flight.append(self.run(plan))
        while len(self.in_flight) > (self.depth - 1 if plan.slots else 0):
            self.scheduler.commit(self.in_flight.popleft())
        for output in self.scheduler.take_outputs().get(0, []):
            self.replies[output.id].add(output)
            self.finished += [output.id] if output.finish else []
        self.scheduler.check()

    def drain(self):
        for _ in range(20_000):
            self.step()
            if self.scheduler.idle:
                load = self.scheduler.load()
                assert (load.running, load.waiting, load.kv_tokens_in_use) == (0, 0, 0)
                return
        pytest.fail("the scheduler made no progress")

    def run(self, plan):
        assert sum(plan.counts) <= self.config.step_tokens + self.config.slots
        assert [count > 1 for count in plan.counts] == [
            row >= plan.short_rows for row in range(len(plan.slots))
        ]
        for admission in plan.admissions:
            self.seats[admission.slot] = [admission, list(admission.tokens), admission.computed]
        for slot, first, pages in plan.grants:
            self.tables[slot] = (self.tables[slot][:first] if first else []) + pages
        for source, target in plan.copies:
            self.kv[target] = list(self.kv[source])
        result = StepResult([])
        for row, (slot, count) in enumerate(zip(plan.slots, plan.counts, strict=True)):
            admission, tokens, start = self.seats[slot]
            end = self.seats[slot][2] = start + count
            table = self.tables[slot]
            assert end == plan.ends[row]
            if row >= plan.short_rows:
                assert plan.long_pages[row - plan.short_rows] == table[: pages_for(end)]
            context = [self.kv[table[i // PAGE_SIZE]][i % PAGE_SIZE] for i in range(start)]
            for i in range(start, end):
                previous = context[-1] if context else len(admission.request.identity.tenant)
                context.append(hash((previous, tokens[i])))
                self.kv[table[i // PAGE_SIZE]][i % PAGE_SIZE] = context[-1]
            result.tokens.append(choose(context, admission.seed))
            if end >= len(admission.tokens):
                tokens.append(result.tokens[-1])
            for span in (span for span in plan.spans if span.row == row):
                assert start <= span.start < span.stop <= end
                result.prompt_scores[row] = [
                    Score(c, [], []) for c in context[span.start : span.stop]
                ]
        return result


def request(id, prompt, count=4, tenant="", **fields):
    return Request(id, list(prompt), Sampling(count), **{"identity": Identity(tenant)} | fields)
