"""The decoder's parameters, and the table from checkpoint names to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.config.model import EMBEDDING, HEAD, DecoderSpec, QuantSpec
from appliance.kernels.interface import Kernels, Quantized


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Tensor | Quantized  # [out, in]
    bias: Tensor | None
    name: str  # Of the first of the checkpoint's modules that it joins.
    widths: tuple[int, ...]  # Of each of them.

    def apply(self, x: Tensor, kernels: Kernels) -> Tensor:
        if isinstance(self.weight, Quantized):
            return kernels.quantized_linear(x, self.weight, self.bias)
        return kernels.linear(x, self.weight, self.bias)


@dataclass(frozen=True, slots=True)
class LayerWeights:
    attention_norm: Tensor
    qkv: Linear
    qk_norms: tuple[Tensor, Tensor] | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class WeightTable(ABC):
    """Allocated once and never moved: loading copies into the views of `table`."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, quantization: QuantSpec | None = None
    ) -> None:
        self.quantization = quantization
        self._new: Callable[..., Tensor] = torch.empty(0, dtype=dtype, device=device).new_empty
        self.table: dict[str, Tensor] = {}

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.table.values())

    @abstractmethod
    def own_name(self, name: str) -> str | None:
        """What the table calls a checkpoint's tensor. None if the model has no use for it."""

    def _tensor(self, module: str, *shape: int) -> Tensor:
        tensor = self.table[f"{module}.weight"] = self._new(shape)
        return tensor

    def _linear(self, prefix: str, inputs: int, biased: bool, **parts: int) -> Linear:
        """One matrix for several of the checkpoint's, each a slice of its rows."""
        outputs = sum(parts.values())
        modules, rows = [prefix + name for name in parts], [*parts.values()]
        weight = self._quantized(modules, outputs, inputs) or self._new(outputs, inputs)
        bias = self._new(outputs) if biased else None
        stacked: dict[str, Tensor | None]
        if isinstance(weight, Quantized):
            stacked = {"weight": weight.codes, "scales": weight.scales, "zeros": weight.zeros}
            if weight.order is not None:
                self.table |= {f"{module}.order": weight.order for module in modules}
        else:
            stacked = {"weight": weight}
        for index, module in enumerate(modules):
            for name, whole in (stacked | {"bias": bias}).items():
                if whole is not None:
                    self.table[f"{module}.{name}"] = whole.split_with_sizes(rows)[index]
        return Linear(weight, bias, modules[0], tuple(rows))

    def _quantized(self, modules: list[str], outputs: int, inputs: int) -> Quantized | None:
        if not (spec := self.quantization) or not any(map(spec.covers, modules)):
            return None
        if not all(map(spec.covers, modules)):
            raise StartError(f"{' and '.join(modules)} must all be quantized, or none of them")
        groups = outputs, -(-inputs // (spec.group or inputs))
        return Quantized(
            self._new(outputs, inputs * spec.bits // 8, dtype=torch.uint8),
            self._new(groups, dtype=torch.float32 if spec.bits == 8 else torch.float16),
            self._new(groups, dtype=torch.uint8) if spec.bits == 4 else None,
            self._new(inputs, dtype=torch.int32) if spec.is_reordered else None,
            inputs,
            spec.group,
        )

    def _decoder_layer(self, prefix: str, spec: DecoderSpec, inputs: int) -> LayerWeights:
        attention, mlp, hidden = spec.attention, spec.mlp, spec.hidden_size
        dim, at = attention.head_dim, prefix + "self_attn."
        q, kv = attention.heads * dim, attention.kv_heads * dim
        qk_norms = None
        if attention.qk_norm:
            qk_norms = self._tensor(at + "q_norm", dim), self._tensor(at + "k_norm", dim)
        return LayerWeights(
            attention_norm=self._tensor(prefix + "input_layernorm", hidden),
            qkv=self._linear(at, inputs, attention.qkv_bias, q_proj=q, k_proj=kv, v_proj=kv),
            qk_norms=qk_norms,
            output=self._linear(at, q, attention.output_bias, o_proj=hidden),
            mlp_norm=self._tensor(prefix + "post_attention_layernorm", hidden),
            gate_up=self._linear(
                prefix + "mlp.", hidden, mlp.bias, gate_proj=mlp.width, up_proj=mlp.width
            ),
            down=self._linear(prefix + "mlp.", mlp.width, mlp.bias, down_proj=hidden),
        )


class Weights(WeightTable):
    def __init__(
        self, spec: DecoderSpec, dtype: torch.dtype, device: torch.device, generates: bool = True
    ) -> None:
        super().__init__(dtype, device, spec.quantization)
        vocabulary, self._generates = (spec.vocab_size, spec.hidden_size), generates
        self.embedding = self.head = self._tensor(EMBEDDING, *vocabulary)
        self.layers = [
            self._decoder_layer(f"model.layers.{i}.", spec, spec.hidden_size)
            for i in range(spec.layers)
        ]
        self.norm = self._tensor("model.norm", spec.hidden_size)
        if generates and not spec.tied_embeddings:
            self.head = self._tensor(HEAD, *vocabulary)
        self.score = self._tensor("score", spec.labels, spec.hidden_size) if spec.labels else None

    def own_name(self, name: str) -> str | None:
        is_cache = name.endswith("rotary_emb.inv_freq")  # Old files saved it.
        if is_cache or (name == f"{HEAD}.weight" and not self._generates):
            return None
        is_bare = f"model.{name.rpartition('.')[0]}.weight" in self.table
        return f"model.{name}" if is_bare else name
