"""A step on its way through the device: after its forward pass, and after its sampling."""

from dataclasses import dataclass, field

from torch import Tensor

from appliance.protocol.plan import Plan, StepResult
from appliance.runner.chains import Chains
from appliance.runner.scoring import PendingScores
from appliance.runner.transfer import Fence


@dataclass(frozen=True, slots=True)
class Forward:
    plan: Plan
    logits: Tensor  # [rows, vocabulary]
    prompt_scores: list[tuple[int, PendingScores]]  # By row, in order of position.
    hidden: dict[int, Tensor]  # By row.
    graphed: bool
    tokens: int = 0  # With padding.
    chains: Chains | None = None
    ids: tuple[Fence, Tensor] | None = None  # Of the rows, if a grammar must see drafts.
    routes: dict[int, Tensor] = field(default_factory=dict)  # By row.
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
    prompt_scores: list[tuple[int, PendingScores]]
    hidden: dict[int, Tensor]
    scored_rows: list[int]
    scores: PendingScores | None
    graphed: bool
    routes: dict[int, Tensor] = field(default_factory=dict)
    loads: Tensor | None = None

    def result(self) -> StepResult:
        """The one place where the host waits for the device."""
        self.fence.wait()
        result = StepResult(self.tokens.tolist())
        if self.scores:
            result.scores = dict(zip(self.scored_rows, self.scores.read(), strict=True))
        for row, scores in self.prompt_scores:
            result.prompt_scores.setdefault(row, []).extend(scores.read())
        result.hidden = {row: states.numpy().tobytes() for row, states in self.hidden.items()}
        result.routes = {row: experts.numpy().tobytes() for row, experts in self.routes.items()}
        result.expert_loads = None if self.loads is None else self.loads.numpy()
        return result
