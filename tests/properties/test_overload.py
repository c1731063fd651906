"""Goodput under overload, with the real scheduler and a clock that counts its steps."""

import random
from itertools import count

import pytest

from appliance.frontend.generation.patience import CallOutcome, PatienceEstimator
from appliance.protocol.output import FinishReason
from appliance.protocol.request import Patience
from tests.support.rig import Rig, request

OUTPUT = 20


class Callers:
    """Plays the frontend, and callers who hang up after so many seconds.

    A step takes 0.04 s, and 0.025 s more for each row. So a request runs for 5 s in a batch of 8.
    """

    def __init__(self, slots=8, learns=True):
        self.rig, self.now = Rig(pages=400, slots=slots), 0.0
        self.capacity = slots / (OUTPUT * self._step_seconds(slots))  # Prompts a second.
        self.estimator, self.answered = PatienceEstimator(), []  # (tenant, timeout, sent, answered)
        self._learns, self._open, self._ids, self._rng = learns, [], count(), random.Random(0)

    def send(self, tenant="a", timeout=float("inf"), prompts=1):
        self.now += 1e-6
        ids = [next(self._ids) for _ in range(prompts)]
        fields = {"arrived_at": self.now, "patience": self.estimator.patience(tenant)}
        for number in ids:
            output = self._rng.randint(OUTPUT // 2, OUTPUT * 3 // 2)
            self.rig.scheduler.add(request(number, [number], output, tenant, **fields))
        self._open.append({"ids": ids, "tenant": tenant, "timeout": timeout, "sent": self.now})

    def run(self, seconds, load=0, **caller):
        """`load` is the rate of random arrivals, as a multiple of capacity."""
        rate, end, due = (
            load * self.capacity / caller.get("prompts", 1),
            self.now + seconds,
            self.now,
        )
        while self.now < end:
            while rate and due <= self.now:
                self.send(**caller)
                due += self._rng.expovariate(rate)
            self.rig.step(self.now)
            running = self.rig.scheduler.load().running
            self.now += self._step_seconds(running)
            self._open = [call for call in self._open if not self._ends(call, running)]

    def goodput(self, since, prompts=1):
        answers = sum(at > since for *_, at in self.answered)
        return answers * prompts / (self.now - since) / self.capacity

    def _step_seconds(self, rows):
        return 0.04 + 0.025 * rows

    def _ends(self, call, running):
        replies = [self.rig.replies[i] for i in call["ids"]]
        if not all(reply.tokens for reply in replies):
            call["started"] = self.now
        is_answered = all(
            reply.last and reply.last.finish is FinishReason.LENGTH for reply in replies
        )
        if is_answered:
            self.answered.append((call["tenant"], call["timeout"], call["sent"], self.now))
        elif self.now - call["sent"] >= call["timeout"]:
            self.rig.scheduler.abort(call["ids"])
        else:
            return False
        ending = CallOutcome(
            submitted_at=call["sent"],
            started_at=call.get("started", call["sent"]),
            ended_at=self.now,
            is_disconnect=not is_answered,
        )
        if self._learns:
            self.estimator.observe(call["tenant"], ending, running)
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
    assert sum(timeout > 12 for _, timeout, *_ in callers.answered) == 200


def test_one_tenants_hang_ups_leave_anothers_order_alone():
    callers = Callers()
    for _ in range(100):
        callers.run(1, load=3, timeout=12)
        callers.send("b")
    own = [(sent, at) for tenant, _, sent, at in callers.answered if tenant == "b"]
    assert len(own) > 50
    assert callers.estimator.patience("b") is None
    overtaken = [a for a, a_at in own for b, b_at in own if a < b and a_at > b_at + 7.5]
    assert overtaken == []  # By more than the longest run.


@pytest.mark.parametrize(
    ("expires_at", "order"), [(100, [0, 3, 2, 1]), (5, [0, 1, 2, 3])], ids=["known", "forgotten"]
)
def test_the_newest_goes_first_but_never_past_a_higher_priority(expires_at, order):
    rig = Rig(slots=1)
    patience = Patience(safe_wait=1, longest_wait=20, expires_at=expires_at)
    for number in range(4):
        fields = {"arrived_at": 1 + 3 * number, "priority": int(number == 0), "patience": patience}
        rig.scheduler.add(request(number, [number], **fields))
    while not rig.scheduler.is_idle:
        rig.step(now=10)
    assert [a.request.id for plan in rig.plans for a in plan.admissions] == order


def test_callers_who_leave_a_reply_that_hardly_queued_teach_nothing():
    estimator = PatienceEstimator()
    for at in range(10):
        ending = CallOutcome(
            submitted_at=at, started_at=at + 0.1, ended_at=at + 5, is_disconnect=True
        )
        estimator.observe("a", ending, running=1)
    assert estimator.patience("a") is None
