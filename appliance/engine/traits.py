"""What engines must have in common: to be ranks of one, or to use each other's KV."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from appliance import __version__
from appliance.config.engine import EngineConfig
from appliance.config.errors import StartError
from appliance.engine.memory_plan import Sizes
from appliance.models.loader import find_shards

_SAMPLE_BYTES = 1 << 16
_PAGE_LAYOUT = 1  # Raise it when the same model's KV comes to lie, or to be computed, otherwise.
# What may differ from one machine to the next, and what only rank 0 reads.
_OWN = ("folder", "gpu_id", "rank", "rendezvous", "config", "media", "costs")
_FIRSTS = ("updates", "grammars", "kv_transfer", "events")


def traits(config: EngineConfig) -> dict[str, str]:
    versions = {"version": __version__, "torch": str(torch.__version__)}
    settings = dict(_flatten("", msgspec.to_builtins(config, order="deterministic")))
    weights = "dummy" if config.dummy_weights else _sample(Path(config.model.folder))
    return versions | settings | {"the checkpoint": weights}


def kv_format(config: EngineConfig, sizes: Sizes) -> str:
    """All but the weights that decides a page's bytes."""
    model, draft = config.model, config.speculation and config.speculation.model
    ropes = model.decoder.ropes if model.decoder else []
    parts = (
        _PAGE_LAYOUT,
        model.spec,
        model.context_length if any(rope.long_factors for rope in ropes) else 0,
        model.config if model.uses_transformers_backend or model.media else None,
        str((sizes.dtype, sizes.kv_dtype)),
        (config.parallel.tp_size, config.parallel.pp_size),
        draft.spec if draft else None,
        config.records_routed_experts,
        *[True] * config.is_deterministic,
    )
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict):
        yield name, str(value)
        return
    for key in (key for key in value if key not in _OWN + _FIRSTS):
        yield from _flatten(f"{name}.{key}".lstrip("."), value[key])


def _sample(folder: Path) -> str:
    """The ends of each file tell two checkpoints of one shape apart, without reading them."""
    digest = hashlib.sha256()
    for shard in find_shards(folder):
        try:
            with shard.open("rb") as file:
                digest.update(file.read(_SAMPLE_BYTES))
                file.seek(max(os.fstat(file.fileno()).st_size - _SAMPLE_BYTES, 0))
                digest.update(file.read())
        except OSError as error:
            raise StartError(f"cannot read {shard} ({error.strerror}): fetch it again") from None
    return digest.hexdigest()[:16]
