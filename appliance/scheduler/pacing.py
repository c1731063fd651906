"""The token budgets of a step: for prefills beside decodes, and for offline work."""

from itertools import islice

from appliance.config.engine import SchedulerConfig
from appliance.protocol.plan import cdiv
from appliance.scheduler.fairness import FairQueue
from appliance.scheduler.sequence import Sequence

_MAX_PACED_STEPS = 256  # Prompts that would take more steps at the pace are not paced.
_MAX_PACED_SEQUENCES = 128  # More come in a burst, or fill the step with their decodes.
_BUSY_SHARE = 1 / 32
_QUIET_SHARE = 1 / 2
_QUIET_STEPS = 1000


def prefill_budget(
    config: SchedulerConfig, num_decodes: int, prefilling: list[Sequence], queue: FairQueue
) -> int:
    """The number of prompt tokens that a step with so many decodes may take.

    A step of few decodes is bound by reading the weights, so prompt tokens up to the pace cost it
    little. With many sequences at hand, it is faster to fill the batch first, in steps as
    large as streams can bear.
    """
    step_tokens = config.step_tokens
    if config.burst_tokens and num_decodes:
        step_tokens = min(step_tokens, config.burst_tokens)
    if config.pace and 0 < num_decodes <= _MAX_PACED_SEQUENCES and (prefilling or queue):
        waiting = list(islice(queue.online(), _MAX_PACED_SEQUENCES + 1))
        num_sequences = num_decodes + len(prefilling) + len(waiting)
        backlog = sum(s.num_prefill_tokens - s.num_scheduled_tokens for s in prefilling)
        backlog += sum(len(s.tokens) for s in waiting)
        if num_sequences <= _MAX_PACED_SEQUENCES and backlog <= _MAX_PACED_STEPS * config.pace:
            step_tokens = min(step_tokens, config.pace)
    # Prompts keep half of the step however many sequences decode.
    return max(step_tokens - num_decodes, cdiv(step_tokens, 2))


class OfflinePacer:
    """The share of a step that offline work gets.

    It is small, so that an online request never waits long for the step in flight. It grows once no
    online request has come for many steps.
    """

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._num_quiet_steps = _QUIET_STEPS

    def note_online_request(self) -> None:
        self._num_quiet_steps = 0

    def note_step(self) -> None:
        self._num_quiet_steps += 1

    def budget(self, *, has_online_decodes: bool) -> int:
        """Returns the number of tokens that offline work may take in the next step."""
        is_busy = has_online_decodes or self._num_quiet_steps < _QUIET_STEPS
        share = _BUSY_SHARE if is_busy else _QUIET_SHARE
        return max(int(self._step_tokens * share), 1)
