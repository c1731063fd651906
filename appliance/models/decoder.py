"""The forward pass, for every family."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.layout import adaptable_modules, local_spec
from appliance.config.model import EMBEDDING, HEAD, Activation, DecoderSpec
from appliance.distributed.communicator import Communicator
from appliance.kernels.interface import Kernels, LayerCache, Lora, Norm, Projected, Rotary
from appliance.layers.context import ForwardBuffers, ForwardContext
from appliance.models.rope import Angles
from appliance.models.weight_table import Linear
from appliance.models.weights import LayerWeights, Stack

Project = Callable[[Tensor, Linear], Tensor]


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
        self.spec = spec = local_spec(spec, communicator.parallel)
        self.attention_sinks = [layer.sinks for layer in weights.layers]
        self._weights = weights
        self._kernels = kernels
        self._first = communicator.parallel.layers(spec.num_layers).start
        self._rotaries = [
            Rotary(angles(rope), layer.qk_norms, rope.is_interleaved)
            for index, layer in enumerate(weights.layers, self._first)
            if (rope := spec.layers[index].mixer.rope)
        ]
        self._modules = {name: index for index, name in enumerate(adaptable_modules(spec))}
        self._by_axis = angles.by_axis(spec.mrope) if spec.mrope else None
        self._attention = spec.layers[0].mixer
        self._activation = spec.layers[0].mlp.activation

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        out, scale = self._weights.embedding.index_select(0, ids), self.spec.scales.embedding
        if lora:
            module, widths = self._modules[EMBEDDING], (self.spec.hidden_size,)
            self._kernels.add_lora(out, ids, lora, module, widths, self.spec.vocab_size)
        return out if scale == 1 else out * scale

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        layer_caches, lora, attend = context.layer_caches, context.lora, context.attend
        kept, buffers = context.last_token_indices, context.buffers
        kernels, scales, own = self._kernels, self.spec.scales, buffers.dp_tokens
        chosen = own.local_indices[: own.num_local_tokens or len(x)] if own else None
        project, activation = partial(self._project, lora), self._activation
        project_own = partial(self._project, own.lora) if own and lora else project
        (rotaries, layer_caches), residual = (
            self._rotation(layer_caches, len(x), chosen, buffers.mrope_deltas),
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
            self._leave(buffers, self._first + index, residual)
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
                back = own.inverse_indices[: len(normed)]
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
                self._mlp(
                    normed, inner, self._first + index, layer, project, buffers.routed_experts
                )
            )
            if layer.after_norms:
                x = kernels.add_norm(x, None, layer.after_norms[1], 1.0)
        if not self._weights.norm:
            return residual.add_(x, alpha=scales.residual)
        hidden = kernels.add_norm(x, residual, self._weights.norm, scales.residual)
        self._leave(buffers, self._first + len(layer_caches), hidden)
        return hidden

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        out, scales = self._kernels.logits(hidden, self._weights.head), self.spec.scales
        if lora:
            module, widths = self._modules[HEAD], (self.spec.vocab_size,)
            self._kernels.add_lora(out, hidden, lora, module, widths, self.spec.hidden_size)
        if scales.logits != 1:
            out *= scales.logits
        return out.div_(cap).tanh_().mul_(cap) if (cap := scales.logit_softcap) else out

    def classify(self, pooled: Tensor) -> Tensor:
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
        self,
        layer_caches: Sequence[LayerCache],
        tokens: int,
        chosen: Tensor | None,
        deltas: Tensor | None,
    ) -> tuple[list[Rotary], Sequence[LayerCache]]:
        """With shifts, the step has a table of its own, in which each token's row is its index."""
        if not self._by_axis or deltas is None:
            return self._rotaries, layer_caches
        mrope_deltas = deltas[:, :tokens] if chosen is None else deltas[:, chosen]
        positions = layer_caches[0].batch.positions[: (tokens := mrope_deltas.shape[1])]
        angles = self._by_axis(positions + mrope_deltas)
        rows = torch.arange(tokens, dtype=positions.dtype, device=positions.device)
        return (
            [replace(rotary, angles=angles) for rotary in self._rotaries],
            [LayerCache(replace(batch, positions=rows), kv) for batch, kv in layer_caches],
        )

    def _leave(self, buffers: ForwardBuffers, index: int, states: Tensor) -> None:
        for column, layer in enumerate(buffers.aux_layers):
            if layer == index and buffers.aux_hidden_states is not None:
                buffers.aux_hidden_states[: len(states), column] = states

    def _heads(self, out: Tensor, layer: LayerWeights, project: Project) -> Tensor:
        """Queries, keys and values side by side, not yet rotated."""
        attention = self._attention
        if layer.head_norms is not None:
            qk = out.unflatten(1, (-1, attention.head_dim))[:, : len(layer.head_norms)]
            qk.copy_(F.layer_norm(qk, qk.shape[2:], eps=self.spec.norm_eps) * layer.head_norms)
        if not (layer.latent and (sizes := attention.mla)):
            return out
        # The queries take in the keys' projection, so that all heads attend to the latent itself.
        norm, turned = self._kernels.add_norm, attention.head_dim - sizes.kv_lora_rank
        q, latent, key = out.tensor_split([-attention.head_dim, -turned], dim=1)
        if layer.latent.query_norm:
            q = norm(q.contiguous(), None, layer.latent.query_norm, 1.0)
            q = project(q, layer.linears["query"])
        plain, q = q.unflatten(1, (attention.num_heads, -1)).tensor_split(
            [sizes.qk_nope_head_dim], dim=2
        )
        absorbed = torch.einsum("thd,hdr->thr", plain, layer.latent.up[:, : sizes.qk_nope_head_dim])
        latent = norm(latent.contiguous(), None, layer.latent.norm, 1.0)
        return torch.cat([torch.cat([q, absorbed], 2).flatten(1), key, latent], 1)

    def _output(self, attended: Tensor, layer: LayerWeights, project: Project) -> Tensor:
        if layer.latent and (sizes := self._attention.mla):
            attended = torch.einsum(
                "thr,hvr->thv", attended, layer.latent.up[:, sizes.qk_nope_head_dim :]
            )
        return project(attended.flatten(1).contiguous(), layer.linears["output"])

    def _mlp(
        self,
        x: Tensor,
        inner: Tensor | None,
        index: int,
        layer: LayerWeights,
        project: Project,
        routed_experts: Tensor | None,
    ) -> Tensor:
        """`inner` is the dense part's activation."""
        if not (experts := layer.experts):
            assert inner is not None
            return project(inner, layer.linears["down"])
        kernels, activation = self._kernels, self._activation
        chosen, shares = experts.choose(x, kernels)
        dense = None if inner is None else project(inner, layer.linears["down"])
        if routed_experts is not None:
            routed_experts[: len(x), index] = chosen
        if dense is not None and experts.shared_gate is not None:
            dense *= kernels.linear(x, experts.shared_gate, None).sigmoid()
        return kernels.fused_moe(
            x, experts.locate(chosen), shares, experts.weights, activation, dense
        )
