"""Runs a vision tower's blocks as two compiled halves around an eager attention.

Attention stays outside, since the runner slices it. A half treats each token by itself. The first
returns queries, keys and values as [tokens, heads, head size], and the second the block's output.
"""

import re
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.gemma4.modeling_gemma4 import apply_multidimensional_rope
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

from appliance.models.towers.compiled_function import CompiledFunction, Tensors

_MAX_TOKENS = 16_384  # In one call of a half, since the engine's steps cannot interrupt it.
_QKV_WEIGHT = re.compile(r"\.(qkv|[qkv]_proj)\.")


def _project(attention: Any, x: Tensor) -> Tensors:
    linears = attention.q_proj, attention.k_proj, attention.v_proj
    return tuple(linear(x).unflatten(1, (-1, attention.head_dim)) for linear in linears)


def _clip_before(block: Any, x: Tensor) -> Tensors:
    return _project(block.self_attn, block.layer_norm1(x))


def _clip_after(block: Any, x: Tensor, attended: Tensor) -> Tensors:
    x = x + block.self_attn.out_proj(attended)
    return (x + block.mlp(block.layer_norm2(x)),)


def _qwen_before(block: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
    qkv = block.attn.qkv(block.norm1(x))
    query, key, value = qkv.unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
    return *apply_rotary_pos_emb_vision(query, key, cos, sin), value


def _qwen_after(block: Any, x: Tensor, attended: Tensor) -> Tensors:
    x = x + block.attn.proj(attended)
    return (x + block.mlp(block.norm2(x)),)


def _pixtral_before(block: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
    query, key, value = _project(block.attention, block.attention_norm(x))
    return *apply_rotary_pos_emb_vision(query, key, cos, sin), value


def _pixtral_after(block: Any, x: Tensor, attended: Tensor) -> Tensors:
    x = x + block.attention.o_proj(attended)
    return (x + block.feed_forward(block.ffn_norm(x)),)


def _gemma4_before(block: Any, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensors:
    attention = block.self_attn
    query, key, value = _project(attention, block.input_layernorm(x))
    query = apply_multidimensional_rope(attention.q_norm(query), cos, sin, positions, 1)
    key = apply_multidimensional_rope(attention.k_norm(key), cos, sin, positions, 1)
    return query, key, attention.v_norm(value)


def _gemma4_after(block: Any, x: Tensor, attended: Tensor) -> Tensors:
    x = x + block.post_attention_layernorm(block.self_attn.o_proj(attended))
    return (x + block.post_feedforward_layernorm(block.mlp(block.pre_feedforward_layernorm(x))),)


class _BlockKind(NamedTuple):
    """A block's halves, the name of its attention module, and that of the module's scale."""

    before: Callable[..., Tensors]
    after: Callable[..., Tensors]
    attention: str
    scale: str = "scaling"


_CLIP = _BlockKind(_clip_before, _clip_after, "self_attn", "scale")
_QWEN = _BlockKind(_qwen_before, _qwen_after, "attn")
_KINDS = MappingProxyType(
    {
        "CLIPEncoderLayer": _CLIP,
        "SiglipEncoderLayer": _CLIP,
        "Idefics3EncoderLayer": _CLIP,
        "SmolVLMEncoderLayer": _CLIP,
        "Qwen2_5_VLVisionBlock": _QWEN,
        "Qwen3VLVisionBlock": _QWEN,
        "Qwen3VLMoeVisionBlock": _QWEN,
        "Qwen3_5VisionBlock": _QWEN,
        "Qwen3_5MoeVisionBlock": _QWEN,
        "Qwen4VisionBlock": _QWEN,
        "Qwen4MoeVisionBlock": _QWEN,
        "PixtralAttentionLayer": _BlockKind(_pixtral_before, _pixtral_after, "attention"),
        "Gemma4VisionEncoderLayer": _BlockKind(_gemma4_before, _gemma4_after, "self_attn"),
    }
)


def compile_blocks(tower: nn.Module) -> bool:
    """Makes a tower's next run compile its blocks. Returns whether it has any of a known kind."""
    blocks = [module for module in tower.modules() if type(module).__name__ in _KINDS]
    if not blocks:
        return False
    forward = _BlockForward(blocks[0])
    for block in blocks:
        block.forward = partial(forward, block)
    return True


class _BlockForward:
    """The forward pass that all of a tower's blocks share."""

    def __init__(self, block: nn.Module) -> None:
        self._kind = _KINDS[type(block).__name__]
        flops = {name: 2 * w.numel() for name, w in block.named_parameters() if w.ndim == 2}
        qkv_flops = sum(flops[name] for name in flops if _QKV_WEIGHT.search(name))
        self._before = CompiledFunction(self._kind.before, qkv_flops)
        self._after = CompiledFunction(self._kind.after, sum(flops.values()) - qkv_flops)

    def __call__(
        self,
        block: nn.Module,
        hidden: Tensor,
        attention_mask: Tensor | None = None,
        *,
        position_embeddings: Tensors = (),
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """`hidden` is [tiles, tokens, hidden], or [tokens, hidden] with `cu_seqlens`."""
        x = hidden.flatten(0, -2)
        positions = [*position_embeddings, position_ids]
        rotary = [tensor.flatten(0, -2) for tensor in positions if tensor is not None]
        qkv = [
            heads.unflatten(0, (-1, hidden.shape[-2])).transpose(1, 2)
            for heads in _in_chunks(self._before, block, x, *rotary)
        ]
        attention = block.get_submodule(self._kind.attention)
        attend = partial(
            sdpa_attention_forward,
            attention,
            attention_mask=attention_mask,
            scaling=getattr(attention, self._kind.scale),
            is_causal=False,
        )
        # Qwen attends within each frame or window.
        lengths = [hidden.shape[-2]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        spans = zip(*(heads.split(lengths, 2) for heads in qkv), strict=True)
        attended = _cat(tuple(attend(*span)[0] for span in spans), 1)
        (x,) = _in_chunks(self._after, block, x, attended.flatten(2).flatten(0, 1))
        return x.view_as(hidden)


def _in_chunks(half: CompiledFunction, block: nn.Module, *inputs: Tensor) -> Tensors:
    chunks = zip(*(tensor.split(_MAX_TOKENS) for tensor in inputs), strict=True)
    outputs = [half(block, *chunk) for chunk in chunks]
    return tuple(_cat(parts, 0) for parts in zip(*outputs, strict=True))


def _cat(parts: Tensors, dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
