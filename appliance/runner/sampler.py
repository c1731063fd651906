"""From a step's logits to its tokens and their logprobs."""

from typing import NamedTuple

from torch import Tensor

from appliance.kernels.interface import Batch, Kernels, Slots
from appliance.protocol.plan import Admission, Plan
from appliance.protocol.request import LogprobOptions
from appliance.runner.grammar_masks import GrammarMasks
from appliance.runner.logits_processor import LogitsProcessor
from appliance.runner.logprobs import PendingLogprobs, Positions
from appliance.runner.token_bans import TokenBans


class _LogprobRequest(NamedTuple):
    """What one slot's request asks for."""

    options: LogprobOptions
    temperature: float  # 1 if it is greedy.


class Sampler:
    """Applies bans, penalties and grammar masks, and samples each row with its slot's settings."""

    def __init__(self, kernels: Kernels, slots: Slots, batch: Batch, sampled_ids: int) -> None:
        self._kernels = kernels
        self._slots = slots
        self._batch = batch
        self._sampled_ids = sampled_ids
        self._logits_processor = LogitsProcessor(kernels, slots, batch)
        self._bans = TokenBans(slots, batch)
        self._logprob_requests: dict[int, _LogprobRequest] = {}  # By slot.

    def admit(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            request = admission.request
            self._logits_processor.admit(admission.slot, request)
            self._bans.admit(admission.slot, request.sampling)
            self._logprob_requests.pop(admission.slot, None)
            if request.logprob_options:
                self._logprob_requests[admission.slot] = _LogprobRequest(
                    request.logprob_options, request.sampling.temperature or 1.0
                )

    def sample(self, logits: Tensor, plan: Plan, masks: GrammarMasks | None) -> Tensor:
        """Returns a token for each row, and stores it in the row's slot. It changes `logits`."""
        self._bans.apply(logits, plan)
        self._logits_processor.apply(logits, plan)
        if masks:
            masks.apply(logits)
        return self._kernels.sample(logits[:, : self._sampled_ids], self._slots, self._batch)

    def output_logprobs(
        self, logits: Tensor, tokens: Tensor, plan: Plan
    ) -> tuple[list[int], PendingLogprobs | None]:
        """The rows that want logprobs, and those of their sampled tokens."""
        requests = self._logprob_requests
        rows = [row for row, slot in enumerate(plan.slots) if slot in requests] if requests else []
        if not rows:
            return [], None
        row_requests = [requests[plan.slots[row]] for row in rows]
        positions = Positions(
            rows=rows,
            temperatures=[each.temperature for each in row_requests],
            options=[each.options for each in row_requests],
        )
        return rows, PendingLogprobs(self._kernels, logits, tokens, positions, self._sampled_ids)

    def prompt_logprobs(self, logits: Tensor, slot: int, start: int) -> PendingLogprobs:
        """Takes each next prompt token's logprob from the logits at positions from `start` on."""
        num_rows = len(logits)
        next_tokens = self._slots.tokens[slot, start + 1 : start + 1 + num_rows]
        positions = Positions(
            rows=list(range(num_rows)),
            temperatures=[1.0] * num_rows,
            options=[self._logprob_requests[slot].options] * num_rows,
        )
        return PendingLogprobs(self._kernels, logits, next_tokens, positions, self._sampled_ids)
