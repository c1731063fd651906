"""A step on its way through the device: after its forward pass, and after its sampling."""

from dataclasses import dataclass, field

from torch import Tensor

from appliance.kernels.download import Fence
from appliance.protocol.plan import Plan, StepResult
from appliance.runner.logprobs import PendingLogprobs
from appliance.runner.speculative.draft_tokens import Chains


@dataclass(frozen=True, slots=True)
class Forward:
    plan: Plan
    logits: Tensor  # [rows, vocabulary]
    prompt_logprobs: list[tuple[int, PendingLogprobs]]  # By row, in order of position.
    hidden: dict[int, Tensor]  # By row.
    graphed: bool
    tokens: int = 0  # With padding.
    chains: Chains | None = None
    ids: tuple[Fence, Tensor] | None = None  # Of the rows, if a grammar must see drafts.
    routed_experts: dict[int, Tensor] = field(default_factory=dict)  # By row.
    loads: Tensor | None = None  # Of the experts.

    def drafts(self) -> dict[int, list[int]]:
        """By the row that they follow. It waits for the draft model, and not for the main one."""
        if not self.ids:
            return {}
        self.ids[0].wait()
        ids = self.ids[1].tolist()
        return {row: ids[row + 1 :][: len(chain)] for row, chain in self.plan.chains.items()}


@dataclass(frozen=True, slots=True)
class PendingStep:
    fence: Fence
    tokens: Tensor
    prompt_logprobs: list[tuple[int, PendingLogprobs]]
    hidden: dict[int, Tensor]
    scored_rows: list[int]
    logprobs: PendingLogprobs | None
    graphed: bool
    routed_experts: dict[int, Tensor] = field(default_factory=dict)
    loads: Tensor | None = None

    def result(self) -> StepResult:
        """The one place where the host waits for the device."""
        self.fence.wait()
        result = StepResult(self.tokens.tolist())
        if self.logprobs:
            result.logprobs = dict(zip(self.scored_rows, self.logprobs.read(), strict=True))
        for row, logprobs in self.prompt_logprobs:
            result.prompt_logprobs.setdefault(row, []).extend(logprobs.read())
        result.hidden = {row: states.numpy().tobytes() for row, states in self.hidden.items()}
        result.routed_experts = {
            row: experts.numpy().tobytes() for row, experts in self.routed_experts.items()
        }
        result.expert_loads = None if self.loads is None else self.loads.numpy()
        return result
