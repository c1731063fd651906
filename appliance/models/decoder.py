"""The forward pass, for every family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.layout import adaptable_modules
from appliance.config.model import EMBEDDING, HEAD, Activation, DecoderSpec
from appliance.distributed.communicator import Communicator
from appliance.kernels.interface import Kernels, LayerCache, Lora, Norm, Projected, Rotary
from appliance.models.rope import Angles
from appliance.models.shards import own_spec
from appliance.models.table import Linear
from appliance.models.weights import LayerWeights, Stack

Project = Callable[[Tensor, Linear], Tensor]


@dataclass(slots=True)
class OwnTokens:
    """With DP attention: those of a step's tokens that this rank attends for."""

    chosen: Tensor  # Their indices among all.
    back: Tensor  # For each of all, its index among ours, or -1.
    count: int = 0  # A graph takes as many as the step has, and 0 says so.
    lora: Lora | None = None


class Decoder:
    """One rank's layers. Any stage but the last gives the residual stream."""

    def __init__(
        self,
        spec: DecoderSpec,
        weights: Stack,
        angles: Angles,
        kernels: Kernels,
        communicator: Communicator | None = None,
    ) -> None:
        self._communicator = communicator = communicator or Communicator(weights.embedding.device)
        self.spec = spec = own_spec(spec, communicator.parallel)
        self.sinks = [layer.sinks for layer in weights.layers]
        self.own_tokens: OwnTokens | None = None
        self._weights = weights
        self._kernels = kernels
        self._first = communicator.parallel.layers(spec.layers).start
        self._rotaries = [
            Rotary(angles(spec.rope_of(index)), layer.qk_norms, spec.rope.is_interleaved)
            for index, layer in enumerate(weights.layers, self._first)
        ]
        self._modules = {name: index for index, name in enumerate(adaptable_modules(spec))}
        self._taps: list[tuple[int, Tensor]] = []
        self._routed_experts: Tensor | None = None
        self._mrope_deltas: Tensor | None = None
        self._by_axis = angles.by_axis(spec.rope) if spec.rope.sections else None

    def tap(self, layers: tuple[int, ...], max_tokens: int) -> Tensor:
        """A buffer in which each later pass leaves the inputs of these layers, side by side.

        The layer after the last stands for the final hidden states.
        """
        features = self._weights.embedding.new_zeros(max_tokens, len(layers), self.spec.hidden_size)
        self._taps = list(zip(layers, features.unbind(1), strict=True))
        return features.flatten(1)

    def tap_routes(self, max_tokens: int) -> Tensor:
        """A buffer of [tokens, layers, chosen] in which each later pass leaves its experts."""
        assert self.spec.experts
        shape = max_tokens, self.spec.layers, self.spec.experts.chosen
        self._routed_experts = self._weights.embedding.new_zeros(shape, dtype=torch.int16)
        return self._routed_experts

    def shift_positions(self, max_tokens: int) -> Tensor:
        """A buffer of [3, tokens], which each later pass adds to its rotary positions."""
        self._mrope_deltas = self._weights.embedding.new_zeros(3, max_tokens, dtype=torch.int32)
        return self._mrope_deltas

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        out, scale = self._weights.embedding.index_select(0, ids), self.spec.scales.embedding
        if lora:
            module, widths = self._modules[EMBEDDING], (self.spec.hidden_size,)
            self._kernels.add_lora(out, ids, lora, module, widths, self.spec.vocab_size)
        return out if scale == 1 else out * scale

    def forward(
        self, x: Tensor, layer_caches: Sequence[LayerCache], lora: Lora | None,
        attend: Callable[[int], None], kept: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """After the last attention only the tokens at `kept` go on, if that is given."""
        kernels, scales, own = self._kernels, self.spec.scales, self.own_tokens
        chosen = own.chosen[: own.count or len(x)] if own else None
        project, activation = partial(self._project, lora), self.spec.mlp.activation
        project_own = partial(self._project, own.lora) if own and lora else project
        (rotaries, layer_caches), residual = (
            self._rotation(layer_caches, len(x), chosen),
            torch.zeros_like(x),
        )
        for index, (layer, (batch, kv)) in enumerate(
            zip(self._weights.layers, layer_caches, strict=True)
        ):
            scale = scales.residual if index else 1.0 if self._first else scales.input
            stream, qkv = (x, residual, layer.attention_norm, scale), layer.linears["qkv"]
            if chosen is None:
                heads, normed, residual = self._enter(*stream, lora, qkv)
            else:
                normed = kernels.add_norm(*stream)
                heads = project_own(normed[chosen], qkv)
            self._leave(self._first + index, residual)
            heads = self._heads(heads, layer, project_own)
            kernels.rope_and_store_kv(heads, rotaries[index], batch, kv)
            attend(index)
            x = batch.attended[: len(heads)]
            if kept is not None and index == len(layer_caches) - 1:
                x, normed, residual = (each.index_select(0, kept) for each in (x, normed, residual))
                lora = lora and lora.by_row
                project = project_own = partial(self._project, lora)
            x = self._output(x, layer, project_own)
            if own:  # The sum then also gathers the tokens of all lanes.
                back = own.back[: len(normed)]
                x = x[back].masked_fill_(back[:, None] < 0, 0)
            x = self._communicator.all_reduce(x)
            if layer.after_norms:
                x = kernels.add_norm(x, None, layer.after_norms[0], 1.0)
            inner, gate_up = None, layer.linears.get("gate_up")
            if not layer.mlp_norm:
                residual.add_(x, alpha=scales.residual)
                inner = (
                    kernels.act_and_mul(project(normed, gate_up), activation) if gate_up else None
                )
            elif gate_up:
                stream = x, residual, layer.mlp_norm, scales.residual
                inner, normed, residual = self._enter(*stream, lora, gate_up, activation)
            else:
                normed = kernels.add_norm(x, residual, layer.mlp_norm, scales.residual)
            x = self._communicator.all_reduce(
                self._mlp(normed, inner, self._first + index, layer, project)
            )
            if layer.after_norms:
                x = kernels.add_norm(x, None, layer.after_norms[1], 1.0)
        if not self._weights.norm:
            return residual.add_(x, alpha=scales.residual)
        hidden = kernels.add_norm(x, residual, self._weights.norm, scales.residual)
        self._leave(self._first + len(layer_caches), hidden)
        return hidden

    def logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        out, scales = self._kernels.logits(hidden, self._weights.head), self.spec.scales
        if lora:
            module, widths = self._modules[HEAD], (self.spec.vocab_size,)
            self._kernels.add_lora(out, hidden, lora, module, widths, self.spec.hidden_size)
        if scales.logits != 1:
            out *= scales.logits
        return out.div_(cap).tanh_().mul_(cap) if (cap := scales.logit_cap) else out

    def score(self, pooled: Tensor) -> Tensor:
        """Unchanged if there is no score head."""
        weight = self._weights.score
        return pooled if weight is None else weight.float() @ pooled.float()

    def _enter(
        self, x: Tensor, residual: Tensor, norm: Norm, scale: float, lora: Lora | None,
        linear: Linear, activation: Activation | None = None,
    ) -> Projected:  # fmt: skip
        """A block's norm and its first matrix."""
        kernels, stream = self._kernels, (x, residual, norm, scale)
        if isinstance(linear.weight, Tensor) and not lora:
            return kernels.norm_linear(*stream, linear.weight, linear.bias, activation)
        normed = kernels.add_norm(*stream)
        if lora and activation and len(linear.widths) == 2:
            out, module = linear.apply(normed, kernels), self._modules[linear.name]
            return Projected(
                kernels.gated_lora(out, normed, lora, module, activation), normed, residual
            )
        out = self._project(lora, normed, linear)
        return Projected(
            kernels.act_and_mul(out, activation) if activation else out, normed, residual
        )

    def _project(self, lora: Lora | None, x: Tensor, linear: Linear) -> Tensor:
        out = linear.apply(x, self._kernels)
        if lora:
            module = self._modules[linear.name]
            self._kernels.add_lora(out, x, lora, module, linear.widths, x.shape[1])
        return out

    def _rotation(
        self, layer_caches: Sequence[LayerCache], tokens: int, chosen: Tensor | None
    ) -> tuple[list[Rotary], Sequence[LayerCache]]:
        """With shifts, the step has a table of its own, in which each token's row is its index."""
        if not self._by_axis or self._mrope_deltas is None:
            return self._rotaries, layer_caches
        mrope_deltas = (
            self._mrope_deltas[:, :tokens] if chosen is None else self._mrope_deltas[:, chosen]
        )
        positions = layer_caches[0].batch.positions[: (tokens := mrope_deltas.shape[1])]
        angles = self._by_axis(positions + mrope_deltas)
        rows = torch.arange(tokens, dtype=positions.dtype, device=positions.device)
        return (
            [replace(rotary, angles=angles) for rotary in self._rotaries],
            [LayerCache(replace(batch, positions=rows), kv) for batch, kv in layer_caches],
        )

    def _leave(self, index: int, states: Tensor) -> None:
        for tapped, features in self._taps:
            if tapped == index:
                features[: len(states)] = states

    def _heads(self, out: Tensor, layer: LayerWeights, project: Project) -> Tensor:
        """Queries, keys and values side by side, not yet rotated."""
        attention = self.spec.attention
        if layer.head_norms is not None:
            qk = out.unflatten(1, (-1, attention.head_dim))[:, : len(layer.head_norms)]
            qk.copy_(F.layer_norm(qk, qk.shape[2:], eps=self.spec.norm_eps) * layer.head_norms)
        if not (layer.latent and (sizes := attention.latent)):
            return out
        # The queries take in the keys' projection, so that all heads attend to the latent itself.
        norm, turned = self._kernels.add_norm, attention.head_dim - sizes.rank
        q, latent, key = out.tensor_split([-attention.head_dim, -turned], dim=1)
        if layer.latent.query_norm:
            q = norm(q.contiguous(), None, layer.latent.query_norm, 1.0)
            q = project(q, layer.linears["query"])
        plain, q = q.unflatten(1, (attention.heads, -1)).tensor_split([sizes.plain_dim], dim=2)
        absorbed = torch.einsum("thd,hdr->thr", plain, layer.latent.up[:, : sizes.plain_dim])
        latent = norm(latent.contiguous(), None, layer.latent.norm, 1.0)
        return torch.cat([torch.cat([q, absorbed], 2).flatten(1), key, latent], 1)

    def _output(self, attended: Tensor, layer: LayerWeights, project: Project) -> Tensor:
        if layer.latent and (sizes := self.spec.attention.latent):
            attended = torch.einsum("thr,hvr->thv", attended, layer.latent.up[:, sizes.plain_dim :])
        return project(attended.flatten(1).contiguous(), layer.linears["output"])

    def _mlp(
        self, x: Tensor, inner: Tensor | None, index: int, layer: LayerWeights, project: Project
    ) -> Tensor:
        """`inner` is the dense part's activation."""
        if not (experts := layer.experts):
            assert inner is not None
            return project(inner, layer.linears["down"])
        kernels, activation = self._kernels, self.spec.mlp.activation
        chosen, shares = experts.choose(x, kernels)
        dense = None if inner is None else project(inner, layer.linears["down"])
        if self._routed_experts is not None:
            self._routed_experts[: len(x), index] = chosen
        if dense is not None and experts.shared_gate is not None:
            dense *= kernels.linear(x, experts.shared_gate, None).sigmoid()
        return kernels.fused_moe(
            x, experts.locate(chosen), shares, experts.weights, activation, dense
        )
