"""The decoder's parameters, under their names in a checkpoint."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.config.layout import (
    down_proj,
    gate_up_proj,
    local_spec,
    mla_input_proj,
    mla_q_b_proj,
    o_proj,
    qkv_proj,
)
from appliance.config.model import EMBEDDING, HEAD, DecoderSpec, MoESpec
from appliance.config.parallel import SINGLE_RANK, ParallelConfig
from appliance.kernels.interface import Norm
from appliance.models.experts import (
    Experts,
    expert_names,
    new_experts,
    rename_experts,
    unstack_experts,
)
from appliance.models.shards import first_heads
from appliance.models.weight_table import Linear, Named, WeightTable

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
    linears: dict[str, Linear]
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
            for i in parallel.layers(spec.num_layers)
        ]
        norm = (
            new_norm(self, "model.norm", spec) if parallel.pp_rank == parallel.pp_size - 1 else None
        )
        if is_first and generates and not spec.tied_embeddings:
            head = self.weight(HEAD, *vocabulary)
        elif is_first:
            self.tied_names[f"{HEAD}.weight"] = f"{EMBEDDING}.weight"
        has_score = is_first and spec.num_labels
        score = self.weight("score", spec.num_labels, spec.hidden_size) if has_score else None
        self.stack = Stack(embedding, layers, norm, head, score)
        self.tower = tower
        self.tensors |= tower.tensors if tower else {}

    def table_name(self, name: str) -> str | None:
        if self.tower and (own := self.tower.table_name(name)):
            return None if own.endswith(_UNLEARNT) else own
        spec, name = self._spec, _WRAPPER.sub("model.", name).replace(f"model.{HEAD}", HEAD)
        if name.startswith(("layers.", "embed_tokens.", "norm.")):  # Saved with no head.
            name = f"model.{name}"
        layer = _LAYER.match(name)
        if (
            name.endswith(_UNLEARNT)
            or name.removeprefix("model.").startswith(spec.ignored_prefixes)
            or (name == f"{HEAD}.weight" and not self._generates)
            or (layer and spec.num_layers <= int(layer[1]) < spec.num_layers + spec.num_mtp_layers)
        ):
            return None
        return rename_experts(name) if spec.moe else name

    def table_names(self, name: str) -> list[str]:
        return [n for own in super().table_names(name) for n in expert_names(own, self._spec.moe)]

    def table_tensors(self, name: str, tensor: Tensor) -> Named:
        for own, whole in super().table_tensors(name, tensor):
            yield from unstack_experts(own, whole, self._spec.moe)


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
        local_spec(spec, parallel),
    )
    layer = spec.layers[index]
    attention = layer.mixer
    at = prefix + "self_attn."
    experts = layer.mlp if isinstance(layer.mlp, MoESpec) else None
    first = mla_input_proj if attention.mla else qkv_proj
    roles = {
        "qkv": (at, first(attention, inputs or spec.hidden_size)),
        "output": (at, o_proj(attention, spec.hidden_size)),
    }
    if attention.mla and attention.mla.q_lora_rank:
        roles["query"] = (at, mla_q_b_proj(attention))
    if mlp := layer.mlp.shared_expert if isinstance(layer.mlp, MoESpec) else layer.mlp:
        mlp_at = prefix + (f"mlp.{experts.shared_expert_name}." if experts else "mlp.")
        roles["gate_up"] = (mlp_at, gate_up_proj(mlp, spec.hidden_size))
        roles["down"] = (mlp_at, down_proj(mlp, spec.hidden_size))
    # The ranks' results are summed, so one adds the bias.
    lacks_bias = {"output": parallel.heads.number, "down": parallel.mlp.number}
    linears = {
        role: table.linear(
            name,
            modules[0].input_size,
            {m.name: m.output_size for m in modules},
            bias and not lacks_bias.get(role),
        )
        for role, (name, (modules, bias)) in roles.items()
    }

    def norm(name: str, width: int = 0) -> Norm:
        return new_norm(table, prefix + name, spec, width)

    mlp_norm = None if layer.norm_placement == "parallel" else norm("post_attention_layernorm")
    after_norms = qk_norms = head_norms = None
    if mlp_norm and layer.norm_placement == "sandwich":
        after_norms = mlp_norm, norm("post_feedforward_layernorm")
        mlp_norm = norm("pre_feedforward_layernorm")
    if attention.qk_norm == "head_rms":
        dim = attention.head_dim
        qk_norms = norm("self_attn.q_norm", dim), norm("self_attn.k_norm", dim)
    if attention.qk_norm == "head_layer":
        counts = {"q": attention.num_heads, "k": attention.num_kv_heads}
        names = [
            f"{at}{x}_layernorm.norms.{firsts[x] + i}.weight"
            for x in counts
            for i in range(counts[x])
        ]
        head_norms = table.new(len(names), attention.head_dim)
        table.tensors.update(zip(names, head_norms, strict=True))
    return LayerWeights(
        linears=linears,
        attention_norm=norm("input_layernorm"),
        mlp_norm=mlp_norm,
        after_norms=after_norms,
        qk_norms=qk_norms,
        head_norms=head_norms,
        sinks=table.named(at + "sinks", attention.num_heads) if attention.has_sinks else None,
        latent=_new_latent(table, at, spec),
        experts=new_experts(table, prefix + "mlp.", experts, spec.hidden_size, parallel)
        if experts
        else None,
    )


def _new_latent(table: WeightTable, at: str, spec: DecoderSpec) -> Latent | None:
    if not (latent := spec.layers[0].mixer.mla):
        return None

    def norm(name: str, width: int) -> Norm:
        return Norm(table.weight(at + name, width), _LATENT_EPS)

    heads, width = spec.layers[0].mixer.num_heads, latent.qk_nope_head_dim + latent.v_head_dim
    return Latent(
        norm("q_a_layernorm", latent.q_lora_rank) if latent.q_lora_rank else None,
        norm("kv_a_layernorm", latent.kv_lora_rank),
        table.weight(at + "kv_b_proj", heads * width, latent.kv_lora_rank).view(heads, width, -1),
    )
