"""Draft models. Their KV lies in pools of their own, under the target model's page numbers."""

from abc import ABC, abstractmethod
from dataclasses import replace

from torch import Tensor

from appliance.config.cache_groups import attention_groups
from appliance.config.engine import RunnerConfig
from appliance.kernels.buffers import PagedBatch
from appliance.kernels.interface import Kernels
from appliance.kernels.upload import upload
from appliance.layers.context import ForwardBuffers
from appliance.models.eagle import EagleHead
from appliance.models.interfaces import CausalLM
from appliance.models.mtp import MtpHead, StreamsMtpHead
from appliance.protocol.plan import FULL_ATTENTION, NO_TOKEN, Plan
from appliance.runner.buffers import StepBuffers, new_head_buffers
from appliance.runner.cuda_graphs import GraphRunner
from appliance.runner.forward_pass import ForwardPass
from appliance.runner.kv_pools import KVPools
from appliance.runner.slots import row_layout

_Head = EagleHead | MtpHead | StreamsMtpHead


class Drafter(ABC):
    """Runs a draft model.

    It samples with each sequence's own settings and noise, and so agrees with the target model as
    often as it can.
    """

    def __init__(
        self, config: RunnerConfig, model: CausalLM, kernels: Kernels, target: PagedBatch
    ) -> None:
        """`target` is the target model's batch in its full-attention group."""
        dtype = target.batch.queries.dtype
        self._device = target.batch.ids.device
        self._model = model
        self._kernels = kernels
        self._sampled_ids = config.sampled_ids
        self._slots = target.slots
        # The same slots, with the lengths that drafting has reached.
        self._slots_ahead = replace(target.slots, computed=target.slots.computed.clone())
        self._target_ids = target.batch.ids
        queries, attended = new_head_buffers(model.spec, config.max_tokens, dtype, self._device)
        self._batch = replace(
            target.batch,
            ids=target.batch.ids.clone(),
            queries=queries,
            attended=attended,
            lookahead=None,
        )
        self.kv = KVPools(
            model,
            kernels,
            dtype=dtype,
            by_group=[target._replace(batch=self._batch)] * len(attention_groups(model.spec)),
            stage_layers=range(model.spec.num_layers),
        )
        self.graphs = GraphRunner(ForwardPass(model, self.kv, ForwardBuffers()))

    def propose(self, plan: Plan) -> None:
        """Stores in the slots the draft tokens that the plan leaves open, before it is prepared."""
        wanted = [
            (plan.slots[row], len(tokens))
            for row, tokens in plan.draft_tokens.items()
            if tokens[0] == NO_TOKEN
        ]
        if not wanted:
            return
        self._slots_ahead.computed.copy_(self._slots.computed)
        max_depth = max(length for _, length in wanted)
        for depth in range(1, max_depth + 1):
            slots = [slot for slot, length in wanted if length >= depth]
            step = Plan(slots=slots, query_lens=[1] * len(slots))
            padding = self.graphs.sizes.padding(step)
            num_rows = len(slots) + len(padding)
            layout = upload(row_layout(step, padding), self._device)
            self._kernels.prepare_inputs(layout, num_rows, self._slots_ahead, self._batch)
            self._draft_one(step, num_rows, is_first=depth == 1, is_last=depth == max_depth)

    def skip(self, num_tokens: int) -> None:
        """Replaces `update` by zeros, so that an earlier owner's KV is never read."""
        for pool in self.kv.pools + self.kv.index_pools:
            pool.flatten(2, 3).index_fill_(2, self._batch.locations[:num_tokens].long(), 0)

    @abstractmethod
    def update(self, plan: Plan, num_tokens: int) -> None:
        """Computes its own KV of the padded batch, after the target model's step has sampled."""

    @abstractmethod
    def _draft_one(self, step: Plan, num_tokens: int, *, is_first: bool, is_last: bool) -> None:
        """Stores one more token in each row's slot."""

    def _run(self, plan: Plan, num_tokens: int) -> Tensor:
        self._batch.ids[:num_tokens].clamp_(max=self._model.spec.vocab_size - 1)
        return self.graphs.run(plan, num_tokens)

    def _sample(self, hidden: Tensor) -> None:
        logits = self._model.compute_logits(hidden, None)
        self._kernels.sample(logits[:, : self._sampled_ids], self._slots, self._batch)


class StandaloneDrafter(Drafter):
    """Drafts with a smaller decoder that has the same tokens."""

    def update(self, plan: Plan, num_tokens: int) -> None:
        self._batch.ids[:num_tokens] = self._target_ids[:num_tokens]
        self._run(plan, num_tokens)

    def _draft_one(self, step: Plan, num_tokens: int, *, is_first: bool, is_last: bool) -> None:
        self._sample(self._run(step, num_tokens)[: len(step.slots)])


class EagleDrafter(Drafter):
    """Drafts with an EAGLE-3 or MTP head.

    A position's KV comes from its hidden state and from the token of the next position.
    """

    def __init__(
        self,
        config: RunnerConfig,
        head: _Head,
        kernels: Kernels,
        target: PagedBatch,
        aux_hidden_states: Tensor,
    ) -> None:
        super().__init__(config, head, kernels, target)
        self._head = head
        self._aux_hidden_states = aux_hidden_states.flatten(1)  # Each target pass fills them.
        # By slot: the head's state at the last accepted position, and at the last drafted one.
        states = head.input_states.new_zeros(2, config.num_slots, head.spec.stream_size)
        self._accepted_states, self._drafted_states = states

    def update(self, plan: Plan, num_tokens: int) -> None:
        batch = self._batch
        num_rows = len(plan.slots)
        batch.ids[:num_tokens] = self._target_ids[:num_tokens].roll(-1)
        aux_hidden_states = self._aux_hidden_states[:num_tokens]
        self._head.input_states[:num_tokens] = self._head.combine_hidden_states(aux_hidden_states)
        states = self._advance(plan, num_tokens)
        slots = batch.slots[:num_rows]
        last_accepted = batch.last[:num_rows] + self._slots.computed[slots] - batch.ends[:num_rows]
        # With several pipeline stages, a prompt's next chunk may have advanced its length already.
        self._accepted_states[slots] = states[last_accepted.clamp(max=num_tokens - 1)]

    def _draft_one(self, step: Plan, num_tokens: int, *, is_first: bool, is_last: bool) -> None:
        slots = self._batch.slots[: len(step.slots)]
        states = (self._accepted_states if is_first else self._drafted_states)[slots]
        self._sample(states)
        if not is_last:
            self._head.input_states[: len(slots)] = states
            self._drafted_states[slots] = self._advance(step, num_tokens)[: len(slots)]

    def _advance(self, plan: Plan, num_tokens: int) -> Tensor:
        """Runs the head, with the token that each row has just sampled as its last input."""
        batch = self._batch
        num_rows = len(plan.slots)
        sampled = self._slots.tokens[batch.slots[:num_rows], batch.ends[:num_rows]]
        batch.ids[batch.last[:num_rows]] = sampled
        return self._run(plan, num_tokens)


def new_drafter(
    config: RunnerConfig, model: CausalLM, kernels: Kernels, buffers: StepBuffers
) -> Drafter:
    target = buffers.by_group[FULL_ATTENTION]
    if not isinstance(model, _Head):
        return StandaloneDrafter(config, model, kernels, target)
    assert buffers.forward.aux_hidden_states is not None
    return EagleDrafter(config, model, kernels, target, buffers.forward.aux_hidden_states)
