"""Makes a model's weights, and the network that runs them."""

from pathlib import Path

import torch
from torch import Tensor

from appliance.config.engine import EngineConfig, RunnerConfig
from appliance.config.model import DecoderSpec, ModelInfo
from appliance.config.parallel import SINGLE_RANK, ParallelConfig
from appliance.distributed.communicator import Communicator
from appliance.kernels.interface import Kernels
from appliance.models.decoder import Decoder
from appliance.models.eagle import EagleHead, EagleWeights
from appliance.models.encoder import Encoder
from appliance.models.loader import load_checkpoint, load_dummy
from appliance.models.mtp import MtpHead, MtpWeights
from appliance.models.network import Network
from appliance.models.rank_weights import RankWeights
from appliance.models.rope import Angles
from appliance.models.table import WeightTable
from appliance.models.weights import Weights
from appliance.weight_sync.checksum import tensor_sum


def new_weights(
    model: ModelInfo,
    dtype: torch.dtype,
    device: torch.device,
    is_read: bool = False,
    parallel: ParallelConfig = SINGLE_RANK,
) -> WeightTable:
    """With `is_read`, they hold the checkpoint's values."""
    if model.spec.uses_transformers_backend:
        from appliance.models.transformers_backend import TransformersWeights

        return TransformersWeights(model, dtype, device, is_read)
    weights: WeightTable
    if model.spec.encoder:
        weights = Encoder(model.spec, dtype, device)
    else:
        tower = (
            _new_tower(model, dtype, device, is_read) if model.media and not parallel.rank else None
        )
        parts = model.spec, dtype, device, not model.pooling, tower
        weights = (
            RankWeights(*parts, parallel, tensor_sum)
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


def new_networks(
    config: EngineConfig,
    main: WeightTable,
    kernels: Kernels,
    limits: RunnerConfig,
    communicator: Communicator,
) -> tuple[Network, Network | None, list[Tensor]]:
    """The main one; and the one that drafts, with its weights."""
    like, spec = main.new(0), config.model.spec
    angles = Angles(limits.max_length, config.model.context_length, like.device)
    network: Network
    if isinstance(main, Weights):
        network = Decoder(spec, main.stack, angles, kernels, communicator)
    else:
        from appliance.models.transformers_backend import TransformersDecoder, TransformersWeights

        assert isinstance(main, TransformersWeights)
        network = TransformersDecoder(spec, main, kernels, limits.max_length)
    if communicator.parallel.rank or not (
        config.speculation and (model := config.speculation.model)
    ):
        return network, None, []
    weights = new_draft_weights(model.spec, like.dtype, like.device)
    if config.dummy_weights:
        load_dummy(weights)
    else:
        load_checkpoint(weights, Path(model.folder), allows_pickle=True)
    tensors = list(weights.table.values())
    if isinstance(weights, Weights):
        return network, Decoder(model.spec, weights.stack, angles, kernels), tensors
    assert isinstance(main, Weights)
    shared = angles, kernels, limits.max_tokens
    if isinstance(weights, MtpWeights):
        return network, MtpHead(model.spec, weights, main.stack, *shared), tensors
    return network, EagleHead(model.spec, weights, main.stack.embedding, *shared), tensors
