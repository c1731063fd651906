"""Builds one rank's models and loads their weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from appliance.config.engine import EngineConfig
from appliance.config.model import DecoderSpec, EncoderSpec, ModelInfo
from appliance.config.parallel import SINGLE_RANK, ParallelConfig
from appliance.distributed.communicator import Communicator
from appliance.kernels.interface import Kernels
from appliance.models.decoder import Decoder
from appliance.models.eagle import EagleHead, EagleWeights
from appliance.models.encoder import Encoder
from appliance.models.interfaces import CausalLM, MediaEncoder
from appliance.models.loader import load_checkpoint, load_dummy
from appliance.models.mtp import MtpHead, MtpWeights
from appliance.models.rope import Angles
from appliance.models.sharded_weights import ShardedWeights
from appliance.models.weight_table import WeightTable
from appliance.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """What one rank runs. Only rank 0 has a tower or a draft model."""

    model: CausalLM | Encoder
    weights: WeightTable
    tower: MediaEncoder | None = None
    draft_model: CausalLM | None = None
    draft_tensors: list[Tensor] = field(default_factory=list)


def load_model(
    config: EngineConfig,
    *,
    dtype: torch.dtype,
    kernels: Kernels,
    communicator: Communicator,
    max_length: int,
    max_step_tokens: int,
    checksum: Callable[[Tensor], int],
) -> LoadedModel:
    """Builds the rank's part of the model, and any draft model, and fills their weights.

    `max_length` bounds a sequence. With several ranks, `checksum` is taken of each tensor as it
    is loaded, since no rank holds the whole of it afterwards.
    """
    is_read = not config.dummy_weights
    weights = new_weights(
        config.model, dtype, communicator.device, is_read, config.parallel, checksum
    )
    if config.dummy_weights:
        load_dummy(weights)
    if isinstance(weights, Encoder):
        return LoadedModel(model=weights, weights=weights)
    model, draft, tensors = _new_models(
        config, weights, kernels, max_length, max_step_tokens, communicator
    )
    tower = weights.tower if isinstance(weights, Weights) else None
    return LoadedModel(
        model=model,
        weights=weights,
        tower=cast(MediaEncoder, tower),
        draft_model=draft,
        draft_tensors=tensors,
    )


def count_weight_bytes(config: EngineConfig, dtype: torch.dtype) -> int:
    """Returns the bytes of the weights that `load_model` would allocate on this rank."""
    meta = torch.device("meta")
    total = new_weights(config.model, dtype, meta, parallel=config.parallel).num_bytes
    if config.speculation and config.speculation.model and not config.parallel.rank:
        total += new_draft_weights(config.speculation.model.spec, dtype, meta).num_bytes
    return total


def new_weights(
    model: ModelInfo,
    dtype: torch.dtype,
    device: torch.device,
    is_read: bool = False,
    parallel: ParallelConfig = SINGLE_RANK,
    checksum: Callable[[Tensor], int] = id,
) -> WeightTable:
    """With `is_read`, they hold the checkpoint's values."""
    if model.uses_transformers_backend:
        from appliance.models.transformers_backend import TransformersWeights

        return TransformersWeights(model, dtype, device, is_read)
    weights: WeightTable
    if isinstance(model.spec, EncoderSpec):
        weights = Encoder(model.spec, dtype, device)
    else:
        tower = (
            _new_tower(model, dtype, device, is_read) if model.media and not parallel.rank else None
        )
        parts = model.spec, dtype, device, not model.pooling, tower
        weights = (
            ShardedWeights(*parts, parallel, checksum)
            if parallel.world_size > 1
            else Weights(*parts)
        )
    if is_read:
        load_checkpoint(weights, Path(model.folder))
    return weights


def _new_tower(
    model: ModelInfo, dtype: torch.dtype, device: torch.device, is_read: bool
) -> WeightTable:
    from appliance.models.towers import Tower, VisionCheckpoint

    tower = Tower(model, dtype, device)
    if is_read and model.media and not model.media.has_own_weights:
        load_checkpoint(VisionCheckpoint(tower), Path(model.media.folder), allows_pickle=True)
    return tower


def new_draft_weights(
    spec: DecoderSpec, dtype: torch.dtype, device: torch.device
) -> Weights | EagleWeights | MtpWeights:
    if not spec.eagle:
        return Weights(spec, dtype, device)
    return (MtpWeights if spec.eagle.is_mtp else EagleWeights)(spec, dtype, device)


def _new_models(
    config: EngineConfig,
    main: WeightTable,
    kernels: Kernels,
    max_length: int,
    max_step_tokens: int,
    communicator: Communicator,
) -> tuple[CausalLM, CausalLM | None, list[Tensor]]:
    """The main one; and the one that drafts, with its weights."""
    like, spec = main.new(0), config.model.decoder
    assert spec
    angles = Angles(max_length, config.model.context_length, like.device)
    network: CausalLM
    if isinstance(main, Weights):
        network = Decoder(spec, main.stack, angles, kernels, communicator)
    else:
        from appliance.models.transformers_backend import TransformersDecoder, TransformersWeights

        assert isinstance(main, TransformersWeights)
        network = TransformersDecoder(spec, main, kernels, max_length)
    if communicator.parallel.rank or not (
        config.speculation and (model := config.speculation.model)
    ):
        return network, None, []
    weights = new_draft_weights(model.spec, like.dtype, like.device)
    if config.dummy_weights:
        load_dummy(weights)
    else:
        load_checkpoint(weights, Path(model.folder), allows_pickle=True)
    tensors = list(weights.tensors.values())
    if isinstance(weights, Weights):
        return network, Decoder(model.spec, weights.stack, angles, kernels), tensors
    assert isinstance(main, Weights)
    shared = angles, kernels, max_step_tokens
    if isinstance(weights, MtpWeights):
        return network, MtpHead(model.spec, weights, main.stack, *shared), tensors
    return network, EagleHead(model.spec, weights, main.stack.embedding, *shared), tensors
