"""Converts PEFT's files to our stored copy, and checks each tensor on the way.

The copy is safetensors, with `MODULE.A` as [rank, inputs] and `MODULE.B` as [rank, outputs], in the
types that they came in, and each module's scale as JSON in the metadata's `scales`.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.numpy import save_file

from admin.adapters.peft_config import CONFIG, AdapterError, PeftConfig, Targets, read_config
from appliance.config.admin import ImportConfig
from appliance.config.errors import first_line
from appliance.config.layout import adaptable_modules, packed_size
from appliance.config.model import EMBEDDING, HEAD, ModelInfo
from appliance.config.weight_files import decoder_name, is_in_tower, list_shards

Array = NDArray[Any]
WEIGHTS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
_UNPICKLE_SECONDS = 300
_FLOAT_DTYPES = (
    ("F64", np.float64),
    ("F32", np.float32),
    ("F16", np.float16),
    ("BF16", ml_dtypes.bfloat16),
    ("F8_E4M3", ml_dtypes.float8_e4m3fn),
    ("F8_E5M2", ml_dtypes.float8_e5m2),
)
_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:lora_(?P<side>[AB])\.weight|lora_embedding_(?P<table>[AB])|(?:base_layer\.)?weight)"
)
_DECODER_PREFIX = re.compile(r"(?:base_model\.model\.)?([\w.]+?\.)(?:layers|embed\w+)\.")


class AdapterSize(NamedTuple):
    """An adapter's largest rank, and the number of elements that it takes on the device."""

    rank: int
    size: int


def convert(folder: Path, target: Path, limits: ImportConfig, dtype: str) -> AdapterSize:
    """Converts the adapter in `folder` to the file `target`. `dtype` is the engine's."""
    config = read_config(folder / CONFIG)
    shapes = adaptable_modules(limits.model.spec)
    saved = _without_unused(_read_tensors(folder), limits.model)
    peft_names = _peft_names(limits.model, saved)
    our_names = {theirs: ours for ours, theirs in peft_names.items()}
    matrices = _by_module(saved, our_names, limits.model)
    targets = Targets(config)
    modules = [our_names[name] for name in targets.among(our_names)]
    if _is_tied(config, limits.model) and EMBEDDING in modules:
        _tie_head(matrices)
        modules = list(dict.fromkeys([*modules, HEAD]))
    wanted = {f"{module}.{side}" for module in modules for side in "AB"}
    if unused := sorted(matrices.keys() - wanted):
        raise AdapterError(f"{CONFIG} targets no module for these tensors: {_format_names(unused)}")
    if missing := sorted(wanted - matrices.keys()):
        raise AdapterError(
            f"{CONFIG} targets modules that have no tensors: {_format_names(missing)}"
        )
    if not modules:
        raise AdapterError("the adapter changes no module of this model")

    ranks = {}
    scales = {}
    for module in sorted(modules):
        rank, scale = targets.rank_and_scale(peft_names[module])
        ranks[module] = rank
        scales[module] = scale
        inputs, outputs = shapes[module]
        if rank > limits.max_rank:
            raise AdapterError(
                f"{module} has rank {rank}, but the limit is {limits.max_rank}: "
                "start with a higher --max-lora-rank"
            )
        _check_tensor(f"{module}.lora_A", matrices[f"{module}.A"], (rank, inputs))
        _check_tensor(f"{module}.lora_B", matrices[f"{module}.B"], (outputs, rank))
        _check_range(f"{module}.lora_A", matrices[f"{module}.A"], 1, dtype)
        _check_range(f"{module}.lora_B times its scale", matrices[f"{module}.B"], scale, dtype)
    tensors = {
        name: np.ascontiguousarray(matrix.T if name.endswith(".B") else matrix)
        for name, matrix in matrices.items()
    }
    save_file(tensors, target, {"scales": json.dumps(scales)})
    size = sum(packed_size(rank, *shapes[module]) for module, rank in ranks.items())
    return AdapterSize(max(ranks.values()), size)


def _read_tensors(folder: Path) -> dict[str, Array]:
    if not (folder / WEIGHTS).exists():
        _unpickle(folder / PICKLE, folder / WEIGHTS)
    try:
        entries = deserialize((folder / WEIGHTS).read_bytes())
    except SafetensorError as error:
        raise AdapterError(f"{WEIGHTS} is cut short or damaged ({first_line(error)})") from None
    tensors = {}
    for name, entry in entries:
        dtype = dict(_FLOAT_DTYPES).get(entry["dtype"])
        if dtype is None:
            raise AdapterError(f"{name[:200]!r} is of type {entry['dtype']}, which is not a float")
        tensor = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
        tensors[name] = tensor.astype(np.float16) if tensor.itemsize == 1 else tensor
    return tensors


def _unpickle(source: Path, target: Path) -> None:
    """Converts a pickle to safetensors in a subprocess, since that needs torch."""
    command = [sys.executable, "-P", "-m", "appliance.models.unpickle", str(source), str(target)]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_UNPICKLE_SECONDS)
    except subprocess.TimeoutExpired:
        raise AdapterError(f"{PICKLE} was not read within {_UNPICKLE_SECONDS} s") from None
    if process.returncode:
        reason = (process.stderr.strip().splitlines() or ["its reader died"])[-1]
        raise AdapterError(f"{PICKLE} is cut short, damaged or unsafe ({reason})")


def _without_unused(tensors: dict[str, Array], model: ModelInfo) -> dict[str, Array]:
    """Leaves out what changes no output. PEFT's targets, such as `q_proj`, match in a tower too."""
    spec = model.decoder
    if not spec:
        return tensors
    kept = {}
    for name, tensor in tensors.items():
        module = name.removeprefix("base_model.model.")
        if not (spec.has_towers and is_in_tower(module)):
            if not decoder_name(module).removeprefix("model.").startswith(spec.ignored_prefixes):
                kept[name] = tensor
        elif model.media and not re.search(r"\.lora_(A|embedding_B)\b", name) and tensor.any():
            raise AdapterError(
                f"{name[:200]!r} changes the model's tower, which an adapter cannot do: merge it "
                "into its model, or for text alone start with --language-model-only"
            )
    return kept


def _peft_names(model: ModelInfo, tensor_names: Iterable[str]) -> dict[str, str]:
    """Each adaptable module's name in the model that the adapter was trained on.

    The decoder's prefix depends on that model's class, and so is taken from the adapter.
    """
    spec = model.decoder
    if not spec:
        return {}
    found = (match[1] for match in map(_DECODER_PREFIX.match, tensor_names) if match)
    prefix = next((each for each in found if decoder_name(each) == "model."), "model.")
    names = {
        name: re.sub(r"^model\.", prefix, spec.checkpoint_name(name))
        for name in adaptable_modules(spec)
    }
    if prefix == "language_model.model.":  # Before `transformers` 4.52, the head lay there too.
        names[HEAD] = f"language_model.{HEAD}"
    return names


def _by_module(
    tensors: dict[str, Array], our_names: dict[str, str], model: ModelInfo
) -> dict[str, Array]:
    """The LoRA matrices, renamed to `MODULE.A` and `MODULE.B`."""
    matrices: dict[str, Array] = {}
    unmatched = []
    for name, tensor in sorted(tensors.items()):
        parts = _TENSOR_NAME.fullmatch(name)
        if parts is None:
            unmatched.append(name)
            continue
        module = our_names.get(parts["module"])
        side = parts["table"] if module == EMBEDDING else parts["side"]
        is_base_weight = not (parts["side"] or parts["table"])
        if side and module and f"{module}.{side}" not in matrices:
            matrices[f"{module}.{side}"] = tensor
        elif is_base_weight and module in (EMBEDDING, HEAD):
            _check_base_copy(name, tensor, module, model)
        else:
            unmatched.append(name)
    if unmatched:
        names = _format_names(unmatched)
        raise AdapterError(f"these tensors match no module of this model: {names}")
    return matrices


def _is_tied(config: PeftConfig, model: ModelInfo) -> bool:
    return config.ensure_weight_tying and model.has_tied_embeddings


def _tie_head(matrices: dict[str, Array]) -> None:
    """Gives the LM head the embedding's adapter, transposed, so that A and B change places."""
    for head_side, embedding_side in ("A", "B"), ("B", "A"):
        embedding = matrices.get(f"{EMBEDDING}.{embedding_side}")
        if embedding is None:
            continue
        head = matrices.setdefault(f"{HEAD}.{head_side}", embedding.T)
        if not np.array_equal(head, embedding.T, equal_nan=True):
            raise AdapterError("ensure_weight_tying is set, but the two tied adapters differ")


def _check_tensor(name: str, tensor: Array, shape: tuple[int, int]) -> None:
    if tensor.shape != shape:
        raise AdapterError(
            f"{name} has shape {list(tensor.shape)}, but this model and {CONFIG} need "
            f"{list(shape)}: was it trained for another base model?"
        )
    with np.errstate(over="ignore"):
        if not np.isfinite(tensor.astype(np.float32)).all():
            raise AdapterError(f"{name} holds NaN or infinite values")


def _check_range(name: str, tensor: Array, scale: float, dtype: str) -> None:
    """Refuses values that would overflow when the engine scales in float32, and converts."""
    with np.errstate(over="ignore"):
        largest = np.abs(tensor.astype(np.float32)).max() * np.float32(scale)
        if not np.isfinite(largest.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)):
            raise AdapterError(f"{name} holds values too large for {dtype}, the engine's --dtype")


def _check_base_copy(name: str, tensor: Array, module: str, model: ModelInfo) -> None:
    """Checks that the base embeddings, which PEFT saves beside their adapter, are unchanged."""
    _check_tensor(name, tensor, (model.spec.vocab_size, model.spec.hidden_size))
    assert model.decoder
    base_name = f"{EMBEDDING if model.has_tied_embeddings else module}.weight"
    for shard in filter(Path.exists, list_shards(Path(model.folder))):
        with safe_open(shard, framework="np") as file:
            keys = {model.decoder.our_name(decoder_name(key)): key for key in file.offset_keys()}
            if base_name not in keys:
                continue
            base = file.get_tensor(keys[base_name])
        for start in range(0, len(base), 4096):
            saved = tensor[start : start + 4096].astype(np.float32)
            original = base[start : start + 4096].astype(np.float32)
            if not np.allclose(saved, original, rtol=2**-7, atol=1e-6):  # Either may be rounded.
                raise AdapterError(
                    f"{name} differs from {base_name} in the files that the appliance started "
                    "with, which count even after a weight update: whole modules are not "
                    "supported, so merge the adapter into its model, and serve that; or, if the "
                    "copy was not trained, save the adapter with save_embedding_layers=False"
                )


def _format_names(names: list[str]) -> str:
    more = f", and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(repr(name[:200]) for name in names[:5]) + more
