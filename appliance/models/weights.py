"""The decoder's parameters, under their names in a checkpoint."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.config.layout import Role, projections
from appliance.config.model import EMBEDDING, HEAD, DecoderSpec
from appliance.config.parallel import SINGLE_RANK, ParallelConfig, Share
from appliance.kernels.interface import Norm
from appliance.models.experts import (
    Experts,
    expert_names,
    new_experts,
    rename_experts,
    unstack_experts,
)
from appliance.models.shards import first_heads, own_spec
from appliance.models.table import Linear, Named, WeightTable

_LATENT_EPS = 1e-6  # Whatever the config says of the other norms.
_WRAPPER = re.compile(r"^(model\.)?(language_model\.(model\.)*|text_model\.)")
_UNLEARNT = "rotary_emb.inv_freq", "embeddings.position_ids"  # Old files saved them.
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True, slots=True)
class Latent:
    query_norm: Norm | None
    norm: Norm
    up: Tensor  # [heads, plain_dim + value_dim, rank]: from the latent to a key and a value.


@dataclass(frozen=True, slots=True)
class LayerWeights:
    linears: dict[Role, Linear]
    attention_norm: Norm
    mlp_norm: Norm | None  # None if the MLP runs beside attention, on the same input.
    after_norms: tuple[Norm, Norm] | None  # Of what attention and the MLP give.
    qk_norms: tuple[Norm, Norm] | None
    head_norms: Tensor | None  # [heads + kv_heads, head_dim], of layer norms.
    sinks: Tensor | None
    latent: Latent | None
    experts: Experts | None


class Stack(NamedTuple):
    embedding: Tensor
    layers: list[LayerWeights]
    norm: Norm | None  # Only the last stage has it.
    head: Tensor
    score: Tensor | None


class Weights(WeightTable):
    def __init__(
        self,
        spec: DecoderSpec,
        dtype: torch.dtype,
        device: torch.device,
        generates: bool = True,
        tower: WeightTable | None = None,
        parallel: ParallelConfig = SINGLE_RANK,
    ) -> None:
        super().__init__(dtype, device, spec.quantization)
        self._spec, self._generates = spec, generates
        vocabulary, is_first = (spec.vocab_size, spec.hidden_size), parallel.rank == 0
        embedding = head = self.weight(EMBEDDING, *vocabulary) if is_first else self.new(0)
        layers = [
            new_layer(self, f"model.layers.{i}.", spec, i, parallel=parallel)
            for i in parallel.layers(spec.layers)
        ]
        norm = (
            new_norm(self, "model.norm", spec) if parallel.pp_rank == parallel.pp_size - 1 else None
        )
        if is_first and generates and not spec.tied_embeddings:
            head = self.weight(HEAD, *vocabulary)
        elif is_first:
            self.ties[f"{HEAD}.weight"] = f"{EMBEDDING}.weight"
        has_score = is_first and spec.labels
        score = self.weight("score", spec.labels, spec.hidden_size) if has_score else None
        self.stack = Stack(embedding, layers, norm, head, score)
        self.tower = tower
        self.table |= tower.table if tower else {}

    def own_name(self, name: str) -> str | None:
        if self.tower and (own := self.tower.own_name(name)):
            return None if own.endswith(_UNLEARNT) else own
        spec, name = self._spec, _WRAPPER.sub("model.", name).replace(f"model.{HEAD}", HEAD)
        if name.startswith(("layers.", "embed_tokens.", "norm.")):  # Saved with no head.
            name = f"model.{name}"
        layer = _LAYER.match(name)
        if (
            name.endswith(_UNLEARNT)
            or name.removeprefix("model.").startswith(spec.unused)
            or (name == f"{HEAD}.weight" and not self._generates)
            or (layer and spec.layers <= int(layer[1]) < spec.layers + spec.draft_layers)
        ):
            return None
        return rename_experts(name) if spec.experts else name

    def own_names(self, name: str) -> list[str]:
        return [n for own in super().own_names(name) for n in expert_names(own, self._spec.experts)]

    def own_tensors(self, name: str, tensor: Tensor) -> Named:
        for own, whole in super().own_tensors(name, tensor):
            yield from unstack_experts(own, whole, self._spec.experts)


def new_norm(table: WeightTable, module: str, spec: DecoderSpec, width: int = 0) -> Norm:
    width = width or spec.hidden_size
    bias = table.named(f"{module}.bias", width) if spec.norm == "layer" else None
    return Norm(table.weight(module, width), spec.norm_eps, bias, float(spec.norm == "rms + 1"))


def new_layer(
    table: WeightTable,
    prefix: str,
    spec: DecoderSpec,
    index: int,
    inputs: int = 0,
    parallel: ParallelConfig = SINGLE_RANK,
) -> LayerWeights:
    """`inputs` is the width that attention reads, if that is not the hidden size."""
    firsts, spec = (
        dict(zip("qk", first_heads(spec, parallel), strict=True)),
        own_spec(spec, parallel),
    )
    attention, at, roles = spec.attention, prefix + "self_attn.", projections(spec, index)
    shares: dict[Role, Share] = {"output": parallel.heads, "down": parallel.mlp}
    for role, share in shares.items():  # The ranks' results are summed, so one adds the bias.
        if role in roles and share.number:
            roles[role] = roles[role]._replace(bias=False)
    roles["qkv"] = roles["qkv"]._replace(inputs=inputs or spec.hidden_size)

    def norm(name: str, width: int = 0) -> Norm:
        return new_norm(table, prefix + name, spec, width)

    mlp_norm = None if spec.block == "parallel" else norm("post_attention_layernorm")
    after_norms = qk_norms = head_norms = None
    if mlp_norm and spec.block == "sandwich":
        after_norms = mlp_norm, norm("post_feedforward_layernorm")
        mlp_norm = norm("pre_feedforward_layernorm")
    if attention.qk_norm:
        dim = attention.head_dim
        qk_norms = norm("self_attn.q_norm", dim), norm("self_attn.k_norm", dim)
    if attention.head_norms:
        counts = {"q": attention.heads, "k": attention.kv_heads}
        names = [
            f"{at}{x}_layernorm.norms.{firsts[x] + i}.weight"
            for x in counts
            for i in range(counts[x])
        ]
        head_norms = table.new(len(names), attention.head_dim)
        table.table.update(zip(names, head_norms, strict=True))
    experts = spec.experts_of(index)
    return LayerWeights(
        linears={role: table.linear(prefix, *joined) for role, joined in roles.items()},
        attention_norm=norm("input_layernorm"),
        mlp_norm=mlp_norm,
        after_norms=after_norms,
        qk_norms=qk_norms,
        head_norms=head_norms,
        sinks=table.named(at + "sinks", attention.heads) if attention.sinks else None,
        latent=_new_latent(table, at, spec),
        experts=new_experts(table, prefix + "mlp.", experts, spec.hidden_size, parallel)
        if experts
        else None,
    )


def _new_latent(table: WeightTable, at: str, spec: DecoderSpec) -> Latent | None:
    if not (latent := spec.attention.latent):
        return None

    def norm(name: str, width: int) -> Norm:
        return Norm(table.weight(at + name, width), _LATENT_EPS)

    heads, width = spec.attention.heads, latent.plain_dim + latent.value_dim
    return Latent(
        norm("q_a_layernorm", latent.query_rank) if latent.query_rank else None,
        norm("kv_a_layernorm", latent.rank),
        table.weight(at + "kv_b_proj", heads * width, latent.rank).view(heads, width, -1),
    )
