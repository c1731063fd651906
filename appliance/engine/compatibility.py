"""What processes must have in common to be ranks of one engine, or to use each other's KV."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from appliance import __version__
from appliance.config.cache_groups import RecurrentStateSpec
from appliance.config.engine import EngineConfig
from appliance.config.errors import StartError
from appliance.engine.memory_plan import MemoryPlan
from appliance.models.kv_scales import KVScales
from appliance.models.loader import find_shards

_SAMPLE_BYTES = 1 << 16
_PAGE_LAYOUT = 2  # Raise it when the same model's KV comes to lie, or to be computed, otherwise.
# Fields of the config that may differ from one machine to the next, and that only rank 0 reads.
_PER_MACHINE = "folder", "gpu_id", "rank", "rendezvous", "config", "media", "costs"
_RANK_0_ONLY = "updates", "grammars", "kv_transfer", "events"


def rank_settings(config: EngineConfig) -> dict[str, str]:
    """All that the ranks of one engine must agree on, by the names that an error would show."""
    versions = {"version": __version__, "torch": str(torch.__version__)}
    settings = dict(_flatten("", msgspec.to_builtins(config, order="deterministic")))
    weights = "dummy" if config.dummy_weights else _checkpoint_sample(Path(config.model.folder))
    return versions | settings | {"the checkpoint": weights}


def kv_format(config: EngineConfig, plan: MemoryPlan, kv_scales: KVScales) -> str:
    """A hash of all that decides a page's bytes, but for the weights."""
    model = config.model
    draft = config.speculation.model if config.speculation else None
    ropes = model.decoder.ropes if model.decoder else []
    has_longrope = any(rope.long_factors for rope in ropes)  # The context chooses its factors.
    runs_transformers = model.uses_transformers_backend or model.media
    parts = {
        "layout": _PAGE_LAYOUT,
        "spec": model.spec,
        "context_length": model.context_length if has_longrope else None,
        "config": model.config if runs_transformers else None,
        "dtypes": [str(plan.dtype), str(plan.kv_dtype)],
        "kv_scales": [(layer, kv_scales[layer].tolist()) for layer in sorted(kv_scales)],
        "ranks": [config.parallel.tp_size, config.parallel.pp_size],
        "state": [
            (pool.spec.shapes, pool.spec.ngram_ring)
            for pool in plan.runner.pools
            if isinstance(pool.spec, RecurrentStateSpec)
        ],
        "draft": draft.spec if draft else None,
        "has_routed_experts": config.records_routed_experts,
        "is_deterministic": config.is_deterministic,
    }
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict):
        yield name, str(value)
        return
    for key, inner in value.items():
        if key not in _PER_MACHINE + _RANK_0_ONLY:
            yield from _flatten(f"{name}.{key}".lstrip("."), inner)


def _checkpoint_sample(folder: Path) -> str:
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
