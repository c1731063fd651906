"""Fills the weight table from safetensors files, or with noise."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from appliance.config.errors import StartError, first_line
from appliance.config.weight_files import PICKLE, list_shards
from appliance.models.quantized import quantize
from appliance.models.weight_table import Named, WeightTable
from appliance.telemetry.progress import progress

_DUMMY_RANGE = 1e-3  # As SGLang's, so that benchmarks multiply the same kind of numbers.


def load_dummy(weights: WeightTable) -> None:
    is_whole = weights.global_tensors is weights.tensors
    for name, tensor in dummy_tensors(weights, in_place=is_whole):
        if not is_whole:
            _assign(weights, name, tensor)


def dummy_tensors(weights: WeightTable, in_place: bool = False) -> Named:
    """The same at every call, and on every rank."""
    generator = torch.Generator(device := weights.device).manual_seed(0)
    for name, like in weights.global_tensors.items():
        tensor = like if in_place else torch.empty_like(like, device=device)
        if tensor.is_floating_point():
            yield name, tensor.uniform_(-_DUMMY_RANGE, _DUMMY_RANGE, generator=generator)
        elif tensor.dtype == torch.uint8:  # As an FP8, 127 is NaN.
            yield (
                name,
                tensor.random_(0, 16 if name.endswith("zeros") else 127, generator=generator),
            )
        else:
            yield name, tensor.zero_()


def load_checkpoint(weights: WeightTable, folder: Path, allows_pickle: bool = False) -> None:
    missing = set(weights.tensors)
    seconds = {}
    read = _read(folder, allows_pickle, weights)
    tensors: Named = (own for name, tensor in read for own in weights.table_tensors(name, tensor))
    if (spec := weights.quantization) and spec.method != "mxfp4":  # That comes in our own form.
        tensors = quantize(tensors, spec, weights.global_tensors, weights.device)
    for name, tensor in tensors:
        if name in weights.tied_names:
            seconds[name] = tensor
        else:
            _assign(weights, name, tensor)
            missing.discard(name)
    if missing:
        raise StartError(
            f"the checkpoint in {folder} lacks {len(missing)} tensors, {min(missing)} among them: "
            "check that its files are complete and belong to its config.json"
        )
    for name, tensor in seconds.items():
        if not torch.equal(tensor.to(tied := weights.tensors[weights.tied_names[name]]), tied):
            raise StartError(
                f"config.json ties the embeddings but the checkpoint's {name} differs from them: "
                """pass --json-model-override-args '{"tie_word_embeddings": false}'"""
            )


def find_shards(folder: Path) -> list[Path]:
    shards = list_shards(folder)
    if not shards:
        raise StartError(
            f"{folder} has no model.safetensors or shard index: convert the weights to "
            "safetensors, or pass --load-format dummy for random ones"
        )
    return shards


def _read(folder: Path, allows_pickle: bool, weights: WeightTable) -> Named:
    pickled = folder / PICKLE
    if allows_pickle and pickled.exists() and not list_shards(folder):
        try:
            tensors = torch.load(pickled, map_location="cpu", weights_only=True).items()
        except Exception as error:  # The unpickler raises whatever it meets.
            raise StartError(f"cannot read {pickled} as tensors: {first_line(error)}") from None
        yield from tensors
        return
    for shard in progress(find_shards(folder), "Loading weights"):
        try:
            with safe_open(shard, framework="pt") as file:
                for name in filter(weights.should_load, file.keys()):
                    yield name, file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise StartError(f"cannot read {shard} ({first_line(error)}): fetch it again") from None


def _assign(weights: WeightTable, name: str, tensor: Tensor) -> None:
    target = weights.global_tensors.get(name)
    if target is None or target.shape != tensor.shape:
        expected = "no such tensor" if target is None else list(target.shape)
        raise StartError(
            f"the checkpoint has {name} of shape {list(tensor.shape)} where config.json implies "
            f"{expected}: check that the two belong together"
        )
    if target.is_floating_point() and tensor.itemsize == 1:
        raise StartError(f"{name} is quantized, but config.json does not say so: check the two")
    if (part := weights.local_shard(name, tensor)) is not None:
        weights.tensors[name].copy_(part)
        weights.on_loaded(name, tensor)
