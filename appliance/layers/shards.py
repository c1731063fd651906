"""Cuts a rank's shard out of a tensor, and writes one back, as a `Sharding` says."""

from collections.abc import Mapping

import torch
from torch import Tensor

from appliance.config.layout import layer_modules
from appliance.config.model import EMBEDDING, HEAD, DecoderSpec
from appliance.config.parallel import ParallelConfig
from appliance.config.sharding import Sharding, split_vocabulary


def take_shard(tensor: Tensor, sharding: Sharding | None, parallel: ParallelConfig) -> Tensor:
    """Returns the rank's shard: `tensor` itself if that is all of it, and a view where possible."""
    if not sharding:
        return tensor
    views = _shard_views(tensor, sharding, parallel)
    if sum(view.numel() for view in views) == tensor.numel():
        return tensor
    return torch.cat(views, sharding.dim) if len(views) > 1 else views[0]


def write_shard(
    tensor: Tensor, shard: Tensor, sharding: Sharding | None, parallel: ParallelConfig
) -> None:
    """Copies the rank's shard to where it lies in `tensor`."""
    if not sharding:
        tensor.copy_(shard)
        return
    views = _shard_views(tensor, sharding, parallel)
    sizes = [view.shape[sharding.dim] for view in views]
    for view, part in zip(views, shard.split_with_sizes(sizes, sharding.dim), strict=True):
        view.copy_(part)


def _shard_views(tensor: Tensor, sharding: Sharding, parallel: ParallelConfig) -> list[Tensor]:
    return [
        tensor.narrow(sharding.dim, indices.start, len(indices))
        for indices in sharding.ranges(parallel)
    ]


def shard_adapter(
    spec: DecoderSpec, matrices: Mapping[str, tuple[Tensor, Tensor]], parallel: ParallelConfig
) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns the rank's part of a LoRA adapter, without the modules that other ranks run.

    `matrices` has each module's A as [LoRA rank, inputs], and its B as [LoRA rank, outputs].
    """
    shardings: dict[str, Sharding | None] = {}
    if parallel.rank == 0:
        shardings[EMBEDDING] = None
    if parallel.pp_rank == 0:
        shardings[HEAD] = split_vocabulary(spec.vocab_size)
    for index in parallel.stage_layers(spec.num_layers):
        shardings |= {name: module.sharding for name, module in layer_modules(spec, index).items()}
    shards = {}
    for name, (a, b) in matrices.items():
        if name not in shardings:
            continue
        sharding = shardings[name]
        if sharding and sharding.dim == 0:  # Column-parallel.
            b = take_shard(b, sharding._replace(dim=1), parallel)
        else:
            a = take_shard(a, sharding, parallel)
        shards[name] = (a, b)
    return shards
