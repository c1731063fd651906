"""The EAGLE-3 draft head."""

import torch
from torch import Tensor

from appliance.config.layout import ATTENTION, MLP
from appliance.config.linear import LinearModule, LinearSpec
from appliance.config.model import MlpSpec
from appliance.kernels.interface import Lora
from appliance.layers.attention import Attention
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.mlp import DenseMLP
from appliance.layers.norm import PlainNorm, ResidualNorm
from appliance.layers.parameters import Parameters
from appliance.models.decoder import Decoder
from appliance.models.weight_table import WeightTable

EMBEDDINGS = "embed_tokens.weight"


class EagleHead:
    """A `CausalLM` of one layer, which predicts from a hidden state and the token that followed.

    The embeddings are the target model's, unless it has its own. Its LM head may know only the
    commonest tokens. Before `forward`, the caller fills `input_states` with the hidden states.
    """

    def __init__(
        self,
        params: Parameters,
        env: ModelEnv,
        target: Decoder,
        max_tokens: int,
        *,
        has_embeddings: bool,
    ) -> None:
        spec = env.model
        (layer,) = spec.layers
        assert (
            spec.eagle and target.embedding and layer.attention and isinstance(layer.mlp, MlpSpec)
        )
        hidden_size = spec.hidden_size
        self.spec = spec
        self.attention_sinks: dict[int, Tensor | None] = {}
        self.input_states = target.embedding.weight.new_zeros(max_tokens, hidden_size)
        self._embedding = target.embedding.weight
        if has_embeddings:
            self._embedding = params.add(EMBEDDINGS, spec.vocab_size, hidden_size)
        self._kernels = env.kernels
        self._options = spec.eagle

        num_aux = len(spec.eagle.aux_layers)
        self._aux_norms: list[PlainNorm] = []  # Each for an equal part of the auxiliary states.
        if spec.eagle.norm_before_fc:
            self._aux_norms = [PlainNorm(params.child("input_norm"), env, num_aux * hidden_size)]
        elif spec.eagle.fc_norm:
            self._aux_norms = [PlainNorm(params.child(f"fc_norm.{i}"), env) for i in range(num_aux)]
        fc = LinearModule("fc", num_aux * hidden_size, hidden_size)
        self._fc = Linear(LinearSpec((fc,)), params, env)
        midlayer = params.child("midlayer").in_layer(0)
        self._embedding_norm = ResidualNorm(midlayer.child("input_layernorm"), env, 1.0)
        self._state_norm = PlainNorm(midlayer.child("hidden_norm"), env)
        self._attention = Attention(
            layer.attention, self._embedding_norm, midlayer.child(ATTENTION), env, 2 * hidden_size
        )
        self._mlp_norm = ResidualNorm(midlayer.child("post_attention_layernorm"), env, 1.0)
        self._mlp = DenseMLP(layer.mlp, self._mlp_norm, midlayer.child(MLP), env)
        self._norm = PlainNorm(params.child("norm"), env)

        num_rows = spec.eagle.vocab_size
        self._lm_head = params.add("lm_head.weight", num_rows, hidden_size)
        self._id_offsets = None  # From each row of the LM head to its token's id.
        if num_rows < spec.vocab_size:
            self._id_offsets = params.add("d2t", num_rows, dtype=torch.int64)
        self._token_ids = torch.empty(num_rows, dtype=torch.int64, device=params.device)
        params.after_loading.append(self._fill_token_ids)

    def combine_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        """Turns the target model's [tokens, auxiliary layers * hidden] into input states."""
        if self._aux_norms:
            parts = zip(
                self._aux_norms, aux_hidden_states.chunk(len(self._aux_norms), 1), strict=True
            )
            aux_hidden_states = torch.cat(
                [norm.forward(x.contiguous()) for norm, x in parts], dim=1
            )
        return self._fc.apply(aux_hidden_states)

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        return self._embedding.index_select(0, ids)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        """Returns the next hidden states, which are normed only with `norm_output`."""
        attention = self._attention
        residual = self.input_states[: len(hidden)].clone()
        embeddings = self._embedding_norm.forward(hidden, None)
        normed_states = self._state_norm.forward(residual)
        both = torch.cat([embeddings, normed_states], dim=1)
        if self._options.norm_before_residual:
            residual = normed_states
        attended = attention.mix(attention.in_proj.forward(both, context), both, context)
        normed = self._mlp_norm.forward(attention.project_output(attended, context), residual)
        states = residual + self._mlp.forward_normed(normed, context)
        return self._norm.forward(states) if self._options.norm_output else states

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        """Returns logits over the target model's vocabulary."""
        normed = hidden if self._options.norm_output else self._norm.forward(hidden)
        draft_logits = self._kernels.logits(normed, self._lm_head)
        logits = draft_logits.new_full((len(hidden), self.spec.vocab_size), -torch.inf)
        return logits.index_copy_(1, self._token_ids, draft_logits)

    def _fill_token_ids(self) -> None:
        ids = torch.arange(len(self._token_ids), out=self._token_ids)
        if self._id_offsets is not None:
            ids.add_(self._id_offsets).clamp_(0, self.spec.vocab_size - 1)


class EagleWeights(WeightTable):
    """The parameters of an `EagleHead`."""

    def table_name(self, name: str) -> str | None:
        name = name.removeprefix("model.").replace("layers.0.", "midlayer.")
        is_optional = name in ("t2d", "d2t") or name.endswith("inv_freq")
        return None if is_optional and name not in self.tensors else name
