"""The ways in which checkpoints and trainers store a table of n-gram embeddings."""

import torch
from torch import Tensor

from appliance.config.streams import NgramSpec
from appliance.kernels.interface import FP8
from appliance.layers.ngram_embedding import TABLE
from appliance.models.weight_table import NamedTensors
from appliance.protocol.plan import cdiv

_WHOLE_TABLE = f".{TABLE}.weight"


def ngram_names(name: str, spec: NgramSpec) -> list[str]:
    """Returns the names that `ngram_tensors` yields."""
    if name.endswith(_WHOLE_TABLE):
        shards = range(cdiv(spec.num_rows, spec.shard_rows))
        return [f"{name.removesuffix('weight')}shard_{index}.weight" for index in shards]
    return [] if _hash_constants(name, spec) else [name]


def ngram_tensors(name: str, tensor: Tensor, spec: NgramSpec) -> NamedTensors:
    """Yields a whole table as its shards, and drops the hash's constants if they are the config's.

    Any that differ are yielded, and so refused as tensors that the model does not have.
    """
    if spec.is_fp8 and tensor.dtype == FP8:
        tensor = tensor.view(torch.uint8)
    constants = _hash_constants(name, spec)
    if name.endswith(_WHOLE_TABLE) and len(tensor) == spec.num_rows:
        yield from zip(ngram_names(name, spec), tensor.split(spec.shard_rows), strict=True)
    elif not constants or tensor.tolist() != list(constants):
        yield name, tensor


def _hash_constants(name: str, spec: NgramSpec) -> tuple[int, ...] | None:
    return {
        "layer_multipliers": spec.multipliers,
        "ngram_heads_vocab_sizes": spec.head_rows,
        "ngram_heads_offsets": spec.head_offsets,
    }.get(name.rpartition(".")[2])
