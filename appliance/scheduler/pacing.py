"""The token budgets of a step: for prefills beside decodes, and for offline work."""

from itertools import islice

from appliance.config.engine import SchedulerConfig
from appliance.protocol.plan import cdiv
from appliance.scheduler.fairness import FairQueue
from appliance.scheduler.sequence import Sequence

_MAX_PACED_STEPS = 256  # Prompts that would take more steps at the pace are not paced.
_PACED_TOKENS_PER_SEQUENCE = 4  # With more sequences than this allows, nothing is paced.
_BUSY_SHARE = 1 / 32
_QUIET_SHARE = 1 / 2
_QUIET_STEPS = 1000


def prefill_budget(
    config: SchedulerConfig, num_decodes: int, prefilling: list[Sequence], queue: FairQueue
) -> int:
    """The number of prompt tokens that a step with so many decodes may take.

    A step of few decodes is bound by reading the weights, so prompt tokens up to the pace cost it
    little. That gains nothing once the sequences at hand would make it compute-bound anyway.
    """
    step_tokens = config.step_tokens
    max_sequences = config.pace // _PACED_TOKENS_PER_SEQUENCE
    if 0 < num_decodes <= max_sequences and (prefilling or queue):
        waiting = list(islice(queue.online(), max_sequences + 1))
        num_sequences = num_decodes + len(prefilling) + len(waiting)
        backlog = sum(s.num_prefill_tokens - s.num_scheduled_tokens for s in prefilling)
        backlog += sum(len(s.tokens) for s in waiting)
        if num_sequences <= max_sequences and backlog <= _MAX_PACED_STEPS * config.pace:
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
