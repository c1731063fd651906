"""Goodput under overload, with the real scheduler and a clock that counts its steps."""

import random
from dataclasses import dataclass
from itertools import count

import pytest

from appliance.frontend.generation.patience import CallOutcome, PatienceEstimator
from appliance.protocol.output import FinishReason
from appliance.protocol.request import Patience
from tests.support.rig import Rig, request

OUTPUT = 20


@dataclass(kw_only=True)
class Call:
    """One HTTP call, with a request for each of its prompts."""

    ids: list
    tenant: str
    timeout: float
    sent_at: float
    started_at: float  # The last time at which one of its requests had no token yet.
    answered_at: float | None = None


class Callers:
    """The frontend, and callers who disconnect after so many seconds.

    A step takes 0.04 s, and 0.025 s more for each row. So a request runs for 5 s in a batch of 8.
    """

    def __init__(self, slots=8, learns=True):
        self.rig = Rig(pages=400, slots=slots)
        self.now = 0.0
        self.capacity = slots / (OUTPUT * self._step_seconds(slots))  # Prompts a second.
        self.estimator = PatienceEstimator()
        self.answered = []
        self._learns = learns
        self._open = []
        self._ids = count()
        self._rng = random.Random(0)

    def send(self, tenant="a", timeout=float("inf"), prompts=1):
        self.now += 1e-6
        ids = [next(self._ids) for _ in range(prompts)]
        fields = {"arrived_at": self.now, "patience": self.estimator.patience(tenant)}
        for number in ids:
            output = self._rng.randint(OUTPUT // 2, OUTPUT * 3 // 2)
            self.rig.scheduler.add(request(number, [number], output, tenant, **fields))
        self._open.append(
            Call(ids=ids, tenant=tenant, timeout=timeout, sent_at=self.now, started_at=self.now)
        )

    def run(self, seconds, load=0, **caller):
        """Steps for so long. `load` is the rate of random arrivals, as a multiple of capacity."""
        calls_per_second = load * self.capacity / caller.get("prompts", 1)
        end = self.now + seconds
        next_arrival = self.now
        while self.now < end:
            while calls_per_second and next_arrival <= self.now:
                self.send(**caller)
                next_arrival += self._rng.expovariate(calls_per_second)
            self.rig.step(self.now)
            running = self.rig.scheduler.load().running
            self.now += self._step_seconds(running)
            self._open = [call for call in self._open if not self._end_if_due(call, running)]

    def goodput(self, since, prompts=1):
        """Returns the rate of answered prompts, as a fraction of capacity."""
        answers = [call for call in self.answered if call.answered_at > since]
        return len(answers) * prompts / (self.now - since) / self.capacity

    def _step_seconds(self, rows):
        return 0.04 + 0.025 * rows

    def _end_if_due(self, call, running):
        """Ends a call that is answered or has timed out, and says whether it did."""
        replies = [self.rig.replies[i] for i in call.ids]
        if not all(reply.tokens for reply in replies):
            call.started_at = self.now
        is_answered = all(
            reply.last and reply.last.finish is FinishReason.LENGTH for reply in replies
        )
        if is_answered:
            call.answered_at = self.now
            self.answered.append(call)
        elif self.now - call.sent_at >= call.timeout:
            self.rig.scheduler.abort(call.ids)
        else:
            return False
        outcome = CallOutcome(
            submitted_at=call.sent_at,
            started_at=call.started_at,
            ended_at=self.now,
            is_disconnect=not is_answered,
        )
        if self._learns:
            self.estimator.observe(call.tenant, outcome, running)
        return True


def test_the_oldest_first_would_answer_almost_nobody():
    callers = Callers(learns=False)
    callers.run(200, load=3, timeout=12)
    assert callers.goodput(since=50) < 0.1


@pytest.mark.parametrize(("load", "prompts"), [(1.3, 1), (2, 1), (3, 1), (10, 1), (3, 4)])
def test_goodput_holds_under_overload(load, prompts):
    callers = Callers()
    callers.run(300, load=load, timeout=12 if prompts == 1 else 20, prompts=prompts)
    assert callers.goodput(since=50, prompts=prompts) > 0.8


@pytest.mark.parametrize("load", [2, 3, 10])
def test_goodput_holds_where_a_full_batch_is_slower_than_callers_wait(load):
    callers = Callers(slots=36)  # A request would run for 19 s.
    callers.run(300, load=load, timeout=12)
    assert callers.goodput(since=60) > 0.8


def test_the_batch_is_full_again_for_a_caller_who_waits():
    callers = Callers(slots=36)
    callers.run(100, load=3, timeout=12)
    assert callers.rig.scheduler.load().running < 24
    for _ in range(200):
        callers.send()
    callers.run(30)
    assert callers.rig.scheduler.load().running > 30


def test_a_caller_who_waits_gets_everything_even_among_those_who_do_not():
    callers = Callers()
    callers.run(50, load=3, timeout=12)
    for _ in range(200):
        callers.send()
    callers.run(200 / callers.capacity + 40, load=3, timeout=12)
    assert len([call for call in callers.answered if call.timeout > 12]) == 200


def test_one_tenants_disconnects_leave_anothers_order_alone():
    callers = Callers()
    for _ in range(100):
        callers.run(1, load=3, timeout=12)
        callers.send("b")
    calls = [call for call in callers.answered if call.tenant == "b"]
    assert len(calls) > 50
    assert callers.estimator.patience("b") is None
    overtaken = [
        earlier
        for earlier in calls
        for later in calls
        if earlier.sent_at < later.sent_at and earlier.answered_at > later.answered_at + 7.5
    ]
    assert overtaken == []  # By more than the longest run.


@pytest.mark.parametrize(
    ("expires_at", "order"), [(100, [0, 3, 2, 1]), (5, [0, 1, 2, 3])], ids=["known", "forgotten"]
)
def test_the_newest_goes_first_but_never_past_a_higher_priority(expires_at, order):
    rig = Rig(slots=1)
    patience = Patience(safe_wait=1, longest_wait=20, expires_at=expires_at)
    for number in range(4):
        priority = 1 if number == 0 else 0
        fields = {"arrived_at": 1 + 3 * number, "priority": priority, "patience": patience}
        rig.scheduler.add(request(number, [number], **fields))
    while not rig.scheduler.is_idle:
        rig.step(now=10)
    assert [a.request.id for plan in rig.plans for a in plan.admissions] == order


def test_callers_who_leave_a_reply_that_hardly_queued_teach_nothing():
    estimator = PatienceEstimator()
    for at in range(10):
        outcome = CallOutcome(
            submitted_at=at, started_at=at + 0.1, ended_at=at + 5, is_disconnect=True
        )
        estimator.observe("a", outcome, running=1)
    assert estimator.patience("a") is None
