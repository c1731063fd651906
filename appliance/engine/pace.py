"""Chooses the pace, the tokens of a step with prefills beside decodes, from the times of steps."""

from collections.abc import Callable
from typing import NamedTuple

# A smaller step cannot keep up with the prompts of a busy server, whose queue then grows.
_MIN_PACE = 384
_FIRST_CANDIDATE = 512
# Reading KV, a lower clock under load and the host take such a step to just under 50 ms.
_MAX_STEP_SECONDS = 0.038
_MAX_SLOWDOWN = 2  # Over a decode step, in a model that is too slow for that limit.
_MAX_BURST_SECONDS = 0.072  # Likewise, to just under 100 ms.
_MIN_BURST_PACES = 4  # For a model that is too slow for that limit.
_BURST_MULTIPLE = 256
# A request that waits for its prefill leaves the batch short of a row, so pacing adds steps. This
# share of a paced step's decode time would have been spent anyway. Fitted to simulated traffic.
_USEFUL_DECODE_SHARE = 0.75


class Pace(NamedTuple):
    """The tokens of a paced step, where 0 is no pacing, and its time if that was measured."""

    tokens: int
    seconds: float | None = None

    @property
    def burst_tokens(self) -> int:
        """The most tokens of a step with decodes, when prompts are too many to pace. 0 is any."""
        if not self.seconds:
            return 0
        tokens = int(self.tokens * _MAX_BURST_SECONDS / self.seconds)
        return max(tokens - tokens % _BURST_MULTIPLE, _MIN_BURST_PACES * self.tokens)


def choose_pace(
    step_seconds: Callable[[int], float | None], num_decodes: int, max_tokens: int
) -> Pace:
    """The size at which a prompt token adds least time, of those that keep streams smooth.

    `step_seconds` gives the time of a step of so many tokens, `num_decodes` of which are decodes,
    or None if the engine cannot hold it. The sizes double, so that each has a CUDA graph, and
    noise seldom changes the choice.
    """
    decode_seconds = step_seconds(num_decodes)
    if decode_seconds is None:
        return Pace(0)
    limit = max(_MAX_STEP_SECONDS, _MAX_SLOWDOWN * decode_seconds)
    smooth: dict[int, float] = {}
    for tokens in _candidates(max_tokens):
        seconds = step_seconds(tokens)
        if seconds is None or seconds > limit:
            break
        smooth[tokens] = seconds
    if not smooth:
        seconds = step_seconds(_MIN_PACE) if max_tokens > _MIN_PACE else None
        return Pace(0) if seconds is None else Pace(_MIN_PACE, seconds)

    def seconds_per_prompt_token(tokens: int) -> float:
        return (smooth[tokens] - _USEFUL_DECODE_SHARE * decode_seconds) / (tokens - num_decodes)

    best = min(smooth, key=seconds_per_prompt_token)
    return Pace(best, smooth[best])


def _candidates(max_tokens: int) -> list[int]:
    sizes = {min(1 << power, max_tokens) for power in range(max_tokens.bit_length() + 1)}
    return sorted(size for size in sizes if size >= _FIRST_CANDIDATE)
