"""Models that draft. Their KV lies in a pool of its own, under the main model's page numbers."""

from abc import ABC, abstractmethod
from dataclasses import replace

from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.kernels.interface import Kernels
from appliance.kernels.upload import upload
from appliance.models.eagle import EagleHead
from appliance.models.interfaces import CausalLM
from appliance.models.mtp import MtpHead
from appliance.protocol.plan import NO_TOKEN, Plan
from appliance.runner.cuda_graphs import ForwardPasses
from appliance.runner.kv_pools import KvCache, Paging, head_buffers
from appliance.runner.slots import layout


class Drafter(ABC):
    """It samples with the sequence's own settings and noise, and so agrees as often as it can."""

    def __init__(
        self, config: RunnerConfig, network: CausalLM, kernels: Kernels, paging: Paging
    ) -> None:
        slots, batch, _ = paging
        dtype, self._device = batch.queries.dtype, batch.ids.device
        self._network = network
        self._kernels = kernels
        self._sampled_ids = config.sampled_ids
        self._slots = slots
        self._ahead = replace(slots, computed=slots.computed.clone())  # Where drafting has got to.
        self._main_ids = batch.ids
        heads = head_buffers(network.spec, len(batch.ids), dtype, self._device)
        self._batch = replace(batch, ids=batch.ids.clone(), **heads)
        own = paging._replace(batch=self._batch)
        self.cache = KvCache(network.spec, network.attention_sinks, kernels, dtype, [own])
        self.passes = ForwardPasses(network, self.cache)

    def propose(self, plan: Plan) -> None:
        """Before the step is prepared: stores in the slots the drafts that the plan leaves open."""
        wanted = [(plan.slots[row], len(c)) for row, c in plan.chains.items() if c[0] == NO_TOKEN]
        if not wanted:
            return
        self._ahead.computed.copy_(self._slots.computed)
        deepest = max(length for _, length in wanted)
        for depth in range(1, deepest + 1):
            slots = [slot for slot, length in wanted if length >= depth]
            level = Plan(slots, [1] * len(slots))
            padding = self.passes.padding(level)
            rows, words = len(slots) + len(padding), layout(level, padding)
            self._kernels.prepare_inputs(
                upload(words, self._device), rows, self._ahead, self._batch
            )
            self._draft(level, rows, depth == 1, depth == deepest)

    def skip(self, tokens: int) -> None:
        """In place of `feed`. What an earlier owner left in these places must not be read."""
        for pool in self.cache.pools:
            pool.flatten(2, 3).index_fill_(2, self._batch.locations[:tokens].long(), 0)

    @abstractmethod
    def feed(self, plan: Plan, tokens: int) -> None:
        """After the step has sampled: computes its own KV of the same padded batch."""

    @abstractmethod
    def _draft(self, level: Plan, tokens: int, is_first: bool, is_last: bool) -> None:
        """Stores one more token in each row's slot."""

    def _run(self, plan: Plan, tokens: int) -> Tensor:
        self._batch.ids[:tokens].clamp_(max=self._network.spec.vocab_size - 1)
        return self.passes.run(plan, tokens, None, None, lambda: None)

    def _sample(self, hidden: Tensor) -> None:
        logits = self._network.compute_logits(hidden, None)
        self._kernels.sample(logits[:, : self._sampled_ids], self._slots, self._batch)


class StandaloneDrafter(Drafter):
    """A smaller decoder with the same tokens."""

    def feed(self, plan: Plan, tokens: int) -> None:
        self._batch.ids[:tokens] = self._main_ids[:tokens]
        self._run(plan, tokens)

    def _draft(self, level: Plan, tokens: int, is_first: bool, is_last: bool) -> None:
        self._sample(self._run(level, tokens)[: len(level.slots)])


class EagleDrafter(Drafter):
    """A position's KV comes from its hidden state and from the token of the next position."""

    def __init__(
        self,
        config: RunnerConfig,
        head: EagleHead | MtpHead,
        kernels: Kernels,
        paging: Paging,
        features: Tensor,
    ) -> None:
        super().__init__(config, head, kernels, paging)
        self._head = head
        self._features = features  # Each pass of the main model fills them.
        # By slot: the head's state at the last position that stands, and at the last one drafted.
        self._settled, self._drafted = head.input_states.new_zeros(
            2, config.slots, head.spec.hidden_size
        )

    def feed(self, plan: Plan, tokens: int) -> None:
        batch, rows = self._batch, len(plan.slots)
        batch.ids[:tokens] = self._main_ids[:tokens].roll(-1)
        self._head.input_states[:tokens] = self._head.combine_hidden_states(self._features[:tokens])
        slots, states = batch.slots[:rows], self._advance(plan, tokens)
        standing = batch.last[:rows] + self._slots.computed[slots] - batch.ends[:rows]
        # With several stages, a prompt's next chunk may have advanced its length already.
        self._settled[slots] = states[standing.clamp(max=tokens - 1)]

    def _draft(self, level: Plan, tokens: int, is_first: bool, is_last: bool) -> None:
        slots = self._batch.slots[: len(level.slots)]
        self._sample(states := (self._settled if is_first else self._drafted)[slots])
        if not is_last:
            self._head.input_states[: len(slots)] = states
            self._drafted[slots] = self._advance(level, tokens)[: len(slots)]

    def _advance(self, plan: Plan, tokens: int) -> Tensor:
        batch, rows = self._batch, len(plan.slots)
        batch.ids[batch.last[:rows]] = self._slots.tokens[batch.slots[:rows], batch.ends[:rows]]
        return self._run(plan, tokens)
