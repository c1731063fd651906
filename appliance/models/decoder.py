"""The decoder, for every family."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

from torch import Tensor

from appliance.config.layout import LAYERS, local_spec
from appliance.config.model import LayerSpec, NormPlacement
from appliance.config.streams import NGRAM_LOOKUP
from appliance.kernels.interface import Lora
from appliance.layers.context import ForwardContext
from appliance.layers.decoder_layer import (
    DecoderLayer,
    ParallelLayer,
    PreNormLayer,
    SandwichLayer,
    SingleSublayer,
)
from appliance.layers.embedding import Embedding
from appliance.layers.env import ModelEnv
from appliance.layers.hyper_connections import HyperConnectedLayer
from appliance.layers.lm_head import LMHead
from appliance.layers.moe import MoE
from appliance.layers.moe_beside_mlp import MoEBesideMLP
from appliance.layers.ngram_embedding import NgramEmbedding
from appliance.layers.parameters import Parameters
from appliance.layers.per_layer_embeddings import PerLayerEmbeddings
from appliance.layers.post_norm import PostNormLayer
from appliance.layers.rope import MRope
from appliance.layers.routed_experts import RoutedExperts
from appliance.layers.scaled_layer import ScaledLayer
from appliance.models.residuals import SeveralStreams, SingleStream

_LayerType = Callable[[LayerSpec, Parameters, ModelEnv], DecoderLayer]
_LAYER_TYPES: Mapping[NormPlacement, _LayerType] = MappingProxyType(
    {
        "pre": PreNormLayer,
        "post": PostNormLayer,
        "sandwich": SandwichLayer,
        "parallel": ParallelLayer,
        "single": SingleSublayer,
        "hyper": HyperConnectedLayer,
        "scaled": ScaledLayer,
    }
)


def build_layer(spec: LayerSpec, params: Parameters, env: ModelEnv) -> DecoderLayer:
    return _LAYER_TYPES[spec.norm_placement](spec, params, env)


class Decoder:
    """One rank's part of a decoder: a `CausalLM`.

    A rank has the layers of its pipeline stage. The first stage has the LM head, and the last has
    the final norm. Only rank 0 has the embeddings and a classifier.
    """

    def __init__(
        self, params: Parameters, env: ModelEnv, *, generates: bool = True, lends_head: bool = False
    ) -> None:
        """A model that does not generate has no LM head of its own to load.

        With `lends_head`, `compute_logits` works on rank 0 even if the head is sharded.
        """
        spec = env.model
        self.spec = local_spec(spec, params.parallel)
        self.embedding = self.lm_head = self._classifier = None
        self.ngram_embeddings: list[NgramEmbedding] = []
        is_tied = spec.tied_embeddings or not generates
        if params.parallel.rank == 0:
            self.embedding = Embedding(params, env, is_tied=is_tied)
        if params.parallel.pp_rank == 0:
            self.lm_head = LMHead(params, env, self.embedding, is_tied=is_tied, is_lent=lends_head)
        if params.parallel.rank == 0:
            if spec.num_labels:
                self._classifier = params.add("score.weight", spec.num_labels, spec.hidden_size)
            self.ngram_embeddings = [
                NgramEmbedding(ngrams, params.child(f"{LAYERS}.{index}.{NGRAM_LOOKUP}"))
                for index, ngrams in spec.ngram_layers.items()
            ]
        self._layers = {
            index: build_layer(
                spec.layers[index], params.child(f"{LAYERS}.{index}").in_layer(index), env
            )
            for index in env.stage_layers
        }
        self._residual = (SeveralStreams if spec.streams else SingleStream)(params, env)
        self._mrope = None
        if spec.mrope:
            self._mrope = MRope(spec.mrope, env.rope_tables, spec.index_block_size)
        self._per_layer_embeddings = None
        if spec.per_layer_embeddings:
            self._per_layer_embeddings = PerLayerEmbeddings(
                spec.per_layer_embeddings, params.in_layer(0), env
            )
        self.attention_sinks = {
            index: layer.mixer.sinks for index, layer in self._layers.items() if layer.mixer
        }

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        """Returns the final hidden states, or on an earlier pipeline stage the residual stream."""
        if self._mrope:
            context = self._mrope.prepare(context, len(hidden))
        if self._per_layer_embeddings:
            inputs = self._per_layer_embeddings.forward(hidden, context)
            context = replace(context, per_layer_inputs=inputs)
        num_tokens = len(hidden)
        deepstack = context.buffers.deepstack
        residual = self._residual.begin(hidden, context)
        for index, layer in self._layers.items():
            hidden, residual = layer.forward(hidden, residual, context)
            if deepstack is not None and index < deepstack.shape[1]:
                residual += context.of_kept_tokens(deepstack[:num_tokens, index], len(residual))
        return self._residual.end(hidden, residual, context)

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        assert self.embedding
        return self.embedding.forward(ids, lora)

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        assert self.lm_head
        return self.lm_head.forward(hidden, lora)

    def classify(self, pooled: Tensor) -> Tensor:
        """Applies the classifier head to one vector, which is unchanged if the model has none."""
        if self._classifier is None:
            return pooled
        return self._classifier.float() @ pooled.float()

    def routed_experts(self) -> dict[int, RoutedExperts]:
        """Returns the experts of this stage's MoE layers, by the index of the layer."""
        mlps = {index: layer.mlp for index, layer in self._layers.items()}
        return {
            index: mlp.experts for index, mlp in mlps.items() if isinstance(mlp, MoE | MoEBesideMLP)
        }
