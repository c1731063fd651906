"""The interface by which metrics, KV offloading and expert balancing join the engine's loop."""

from collections.abc import Callable
from dataclasses import dataclass

from appliance.protocol.plan import Plan, StepResult


@dataclass(slots=True, kw_only=True)
class RetiredStep:
    """A step whose result the scheduler has taken in."""

    plan: Plan
    result: StepResult
    planned_at: float  # On the monotonic clock.
    is_graphed: bool  # It replayed CUDA graphs.
    num_generated_tokens: int


class StepHook:
    """Work that goes with each step. A subclass overrides the moments that it needs.

    All of them are called on the engine's loop, so they must be quick.
    """

    def before_plan(self, drain: Callable[[], None]) -> None:
        """Called unless the engine sleeps. `drain` retires all steps in flight."""

    def after_plan(self, plan: Plan) -> None:
        """Called for every plan, even one with no rows."""

    def after_commit(self, step: RetiredStep) -> None:
        """Called for each step, in order."""

    def after_drain(self) -> None:
        """Called when no step is in flight, before another thread may use the device's memory."""
