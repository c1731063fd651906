"""From PEFT's files to our copy, checking every tensor against the config and the base model.

The copy is safetensors, with `MODULE.A` as [rank, inputs] and `MODULE.B` as [rank, outputs], in
the types that they came in, and each module's scale as JSON in the metadata's `scales`.
"""

import json
import re
import subprocess
import sys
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
from appliance.config.weight_files import list_shards

Array = NDArray[Any]
WEIGHTS, PICKLE = "adapter_model.safetensors", "adapter_model.bin"
_UNPICKLE_SECONDS = 300
_FLOATS = (
    ("F64", np.float64),
    ("F32", np.float32),
    ("F16", np.float16),
    ("BF16", ml_dtypes.bfloat16),
    ("F8_E4M3", ml_dtypes.float8_e4m3fn),
    ("F8_E5M2", ml_dtypes.float8_e5m2),
)
_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:lora_(?P<side>[AB])\.weight|lora_embedding_(?P<table>[AB])|(?:base_layer\.)?weight)"
)


class Measures(NamedTuple):
    rank: int
    size: int


def convert(folder: Path, target: Path, limits: ImportConfig, dtype: str) -> Measures:
    """`dtype` is the engine's."""
    config, shapes = read_config(folder / CONFIG), adaptable_modules(limits.model.spec)
    found = _sort(_read(folder), limits.model)
    targets = Targets(config)
    modules = targets.among(shapes)
    if _is_tied(config, limits.model) and EMBEDDING in modules:
        _tie_head(found)
        modules = list(dict.fromkeys([*modules, HEAD]))
    wanted = {f"{module}.{side}" for module in modules for side in "AB"}
    if unused := sorted(found.keys() - wanted):
        raise AdapterError(f"{CONFIG} targets no module for these tensors: {_list(unused)}")
    if missing := sorted(wanted - found.keys()):
        raise AdapterError(f"{CONFIG} targets modules that have no tensors: {_list(missing)}")
    if not modules:
        raise AdapterError("the adapter changes no module of this model")

    scales, ranks = {}, {}
    for module in sorted(modules):
        ranks[module], scales[module] = targets.rank_and_scale(module)
        (inputs, outputs), rank = shapes[module], ranks[module]
        if rank > limits.max_rank:
            raise AdapterError(
                f"{module} has rank {rank}, but the limit is {limits.max_rank}: "
                "start with a higher --max-lora-rank"
            )
        _check(f"{module}.lora_A", found[f"{module}.A"], (rank, inputs))
        _check(f"{module}.lora_B", found[f"{module}.B"], (outputs, rank))
        _check_range(f"{module}.lora_A", found[f"{module}.A"], 1, dtype)
        _check_range(
            f"{module}.lora_B times its scale", found[f"{module}.B"], scales[module], dtype
        )
    tensors = {k: np.ascontiguousarray(v.T if k[-1] == "B" else v) for k, v in found.items()}
    save_file(tensors, target, {"scales": json.dumps(scales)})
    size = sum(packed_size(rank, *shapes[module]) for module, rank in ranks.items())
    return Measures(max(ranks.values()), size)


def _read(folder: Path) -> dict[str, Array]:
    if not (folder / WEIGHTS).exists():
        _unpickle(folder / PICKLE, folder / WEIGHTS)
    try:
        entries = deserialize((folder / WEIGHTS).read_bytes())
    except SafetensorError as error:
        raise AdapterError(f"{WEIGHTS} is cut short or damaged ({first_line(error)})") from None
    tensors = {}
    for name, entry in entries:
        if not (dtype := dict(_FLOATS).get(entry["dtype"])):
            raise AdapterError(f"{name[:200]!r} is of type {entry['dtype']}, which is not a float")
        tensor = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
        tensors[name] = tensor.astype(np.float16) if tensor.itemsize == 1 else tensor
    return tensors


def _unpickle(source: Path, target: Path) -> None:
    command = [sys.executable, "-P", "-m", "appliance.models.unpickle", str(source), str(target)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_UNPICKLE_SECONDS)
    except subprocess.TimeoutExpired:
        raise AdapterError(f"{PICKLE} was not read within {_UNPICKLE_SECONDS} s") from None
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or ["its reader died"])[-1]
        raise AdapterError(f"{PICKLE} is cut short, damaged or unsafe ({reason})")


def _sort(tensors: dict[str, Array], model: ModelInfo) -> dict[str, Array]:
    """By `MODULE.A` and `MODULE.B`."""
    found: dict[str, Array] = {}
    strays, modules = [], adaptable_modules(model.spec)
    for name, tensor in sorted(tensors.items()):
        parts = _NAME.fullmatch(name)
        module = parts["module"] if parts else ""
        side = parts and parts["table" if module == EMBEDDING else "side"]
        if side and module in modules and f"{module}.{side}" not in found:
            found[f"{module}.{side}"] = tensor
        elif parts and module in (EMBEDDING, HEAD) and not (parts["side"] or parts["table"]):
            _check_copy(name, tensor, module, model)
        else:
            strays.append(name)
    if strays:
        raise AdapterError(f"these tensors match no module of this model: {_list(strays)}")
    return found


def _is_tied(config: PeftConfig, model: ModelInfo) -> bool:
    return config.ensure_weight_tying and model.has_tied_embeddings


def _tie_head(found: dict[str, Array]) -> None:
    for side, other in "AB", "BA":
        if (tensor := found.get(f"{EMBEDDING}.{other}")) is not None:
            own = found.setdefault(f"{HEAD}.{side}", tensor.T)
            if not np.array_equal(own, tensor.T, equal_nan=True):
                raise AdapterError("ensure_weight_tying is set, but the two tied adapters differ")


def _check(name: str, tensor: Array, shape: tuple[int, int]) -> None:
    if tensor.shape != shape:
        raise AdapterError(
            f"{name} has shape {list(tensor.shape)}, but this model and {CONFIG} need "
            f"{list(shape)}: was it trained for another base model?"
        )
    with np.errstate(over="ignore"):
        if not np.isfinite(tensor.astype(np.float32)).all():
            raise AdapterError(f"{name} holds NaN or infinite values")


def _check_range(name: str, tensor: Array, scale: float, dtype: str) -> None:
    """The engine scales in float32, and then converts."""
    with np.errstate(over="ignore"):
        largest = np.abs(tensor.astype(np.float32)).max() * np.float32(scale)
        if not np.isfinite(largest.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)):
            raise AdapterError(f"{name} holds values too large for {dtype}, the engine's --dtype")


def _check_copy(name: str, tensor: Array, module: str, model: ModelInfo) -> None:
    """PEFT saves the base model's embeddings beside their adapter. They must be unchanged."""
    _check(name, tensor, (model.spec.vocab_size, model.spec.hidden_size))
    own = f"{EMBEDDING if model.has_tied_embeddings else module}.weight"
    for shard in filter(Path.exists, list_shards(Path(model.folder))):
        with safe_open(shard, framework="np") as file:
            if own not in file.keys():  # noqa: SIM118 (it is not iterable)
                continue
            base = file.get_tensor(own)
        for start in range(0, len(base), 4096):
            ours, theirs = (
                rows[start : start + 4096].astype(np.float32) for rows in (tensor, base)
            )
            if not np.allclose(ours, theirs, rtol=2**-7, atol=1e-6):  # Either may be rounded.
                raise AdapterError(
                    f"{name} differs from {own} in the files that the appliance started with, "
                    "which count even after a weight update: whole modules are not supported, "
                    "so merge the adapter into its model, and serve that; or, if the copy was not "
                    "trained, save the adapter with save_embedding_layers=False"
                )


def _list(names: list[str]) -> str:
    more = f", and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(repr(name[:200]) for name in names[:5]) + more
