"""Fills a weight table from safetensors files, or with random values."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from appliance.config.errors import StartError, first_line
from appliance.config.weight_files import PICKLE, list_shards
from appliance.layers.quantization import quantized_method
from appliance.layers.quantization.checkpoint import convert_checkpoint
from appliance.models.weight_table import NamedTensors, WeightTable
from appliance.telemetry.progress import progress

_DUMMY_RANGE = 1e-3  # As SGLang's, so that benchmarks multiply the same kind of numbers.


def load_dummy(weights: WeightTable) -> None:
    """Fills the table with the values of `dummy_tensors`."""
    is_sharded = weights.global_tensors is not weights.tensors
    for name, tensor in dummy_tensors(weights, in_place=not is_sharded):
        if is_sharded:
            _assign(weights, name, tensor)


def dummy_tensors(weights: WeightTable, *, in_place: bool = False) -> NamedTensors:
    """Yields random values for the whole model, the same at every call and on every rank."""
    generator = torch.Generator(weights.device).manual_seed(0)
    for name, like in weights.global_tensors.items():
        tensor = like if in_place else torch.empty_like(like, device=weights.device)
        module_name, _, suffix = name.rpartition(".")
        module = weights.global_params.quantized_modules.get(module_name)
        if module and not module.is_dequantized and suffix != "bias":
            quantized_method(module.format).fill_dummy(suffix, tensor, _DUMMY_RANGE, generator)
        elif tensor.is_floating_point():
            tensor.uniform_(-_DUMMY_RANGE, _DUMMY_RANGE, generator=generator)
        else:
            tensor.zero_()
        yield name, tensor


def load_checkpoint(weights: WeightTable, folder: Path, *, allows_pickle: bool = False) -> None:
    """Fills the table from a folder's files. An unknown or missing tensor ends the start."""
    tensors = _read_for_table(weights, folder, allows_pickle=allows_pickle)
    if weights.quantization:
        tensors = convert_checkpoint(tensors, weights.global_params, weights.device)
    missing = set(weights.tensors)
    tied = {}
    for name, tensor in tensors:
        if name in weights.tied_names:
            tied[name] = tensor
        else:
            _assign(weights, name, tensor)
            missing.discard(name)
    if missing:
        raise StartError(
            f"the checkpoint in {folder} lacks {len(missing)} tensors, {min(missing)} among them: "
            "check that its files are complete and belong to its config.json"
        )
    for name, tensor in tied.items():
        loaded = weights.tensors[weights.tied_names[name]]
        if not torch.equal(tensor.to(loaded), loaded):
            raise StartError(
                f"config.json ties the embeddings but the checkpoint's {name} differs from them: "
                """pass --json-model-override-args '{"tie_word_embeddings": false}'"""
            )


def tensor_names(folder: Path) -> set[str]:
    """Returns the names in a small checkpoint, which may be pickled."""
    if _is_pickled(folder):
        return {name for name, _ in _read_pickle(folder / PICKLE)}
    return {name for name, _ in read_safetensors(find_shards(folder), is_wanted=bool)}


def find_shards(folder: Path) -> list[Path]:
    """Returns the safetensors files of a folder, which must have some."""
    shards = list_shards(folder)
    if not shards:
        raise StartError(
            f"{folder} has no model.safetensors or shard index: convert the weights to "
            "safetensors, or pass --load-format dummy for random ones"
        )
    return shards


def read_safetensors(shards: Iterable[Path], is_wanted: Callable[[str], object]) -> NamedTensors:
    """Yields the files' tensors whose names are wanted. A damaged file ends the start."""
    for shard in shards:
        try:
            with safe_open(shard, framework="pt") as file:
                for name in filter(is_wanted, file.keys()):
                    yield name, file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise StartError(f"cannot read {shard} ({first_line(error)}): fetch it again") from None


def _read_for_table(weights: WeightTable, folder: Path, *, allows_pickle: bool) -> NamedTensors:
    if allows_pickle and _is_pickled(folder):
        tensors = _read_pickle(folder / PICKLE)
    else:
        shards = progress(find_shards(folder), "Loading weights")
        tensors = read_safetensors(shards, weights.should_load)
    for name, tensor in tensors:
        yield from weights.table_tensors(name, tensor)


def _is_pickled(folder: Path) -> bool:
    return (folder / PICKLE).exists() and not list_shards(folder)


def _read_pickle(path: Path) -> NamedTensors:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True).items()
    except Exception as error:  # The unpickler raises whatever it meets.
        raise StartError(f"cannot read {path} as tensors: {first_line(error)}") from None
    yield from tensors


def _assign(weights: WeightTable, name: str, tensor: Tensor) -> None:
    """Checks a whole tensor against its declaration, and copies this rank's shard into place."""
    declared = weights.global_tensors.get(name)
    if declared is None or declared.shape != tensor.shape:
        expected = "no such tensor" if declared is None else list(declared.shape)
        raise StartError(
            f"the checkpoint has {name} of shape {list(tensor.shape)} where config.json implies "
            f"{expected}: check that the two belong together"
        )
    if declared.is_floating_point() and tensor.itemsize == 1:
        raise StartError(f"{name} is quantized, but config.json does not say so: check the two")
    shard = weights.local_shard(name, tensor)
    if shard is not None:
        weights.tensors[name].copy_(shard)
        weights.on_loaded(name, tensor)
