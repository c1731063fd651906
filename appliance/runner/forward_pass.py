"""One forward pass over the prepared batch, launched kernel by kernel."""

from collections.abc import Callable

from torch import Tensor

from appliance.kernels.device_profile import device_profile
from appliance.kernels.interface import AttentionGraphKey, Lora
from appliance.layers.context import ForwardBuffers, ForwardContext
from appliance.models.interfaces import CausalLM
from appliance.protocol.plan import Plan
from appliance.runner.embeddings import InputEmbeddings
from appliance.runner.kv_pools import KVPools
from appliance.runner.recurrent_states import RecurrentStates

_TOKENS_PER_KEPT_ROW = 16


class ForwardPass:
    """A model with its KV and buffers. CUDA graphs are recordings of `run`."""

    def __init__(
        self,
        model: CausalLM,
        kv: KVPools,
        buffers: ForwardBuffers,
        *,
        states: RecurrentStates | None = None,
        inputs: Tensor | None = None,
        may_trim: bool = False,
    ) -> None:
        """Passes begin from `inputs`, if there are any, and otherwise from the batch's ids.

        With `may_trim`, only each row's last token goes on past the last layer's attention, unless
        the plan asks about the others.
        """
        self.kv = kv
        self._states = states
        self._model = model
        self._buffers = buffers
        self._inputs = inputs
        self._may_trim = may_trim
        self._memory_bound_rows = device_profile(kv.batch.ids.device).memory_bound_rows

    def plan(self, plan: Plan, num_decode_rows: int, *, is_mixed: bool) -> AttentionGraphKey | None:
        """Prepares a step's attention and recurrent layers, and returns the attention's key.

        With `is_mixed`, a graph of the pass will also serve steps with prefills.
        """
        if self._states:
            self._states.plan(plan, num_decode_rows, is_mixed=is_mixed)
        last_tokens_only = self._may_trim and not _reads_all_tokens(plan)
        return self.kv.plan_attention(plan, num_decode_rows, last_tokens_only=last_tokens_only)

    def num_kept_rows(self, plan: Plan, num_tokens: int) -> int:
        """The rows, with padding, whose last tokens alone finish the last layer; 0 if all do."""
        if not plan.prefill_pages or _reads_all_tokens(plan):
            return 0
        num_kept = self.num_kept_rows_of_size(num_tokens)
        return num_kept if len(plan.slots) <= num_kept else 0

    def num_kept_rows_of_size(self, num_tokens: int) -> int:
        """The same for any step of this size. It depends on nothing else, so graphs are few."""
        if not self._may_trim:
            return 0
        num_kept = max(num_tokens // _TOKENS_PER_KEPT_ROW, self._memory_bound_rows)
        num_kept = min(num_kept, len(self.kv.batch.last))
        return num_kept if num_tokens > 2 * num_kept else 0

    def embed(
        self, num_tokens: int, lora: Lora | None, input_embeds: InputEmbeddings | None
    ) -> Tensor:
        embeddings = self._model.embed(self.kv.batch.ids[:num_tokens], lora)
        if input_embeds:
            embeddings[input_embeds.indices] = input_embeds.vectors.to(embeddings.dtype)
        return embeddings

    def run(
        self,
        num_tokens: int,
        num_kept_rows: int,
        *,
        lora: Lora | None,
        attend: Callable[[int], None],
        input_embeds: InputEmbeddings | None = None,
    ) -> Tensor:
        """Returns the final hidden states of all tokens, or of the kept rows' last tokens."""
        if self._inputs is None:
            hidden = self.embed(num_tokens, lora, input_embeds)
        else:
            hidden = self._inputs[:num_tokens]
        last_token_indices = None
        if num_kept_rows:  # Past the step's rows, `last` is stale.
            last_token_indices = self.kv.batch.last[:num_kept_rows].clamp(0, num_tokens - 1)
        context = ForwardContext(
            layer_caches=self.kv.layer_caches,
            attend=attend,
            layer_states=self._states.layer_states if self._states else {},
            recurrence=self._states.recurrence if self._states else None,
            lora=lora,
            last_token_indices=last_token_indices,
            buffers=self._buffers,
        )
        return self._model.forward(hidden, context)


def _reads_all_tokens(plan: Plan) -> bool:
    return bool(plan.prompt_logprob_spans or plan.hidden_state_spans)
