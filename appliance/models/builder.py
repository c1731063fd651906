"""Builds one rank's models and loads their weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from appliance.config.engine import EngineConfig
from appliance.config.model import DecoderSpec, EncoderSpec, ModelInfo
from appliance.distributed.communicator import Communicator
from appliance.kernels import reference
from appliance.kernels.interface import Kernels
from appliance.layers.draft_lm_head import DraftLMHead
from appliance.layers.env import ModelEnv
from appliance.layers.parameters import Parameters
from appliance.layers.rope import RopeTables
from appliance.models.decoder import Decoder
from appliance.models.decoder_weights import DecoderWeights
from appliance.models.eagle import EMBEDDINGS, EagleHead, EagleWeights
from appliance.models.encoders import build_encoder
from appliance.models.encoders.base import Encoder, EncoderWeights
from appliance.models.encoders.dense import DenseModule
from appliance.models.interfaces import CausalLM, MediaEncoder
from appliance.models.loader import load_checkpoint, load_dummy, tensor_names
from appliance.models.mtp import MtpHead, MtpWeights, StreamsMtpHead
from appliance.models.sharded_weights import ShardedWeights
from appliance.models.weight_table import WeightTable

if TYPE_CHECKING:
    from appliance.models.towers.tower import Tower


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """What one rank runs. Only rank 0 has a tower or a draft model."""

    model: CausalLM | Encoder
    weights: WeightTable
    tower: MediaEncoder | None = None
    draft_model: CausalLM | None = None
    draft_weights: WeightTable | None = None
    draft_lm_head: DraftLMHead | None = None
    allows_graphs: Callable[[], bool] = lambda: True  # It is known once the weights are loaded.

    @property
    def draft_tensors(self) -> list[Tensor]:
        tensors = list(self.draft_weights.tensors.values()) if self.draft_weights else []
        return tensors + (self.draft_lm_head.tensors if self.draft_lm_head else [])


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
    builder = _Builder(
        dtype=dtype,
        kernels=kernels,
        communicator=communicator,
        rope_tables=RopeTables(max_length, config.model.context_length, communicator.device),
        max_step_tokens=max_step_tokens,
        reads_files=not config.dummy_weights,
        checksum=checksum if communicator.parallel.world_size > 1 else None,
    )
    loaded = builder.build(config, on_gpu=communicator.device.type == "cuda")
    if config.dummy_weights:
        load_dummy(loaded.weights)
    elif loaded.weights.quantization or not config.model.uses_transformers_backend:
        load_checkpoint(loaded.weights, Path(config.model.folder))
    loaded.weights.finish_loading()

    draft = config.speculation.model if config.speculation else None
    if draft and loaded.draft_weights:
        if config.dummy_weights:
            load_dummy(loaded.draft_weights)
        else:
            load_checkpoint(loaded.draft_weights, Path(draft.folder), allows_pickle=True)
        loaded.draft_weights.finish_loading()
    if loaded.draft_lm_head:
        loaded.draft_lm_head.fill()
    return loaded


def count_weight_bytes(config: EngineConfig, dtype: torch.dtype, *, on_gpu: bool = False) -> int:
    """Returns the bytes of the weights that `load_model` would allocate on this rank's device."""
    communicator = Communicator(torch.device("meta"), config.parallel)
    built = _Builder.without_data(dtype, communicator).build(config, on_gpu=on_gpu)
    num_bytes = built.weights.num_bytes + sum(tensor.nbytes for tensor in built.draft_tensors)
    host_bytes = sum(tensor.nbytes for tensor in built.weights.params.on_host)
    return num_bytes - host_bytes if on_gpu else num_bytes


@dataclass(frozen=True, kw_only=True)
class _Builder:
    """Builds models on the communicator's device, with their weights allocated but not filled."""

    dtype: torch.dtype
    kernels: Kernels
    communicator: Communicator
    rope_tables: RopeTables
    max_step_tokens: int = 0
    reads_files: bool = False  # Some weights are read while they are built.
    checksum: Callable[[Tensor], int] | None = None  # If given, the decoder's table is sharded.

    @classmethod
    def without_data(cls, dtype: torch.dtype, communicator: Communicator) -> "_Builder":
        """Returns a builder of models on the meta device, which declare but never run."""
        # Arithmetic on the meta device would import much of torch's compiler.
        rope_tables = RopeTables(num_positions=1, context_length=1, device=torch.device("cpu"))
        return cls(
            dtype=dtype, kernels=reference, communicator=communicator, rope_tables=rope_tables
        )

    def build(self, config: EngineConfig, *, on_gpu: bool) -> LoadedModel:
        draft = config.speculation.model if config.speculation else None
        lends_head = bool(draft and draft.spec.eagle and draft.spec.eagle.is_mtp)
        built = self._build_target(config.model, lends_head=lends_head)
        if not draft or self.communicator.parallel.rank > 0:
            return built
        folder = None if config.dummy_weights else Path(draft.folder)
        single_rank = replace(self, communicator=Communicator(self.communicator.device))
        if lends_head:
            return single_rank._with_mtp_head(built, draft.spec, on_gpu=on_gpu)
        draft_model, draft_weights = single_rank._build_draft(draft.spec, built.model, folder)
        return replace(built, draft_model=draft_model, draft_weights=draft_weights)

    def _build_target(self, info: ModelInfo, *, lends_head: bool) -> LoadedModel:
        spec = info.spec
        params = self._new_params()
        if isinstance(spec, EncoderSpec):
            return self._build_encoder(info, spec, params)
        if spec.uses_transformers_backend:
            from appliance.models.transformers_backend.decoder import TransformersDecoder
            from appliance.models.transformers_backend.weights import TransformersWeights

            env = self._env(spec)
            table = TransformersWeights(info, params, env, reads_files=self.reads_files)
            model = TransformersDecoder(table, env)
            return LoadedModel(
                model=model, weights=table, allows_graphs=lambda: model.allows_graphs
            )

        generates = spec.always_loads_lm_head or not info.pooling
        has_tower = info.media is not None and params.parallel.rank == 0
        tower = self._build_tower(info) if has_tower else None
        decoder = Decoder(params, self._env(spec), generates=generates, lends_head=lends_head)
        if not self.checksum:
            weights = DecoderWeights(spec, params, generates=generates, tower=tower)
            return LoadedModel(model=decoder, weights=weights, tower=tower)
        weights = ShardedWeights(
            spec,
            params,
            global_params=self._declare_unsharded(spec, generates=generates, lends_head=lends_head),
            routed_experts=decoder.routed_experts(),
            checksum=self.checksum,
            generates=generates,
            tower=tower,
        )
        return LoadedModel(model=decoder, weights=weights, tower=tower)

    def _build_encoder(self, info: ModelInfo, spec: EncoderSpec, params: Parameters) -> LoadedModel:
        encoder = build_encoder(spec, params, self.kernels, self.rope_tables)
        weights = EncoderWeights(params)
        for dense in info.pooling.dense if info.pooling else ():
            module = DenseModule(dense, params.device)
            if self.reads_files:
                load_checkpoint(module, Path(info.folder, dense.subfolder), allows_pickle=True)
            elif params.device.type != "meta":
                load_dummy(module)
            encoder.after_pooling.append(module.forward)
            weights.update_refusal = (
                "the model's Dense modules have files of their own, which an update would leave "
                "behind: start with the new model"
            )
        return LoadedModel(model=encoder, weights=weights)

    def _declare_unsharded(
        self, spec: DecoderSpec, *, generates: bool, lends_head: bool
    ) -> Parameters:
        """Returns the parameters that the decoder would have on a single rank, with no data."""
        builder = self.without_data(self.dtype, Communicator(torch.device("meta")))
        params = builder._new_params()
        Decoder(params, builder._env(spec), generates=generates, lends_head=lends_head)
        return params

    def _build_tower(self, info: ModelInfo) -> "Tower":
        from appliance.models.towers.tower import SeparateVisionWeights, Tower

        assert info.media
        tower = Tower(info, self._new_params())
        if self.reads_files and not info.media.has_own_weights:
            folder = Path(info.media.folder)
            load_checkpoint(SeparateVisionWeights(tower), folder, allows_pickle=True)
        return tower

    def _with_mtp_head(self, built: LoadedModel, spec: DecoderSpec, *, on_gpu: bool) -> LoadedModel:
        target = built.model
        assert isinstance(target, Decoder)
        assert target.lm_head
        # On the CPU, dequantizing takes longer than it saves.
        lm_head = DraftLMHead(target.lm_head, self.kernels) if on_gpu else None
        params = self._new_params()
        head_type = StreamsMtpHead if spec.streams else MtpHead
        head = head_type(
            params, self._env(spec), target, self.max_step_tokens, lm_head or target.lm_head
        )
        weights = MtpWeights(spec, params)
        return replace(built, draft_model=head, draft_weights=weights, draft_lm_head=lm_head)

    def _build_draft(
        self, spec: DecoderSpec, target: CausalLM | Encoder, folder: Path | None
    ) -> tuple[CausalLM, WeightTable]:
        params = self._new_params()
        env = self._env(spec)
        if not spec.eagle:
            return Decoder(params, env), DecoderWeights(spec, params)
        assert isinstance(target, Decoder)
        names = tensor_names(folder) if folder else set()
        has_embeddings = any(name.endswith(EMBEDDINGS) for name in names)
        head = EagleHead(params, env, target, self.max_step_tokens, has_embeddings=has_embeddings)
        return head, EagleWeights(params)

    def _new_params(self) -> Parameters:
        return Parameters(self.dtype, self.communicator.device, self.communicator.parallel)

    def _env(self, spec: DecoderSpec) -> ModelEnv:
        return ModelEnv(
            model=spec,
            kernels=self.kernels,
            communicator=self.communicator,
            rope_tables=self.rope_tables,
        )
