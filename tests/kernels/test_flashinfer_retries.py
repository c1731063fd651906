"""What follows a failed FlashInfer plan, on a clock that the test sets."""

import logging
from itertools import pairwise

import pytest

from appliance.telemetry.metrics import flashinfer_failure_counter
from tests.kernels.states import State

attention = pytest.importorskip("appliance.kernels.cuda.attention")

DAY = 24 * 3600


def counted():
    return flashinfer_failure_counter().collect()[0].samples[0].value


class Rig:
    """Attention with a stand-in for FlashInfer, whose plans fail while `is_broken`."""

    def __init__(self, monkeypatch):
        self.now = self.plan_seconds = 0
        self.is_broken = True
        self.attempts, self.kernels = [], []
        monkeypatch.setattr(attention, "monotonic", lambda: self.now)
        monkeypatch.setattr(attention, "prompt_attention", lambda *_: self)
        monkeypatch.setattr(
            attention.TritonAttention, "long", lambda *_: self.kernels.append("triton")
        )
        self.state = state = State([(600, 600)])
        self.paged = attention.PagedAttention(
            state.slots, state.batch, state.spec, 0, state.kv.dtype
        )

    def plan(self, *_):
        self.attempts.append(self.now)
        self.now += self.plan_seconds
        if self.is_broken:
            raise RuntimeError("out of memory")

    def run(self, *_):
        self.kernels.append("flashinfer")

    def step(self, after=0, context=600):
        """Returns the kernel that took the last of three layers."""
        self.now += after
        self.kernels.clear()
        self.paged.plan(0, [600], [context], [[]], [])
        for _ in range(3):
            self.paged.run(self.state.kv, None)
        assert len(self.kernels) == 3
        return self.kernels[-1]


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)


@pytest.mark.parametrize("context", [600, 10**6], ids=["planned in the pass", "planned before it"])
def test_flashinfer_comes_back_after_a_passing_failure(rig, context, caplog):
    caplog.set_level(logging.INFO)
    before = counted()
    assert rig.step(0, context) == "triton"
    rig.is_broken = False
    kernels = [rig.step(after, context) for after in (9, 1, 0)]
    assert kernels == ["triton", "flashinfer", "flashinfer"]
    assert counted() == before + 1
    assert caplog.messages == [
        "FlashInfer failed, so Triton attends to prompts for 10 s: out of memory",
        "FlashInfer attends to prompts again",
    ]


def test_the_pause_doubles_up_to_a_limit_and_a_success_resets_it(rig, caplog):
    before = counted()
    assert {rig.step(after=5) for _ in range(200)} == {"triton"}
    pauses = [later - earlier for earlier, later in pairwise(rig.attempts)]
    assert pauses == [10, 20, 40, 80, 160, 320, 320]
    assert counted() - before == len(caplog.messages) == len(rig.attempts)
    rig.is_broken = False
    assert rig.step(after=320) == "flashinfer"
    rig.is_broken = True
    assert rig.step() == "triton"
    rig.is_broken = False
    assert rig.step(after=10) == "flashinfer"


def test_a_failure_that_takes_a_minute_is_seldom_repeated(rig):
    rig.plan_seconds = 60
    while rig.now < 7 * DAY:
        assert rig.step(after=600) == "triton"
    assert len([time for time in rig.attempts if time < DAY]) == 4
    assert len(rig.attempts) == 8
