"""Chooses the size of a step, so that its memory leaves a small GPU room for the KV pool."""

from dataclasses import dataclass

import torch

from appliance.config.engine import EngineConfig
from appliance.config.layout import all_gemms
from appliance.config.model import DecoderSpec, EncoderSpec, LayerSpec, MlpSpec, ModelSpec, MoESpec
from appliance.config.quantization import ANY_EXPERT
from appliance.kernels.device_profile import device_profile
from appliance.kernels.interface import MAX_INDEX_SCORES

_GPU_TOKENS = 8192
_GPU_SLOTS = 512
_CPU_TOKENS = 512
_CPU_SLOTS = 64
_CPU_DRAFT_ROWS = 32  # Past these, a row costs what its token is worth.
_DIVISORS = 1, 2, 4, 8  # Of a GPU's default step.
_MAX_STEP_SHARE = 1 / 3  # Of the memory that the weights leave, for a step of a default size.
# A GPU also holds the libraries' kernels and workspaces, and CUDA graphs, more for a larger step.
_LIBRARY_BYTES = 640 << 20
_GRAPH_BYTES = 896 << 20
_DRAFT_WORKSPACE_BYTES = 256 << 20  # A draft model has an attention workspace of its own.


@dataclass(frozen=True, kw_only=True)
class StepSize:
    """The largest step that the engine may run."""

    tokens: int  # Of prefill.
    slots: int
    draft_rows: int  # A step with draft tokens has at most this many rows.
    image_tokens: int = 0  # An image that must run in one step may take it so far past `tokens`.

    @property
    def max_rows(self) -> int:
        return max(self.slots, self.draft_rows)

    @property
    def max_tokens(self) -> int:
        return self.tokens + self.image_tokens + self.max_rows


@dataclass(frozen=True, kw_only=True)
class StepMemory:
    """What the memory of a step depends on, beside its size."""

    specs: list[ModelSpec]  # This rank's part of the model, and the draft model.
    dtype: torch.dtype
    device: torch.device
    max_length: int  # No sequence is longer.

    def bytes_for(self, step: StepSize) -> int:
        """A bound on what the step needs beside weights and KV."""
        size = sum(self._model_bytes(spec, step) for spec in self.specs)
        if self.device.type != "cuda":
            return size
        # Once in the CUDA graphs' pool, and once for the steps that have no graph.
        size += 2 * sum(self._quantized_gemm_bytes(spec, step) for spec in self.specs)
        size += _DRAFT_WORKSPACE_BYTES * (len(self.specs) - 1)
        scale = min(max(step.tokens / _GPU_TOKENS, step.slots / _GPU_SLOTS), 1)
        return size + _LIBRARY_BYTES + int(_GRAPH_BYTES * scale)

    def _model_bytes(self, spec: ModelSpec, step: StepSize) -> int:
        if isinstance(spec, EncoderSpec):
            width = 3 * spec.intermediate_size + 5 * spec.hidden_size
            rotary_dims = sum(
                rope.rotary_dim for rope in {each.rope for each in spec.attentions} if rope
            )
        else:
            width = max(_activation_width(layer, spec.hidden_size) for layer in spec.layers)
            width += sum(2 * layer.per_layer_input_size for layer in spec.layers)
            width += spec.num_deepstack_layers * spec.hidden_size
            rotary_dims = sum(rope.rotary_dim for rope in spec.ropes)
        activations = step.max_tokens * (width + 4 * spec.hidden_size) * self.dtype.itemsize
        logits = step.max_rows * spec.vocab_size * 4  # Penalties and logprobs work on copies.
        # By position: each slot's tokens and page tables, and the tables of RoPE.
        tables = self.max_length * (step.max_rows * 5 + rotary_dims * 4)
        return 2 * (activations + self._index_bytes(spec, step)) + 4 * logits + tables

    def _index_bytes(self, spec: ModelSpec, step: StepSize) -> int:
        """An indexer's scores, and the blocks that it selects."""
        attentions = spec.attention_groups if isinstance(spec, DecoderSpec) else {}
        sizes = [
            min(step.max_tokens * self.max_length // each.indexer.block_size, MAX_INDEX_SCORES)
            + step.max_tokens * each.indexer.num_blocks
            for each in attentions
            if each.indexer
        ]
        return 4 * sum(sizes)

    def _quantized_gemm_bytes(self, spec: ModelSpec, step: StepSize) -> int:
        """The most that one GEMM adds: its inputs in 8 bits, or its weight dequantized."""
        if not (isinstance(spec, DecoderSpec) and spec.quantization):
            return 0
        dequantizes = step.max_tokens >= device_profile(self.device).dequantize_min_rows
        sizes = [0]
        for modules in all_gemms(spec):
            first = modules[0]
            format_ = spec.quantization.format_of(first.name)
            is_expert = ANY_EXPERT in first.name
            if format_ and format_.activations:
                rows_per_token = spec.moe.top_k if spec.moe and is_expert else 1
                sizes.append(step.max_tokens * rows_per_token * first.input_size)
            elif format_ and not is_expert and dequantizes:
                num_outputs = sum(module.output_size for module in modules)
                sizes.append(num_outputs * first.input_size * self.dtype.itemsize)
        return max(sizes)


def step_size(config: EngineConfig, device: torch.device, divisor: int = 1) -> StepSize:
    """The sizes that flags give, and for the others, the defaults over `divisor`."""
    on_gpu = device.type == "cuda"
    default_tokens = _GPU_TOKENS if on_gpu else _CPU_TOKENS
    default_slots = _GPU_SLOTS if on_gpu else _CPU_SLOTS
    slots = config.slots or default_slots // divisor
    draft_rows = 0
    if config.speculation:
        max_draft_rows = device_profile(device).max_draft_rows if on_gpu else _CPU_DRAFT_ROWS
        draft_rows = min(slots * (1 + config.speculation.length), max_draft_rows)
    tokens = config.step_tokens or default_tokens // divisor
    image_tokens = config.model.decoder.max_image_tokens if config.model.decoder else 0
    return StepSize(tokens=tokens, slots=slots, draft_rows=draft_rows, image_tokens=image_tokens)


def smallest_step(config: EngineConfig, device: torch.device) -> StepSize:
    return step_size(config, device, _DIVISORS[-1] if device.type == "cuda" else 1)


def step_divisor(
    config: EngineConfig, memory: StepMemory, free_bytes: int, kept_bytes: int = 0
) -> int:
    """How much smaller than the default a step must be, if the weights leave `free_bytes`.

    It leaves `kept_bytes` of those, if the smallest does.
    """
    if memory.device.type != "cuda":
        return 1
    for divisor in _DIVISORS:
        step = step_size(config, memory.device, divisor)
        if memory.bytes_for(step) <= min(free_bytes * _MAX_STEP_SHARE, free_bytes - kept_bytes):
            return divisor
    return _DIVISORS[-1]


def _activation_width(layer: LayerSpec, hidden_size: int) -> int:
    """The values that a layer's mixer and MLP hold for each token."""
    streams = 8 * layer.streams.count * hidden_size if layer.streams else 0
    return _mixer_width(layer) + _mlp_width(layer.mlp, hidden_size) + streams


def _mixer_width(layer: LayerSpec) -> int:
    if attention := layer.attention:
        qkv = (3 * attention.num_heads + 2 * attention.num_kv_heads) * attention.head_dim
        return qkv if attention.output_gate == "none" else 2 * qkv
    return 5 * layer.recurrent.conv_channels if layer.recurrent else 0


def _mlp_width(mlp: MlpSpec | MoESpec | None, hidden_size: int) -> int:
    if not isinstance(mlp, MoESpec):
        return 3 * mlp.intermediate_size if mlp else 0
    routed = mlp.top_k * (mlp.intermediate_size + hidden_size) + 8 * mlp.num_experts
    return routed + _mlp_width(mlp.shared_expert, hidden_size)
