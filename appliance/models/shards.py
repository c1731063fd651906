"""Which part of each tensor a rank holds. Parts are found by comparing shapes, not listed."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from appliance.config.layout import local_spec
from appliance.config.model import DecoderSpec
from appliance.config.parallel import ParallelConfig, Share

_LAYER = re.compile(r"model\.layers\.(\d+)\.(?:mlp\.experts\.(\d+)\.)?")


def first_heads(spec: DecoderSpec, parallel: ParallelConfig) -> tuple[int, int]:
    """Where the rank's query heads and KV heads begin among the model's."""
    (number, size), attention = parallel.heads, spec.layers[0].mixer
    return number * attention.num_heads // size, number * attention.num_kv_heads // size


def owner(name: str) -> tuple[int | None, int | None]:
    """The layer and the expert that a tensor or a module belongs to."""
    found = _LAYER.match(name)
    return (int(found[1]), int(found[2]) if found[2] else None) if found else (None, None)


def share_of(name: str, parallel: ParallelConfig) -> Share:
    if ".self_attn." in name:
        return parallel.heads
    return parallel.mlp if owner(name)[1] is None else parallel.expert_width


def pieces(
    spec: DecoderSpec, parallel: ParallelConfig, name: str, whole: Tensor, shape: Sequence[int]
) -> Iterator[tuple[int, Tensor]]:
    """Views of `whole` that make the rank's part, each with the dimension that joins them."""
    dim = next((i for i, size in enumerate(shape) if size != whole.shape[i]), 0)
    sizes, owns, (number, ranks) = [whole.shape[dim]], [shape[dim]], share_of(name, parallel)
    if sizes != owns and ".qkv_proj" in name:
        sizes, owns = _joined_heads(spec), _joined_heads(local_spec(spec, parallel))
    elif sizes != owns and ".gate_up_proj" in name:
        sizes, owns = [sizes[0] // 2] * 2, [owns[0] // 2] * 2
    for section, size, own in zip(whole.split_with_sizes(sizes, dim), sizes, owns, strict=True):
        yield dim, section.narrow(dim, number * (size // own) // ranks * own, own)


def cut(
    spec: DecoderSpec, parallel: ParallelConfig, name: str, whole: Tensor, shape: Sequence[int]
) -> Tensor:
    if whole.shape == tuple(shape):
        return whole
    dims, views = zip(*pieces(spec, parallel, name, whole, shape), strict=True)
    return torch.cat(views, dims[0]) if views[1:] else views[0]


def paste(
    spec: DecoderSpec, parallel: ParallelConfig, name: str, whole: Tensor, part: Tensor
) -> None:
    start = 0
    for dim, view in pieces(spec, parallel, name, whole, part.shape):
        view.copy_(part.narrow(dim, start, view.shape[dim]))
        start += view.shape[dim]


def _joined_heads(spec: DecoderSpec) -> list[int]:
    attention = spec.layers[0].mixer
    return [
        count * attention.head_dim for count in (attention.num_heads, *[attention.num_kv_heads] * 2)
    ]
