"""What follows a failed FlashInfer plan, on a clock that the test sets."""

import logging
from itertools import pairwise

import pytest

from appliance.telemetry.metrics import flashinfer_failure_counter
from tests.kernels.states import StepState

attention = pytest.importorskip("appliance.kernels.cuda.attention")

DAY = 24 * 3600


def failures_counted():
    return flashinfer_failure_counter().collect()[0].samples[0].value


class FakeFlashInfer:
    """A stand-in for FlashInfer, whose plans fail while `is_broken`, and an attention on it."""

    def __init__(self, monkeypatch):
        self.now = 0
        self.plan_seconds = 0
        self.is_broken = True
        self.attempt_times = []
        self.kernels = []  # The one that took each layer of the last step.
        monkeypatch.setattr(attention, "monotonic", lambda: self.now)
        monkeypatch.setattr(attention, "create_flashinfer_prefill", lambda *_: self)
        monkeypatch.setattr(
            attention.TritonAttention, "prefill", lambda *_, **__: self.kernels.append("triton")
        )
        self.state = state = StepState([(600, 600)])
        self.paged = attention.PagedAttention(
            state.slots, state.batch, state.spec, 0, state.kv.dtype
        )

    def plan(self, *_):
        self.attempt_times.append(self.now)
        self.now += self.plan_seconds
        if self.is_broken:
            raise RuntimeError("out of memory")

    def run(self, *_):
        self.kernels.append("flashinfer")

    def step(self, after_seconds=0, seq_len=600):
        """Returns the kernel that took the last of three layers."""
        self.now += after_seconds
        self.kernels.clear()
        self.paged.plan(0, counts=[600], ends=[seq_len], pages=[[]], prefixes=[])
        for _ in range(3):
            self.paged.run(self.state.kv, None)
        assert len(self.kernels) == 3
        return self.kernels[-1]


@pytest.fixture
def flashinfer(monkeypatch):
    return FakeFlashInfer(monkeypatch)


@pytest.mark.parametrize("seq_len", [600, 10**6], ids=["planned in the pass", "planned before it"])
def test_flashinfer_comes_back_after_a_transient_failure(flashinfer, seq_len, caplog):
    caplog.set_level(logging.INFO)
    before = failures_counted()
    assert flashinfer.step(0, seq_len) == "triton"
    flashinfer.is_broken = False
    kernels = [flashinfer.step(after_seconds, seq_len) for after_seconds in (9, 1, 0)]
    assert kernels == ["triton", "flashinfer", "flashinfer"]
    assert failures_counted() == before + 1
    assert caplog.messages == [
        "FlashInfer failed, so prefill attention runs on Triton for 10 s: out of memory",
        "Prefill attention runs on FlashInfer again",
    ]


def test_the_pause_doubles_up_to_a_limit_and_a_success_resets_it(flashinfer, caplog):
    before = failures_counted()
    assert {flashinfer.step(after_seconds=5) for _ in range(200)} == {"triton"}
    pauses = [later - earlier for earlier, later in pairwise(flashinfer.attempt_times)]
    assert pauses == [10, 20, 40, 80, 160, 320, 320]
    assert failures_counted() - before == len(caplog.messages) == len(flashinfer.attempt_times)
    flashinfer.is_broken = False
    assert flashinfer.step(after_seconds=320) == "flashinfer"
    flashinfer.is_broken = True
    assert flashinfer.step() == "triton"
    flashinfer.is_broken = False
    assert flashinfer.step(after_seconds=10) == "flashinfer"


def test_a_failure_that_takes_a_minute_is_seldom_repeated(flashinfer):
    flashinfer.plan_seconds = 60
    while flashinfer.now < 7 * DAY:
        assert flashinfer.step(after_seconds=600) == "triton"
    assert len([time for time in flashinfer.attempt_times if time < DAY]) == 4
    assert len(flashinfer.attempt_times) == 8
