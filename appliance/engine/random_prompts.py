"""Requests that fill one step of a chosen size, for the warm-up and for timing."""

import random

from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import cdiv
from appliance.protocol.request import Identity, Request, Sampling

_PROMPT_LENGTH = 1024  # In longer ones, attention would take more than its usual share.


class RandomPrompts:
    """Makes requests that end with their prompts.

    Their tokens vary, since padding or one repeated token would reach only a few experts of an MoE.
    """

    def __init__(self, info: EngineInfo, *, generates: bool) -> None:
        self._random = random.Random(0)
        self._token_ids = range(info.sampled_ids)
        self._num_slots = info.max_running_requests
        self._sampling = Sampling(max_tokens=1 if generates else 0)
        self._hidden_from = None if generates else 0
        self._max_length = info.max_request_tokens - self._sampling.max_tokens

    def for_step(self, num_tokens: int, num_decodes: int = 0, adapter: str = "") -> list[Request]:
        """Prompts of `num_tokens` in all. The first `num_decodes` have one token, as decodes do.

        They take more than one step if the engine has too few slots or KV pages for them.
        """
        if self._max_length < 1:
            return []
        num_left = num_tokens - num_decodes
        length = max(_PROMPT_LENGTH, cdiv(num_left, max(self._num_slots - num_decodes, 1)))
        length = min(length, self._max_length)
        lengths = [1] * num_decodes
        lengths += [min(length, num_left - start) for start in range(0, num_left, length)]
        return [
            Request(
                index,
                self._random.choices(self._token_ids, k=length),
                self._sampling,
                identity=Identity(adapter=adapter),
                hidden_from=self._hidden_from,
            )
            for index, length in enumerate(lengths)
        ]
