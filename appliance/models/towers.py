"""The vision and audio towers, which turn media into embeddings with `transformers`' layers."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel
from transformers.initialization import no_init_weights

from appliance.config.model import ModelInfo
from appliance.layers.parameters import Parameters
from appliance.models.files.config_json import config_from_json
from appliance.models.weight_table import WeightTable
from appliance.protocol.request import MediaItem

_PREFIX = re.compile(r"^(model\.)?((vision_tower\.)+(vision_model\.)?)?")
_TILES_AT_ONCE = 8


class _Llava(nn.Module):
    """LLaVA's tower. With a `layout`, the first tile is the whole image, and the rest its parts."""

    def __init__(self, config: Any) -> None:
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        super().__init__()
        self._config = config
        self.vision_tower = AutoModel.from_config(config.vision_config)
        if getattr(config, "mm_projector_type", None):  # The original layout.
            self._projector_name = "mm_projector"
            projector = _original_projector(config)
        else:
            self._projector_name = "multi_modal_projector"
            projector = LlavaMultiModalProjector(config)
        self.add_module(self._projector_name, projector)
        if getattr(config, "image_grid_pinpoints", None):
            self.image_newline = nn.Parameter(torch.empty(config.text_config.hidden_size))

    def forward(self, tiles: Tensor, layout: tuple[int, ...]) -> Tensor:
        layers = self._config.vision_feature_layer
        layers = layers if isinstance(layers, list) else [layers]
        # The default strategy drops the CLS token.
        first = 1 if self._config.vision_feature_select_strategy == "default" else 0
        states = self.vision_tower(tiles, output_hidden_states=True).hidden_states
        selected = torch.cat([states[layer][:, first:] for layer in layers], 2)
        features: Tensor = self.get_submodule(self._projector_name)(selected)
        if not layout:
            return features[0]
        tile_rows, side, top_padding, left_padding = layout  # The last three count patches.
        grid = features[1:].unflatten(0, (tile_rows, -1)).unflatten(2, (side, side))
        grid = grid.transpose(1, 2).flatten(2, 3).flatten(0, 1)
        height, width = grid.shape[:2]
        grid = grid[top_padding : height - top_padding, left_padding : width - left_padding]
        lines = torch.cat([grid, self.image_newline.expand(len(grid), 1, -1)], 1)
        return torch.cat([features[0], lines.flatten(0, 1)])


def _original_projector(config: Any) -> nn.Module:
    """Builds the original LLaVA's projector, or Yi-VL's, which has layer norms too."""
    size = config.text_config.hidden_size
    first = nn.Linear(config.vision_config.hidden_size, size)
    if config.mm_projector_type == "linear":
        return first
    second = nn.Linear(size, size)
    if config.mm_projector_type.endswith("Norm"):
        return nn.Sequential(first, nn.LayerNorm(size), nn.GELU(), second, nn.LayerNorm(size))
    return nn.Sequential(first, nn.GELU(), second)


class _SmolVlm(nn.Module):
    """The tower of SmolVLM and Idefics3, which encodes each tile by itself."""

    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        super().__init__()
        self.vision_model = AutoModel.from_config(config.vision_config)
        self.connector = Idefics3Connector(config)

    def forward(self, tiles: Tensor, layout: tuple[int, ...]) -> Tensor:
        features = [
            self.connector(self.vision_model(batch).last_hidden_state)
            for batch in tiles.split(_TILES_AT_ONCE)
        ]
        return torch.cat(features).flatten(0, 1)


class _QwenVl(nn.Module):
    """Qwen2.5-VL's tower, for images and video."""

    def __init__(self, config: Any) -> None:
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as modeling

        super().__init__()
        self.visual = modeling.Qwen2_5_VisionTransformerPretrainedModel._from_config(
            config.vision_config
        )

    def forward(self, frames: Tensor, layout: tuple[int, ...]) -> Tensor:
        depth = self.visual.config.temporal_patch_size
        merge = self.visual.config.spatial_merge_size
        side = self.visual.config.patch_size
        frames = frames.expand(max(len(frames), depth), -1, -1, -1)  # An image is a still video.
        times = len(frames) // depth
        rows = frames.shape[2] // side
        columns = frames.shape[3] // side
        # Patches that will be merged become neighbours, each flat as [channel, frame, y, x].
        blocks = frames.reshape(times, depth, 3, rows // merge, merge, side, -1, merge, side)
        patches = blocks.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).flatten(5).flatten(0, 4)
        grid = torch.tensor([[times, rows, columns]], device=frames.device)
        features: Tensor = self.visual(patches, grid).pooler_output
        return features


class _QwenAudio(nn.Module):
    """Qwen2-Audio's tower. `layout` is the number of its positions that are not padding."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.audio_tower = AutoModel.from_config(config.audio_config)
        linear = nn.Linear(config.audio_config.d_model, config.text_config.hidden_size)
        self.multi_modal_projector = nn.ModuleDict({"linear": linear})

    def forward(self, spectrogram: Tensor, layout: tuple[int, ...]) -> Tensor:
        (length,) = layout
        num_positions = spectrogram.shape[1] // 2
        mask = spectrogram.new_zeros(1, 1, 1, num_positions)
        mask[..., length:] = -torch.inf
        mask = mask.expand(1, 1, num_positions, -1)
        states = self.audio_tower(spectrogram[None], mask).last_hidden_state
        features: Tensor = self.multi_modal_projector["linear"](states[0, : length // 2])
        return features


class Tower(WeightTable):
    """A model's tower with its projector: a `MediaEncoder`, and the table of its parameters."""

    def __init__(self, info: ModelInfo, params: Parameters) -> None:
        super().__init__(params)
        assert info.media
        kinds = {"llava": _Llava, "smolvlm": _SmolVlm, "qwen_vl": _QwenVl, "qwen_audio": _QwenAudio}
        config = config_from_json(info.config)
        with self.device, no_init_weights():
            self._module = kinds[info.media.kind](config).eval().requires_grad_(requires_grad=False)
        for name, parameter in self._module.named_parameters():
            parameter.data = params.add(_without_wrappers(name), *parameter.shape)
        self._top_modules = tuple({name.split(".")[0] for name in self.tensors})
        statistics = torch.tensor([info.media.mean, info.media.std], device=self.device)
        self._mean, self._std = statistics[..., None, None]
        self._heartbeat: Callable[[], None] = lambda: None
        for module in self._module.modules():
            if isinstance(module, nn.ModuleList):
                for layer in module:
                    layer.register_forward_hook(lambda *_: self._heartbeat())

    def table_name(self, name: str) -> str | None:
        name = _without_wrappers(name)
        return name if name.startswith(self._top_modules) else None

    def encode(self, item: MediaItem, heartbeat: Callable[[], None]) -> Tensor:
        """Returns embeddings as [positions, hidden], calling `heartbeat` after each layer."""
        data = torch.frombuffer(bytearray(item.data), dtype=getattr(torch, item.dtype))
        values = data.view(item.shape).to(self.device)
        if not values.is_floating_point():  # Pixels come as bytes.
            values = (values - self._mean) / self._std
        self._heartbeat = heartbeat
        features: Tensor = self._module(values.to(self.dtype), item.layout)
        return features


class SeparateVisionWeights(WeightTable):
    """The vision layers of a tower that has a checkpoint of its own.

    They are taken out of the tower's table, so the model's checkpoint and updates leave them alone.
    """

    def __init__(self, tower: Tower) -> None:
        super().__init__(Parameters(tower.dtype, tower.device))
        names = [name for name in tower.tensors if name.startswith("vision_tower.")]
        self.tensors.update({name: tower.tensors.pop(name) for name in names})

    def table_name(self, name: str) -> str | None:
        name = _without_wrappers(f"vision_tower.{name}")
        return name if name in self.tensors else None


def _without_wrappers(name: str) -> str:
    """Returns a name without the prefixes that differ between layouts of the same checkpoint."""
    return _PREFIX.sub(lambda found: "vision_tower." if found[2] else "", name)
