"""A step on its way through the device, and the interface of the runners that take it there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from appliance.kernels.download import Fence
from appliance.protocol.plan import AdapterLoad, Plan, StepResult
from appliance.runner.grammar_masks import GrammarMasks
from appliance.runner.graph_sizes import GraphSizes
from appliance.runner.logprobs import PendingLogprobs
from appliance.runner.speculative.draft_rows import DraftRows


@dataclass(frozen=True, slots=True, kw_only=True)
class StepDetails:
    """What a forward pass gives beside the logits, on its way to the host. The dicts go by row."""

    # Each is a row and some of its positions, in their order.
    prompt_logprobs: list[tuple[int, PendingLogprobs]] = field(default_factory=list)
    hidden_states: dict[int, Tensor] = field(default_factory=dict)
    routed_experts: dict[int, Tensor] = field(default_factory=dict)
    expert_loads: Tensor | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardOutput:
    """A step whose forward pass has been launched."""

    plan: Plan
    logits: Tensor  # [rows, vocabulary]
    details: StepDetails
    is_graphed: bool = False
    num_tokens: int = 0  # With padding.
    draft_rows: DraftRows | None = None

    def draft_tokens(self) -> dict[int, list[int]]:
        """Returns the draft tokens, by the row that they follow.

        The call waits for the draft model, and not for the target model.
        """
        return self.draft_rows.read_tokens() if self.draft_rows else {}


@dataclass(frozen=True, slots=True, kw_only=True)
class PendingStep:
    """A step whose sampling has been launched. Its tensors may be read once `fence` is passed."""

    fence: Fence
    tokens: Tensor
    details: StepDetails
    is_graphed: bool = False
    logprobs: PendingLogprobs | None = None
    logprob_rows: list[int] = field(default_factory=list)

    def result(self) -> StepResult:
        """The one place where the host waits for the device."""
        self.fence.wait()
        details = self.details
        result = StepResult(self.tokens.tolist())
        if self.logprobs:
            result.logprobs = dict(zip(self.logprob_rows, self.logprobs.read(), strict=True))
        for row, logprobs in details.prompt_logprobs:
            result.prompt_logprobs.setdefault(row, []).extend(logprobs.read())
        for row, states in details.hidden_states.items():
            result.hidden_states[row] = states.numpy().tobytes()
        for row, experts in details.routed_experts.items():
            result.routed_experts[row] = experts.numpy().tobytes()
        if details.expert_loads is not None:
            result.expert_loads = details.expert_loads.numpy()
        return result


class Runner(Protocol):
    """What the engine needs of a decoder's runner, or of an encoder's."""

    kv_pool: Tensor  # Of the full-attention group. Weight updates are staged in its pages.
    scratch: list[Tensor]  # The tensors whose values need not outlast a release of memory.

    def load_adapters(self, loads: list[AdapterLoad]) -> None: ...

    def encode_media(self, num_tokens: int) -> None:
        """Lets the tower do about as much work as so many prompt tokens are."""

    def forward(self, plan: Plan, heartbeat: Callable[[], None]) -> Callable[[], ForwardOutput]:
        """Launches the layers, and returns a function that launches the rest of the pass.

        With several pipeline stages, later plans are launched before that function is called.
        """

    def new_grammar_masks(self, rows: list[int]) -> GrammarMasks: ...

    def sample(self, output: ForwardOutput, masks: GrammarMasks | None) -> PendingStep: ...

    def capture_graphs(self, sizes: GraphSizes) -> None: ...

    def free_graphs(self) -> None:
        """Called before memory is released, since graphs hold addresses."""

    def resize_pools(self, num_pages: list[int]) -> None:
        """Gives each cache group's pool so many empty pages. The graphs must have been freed."""

    def recapture_graphs(self) -> None:
        """Called once all memory is back."""
