"""The encoders of pictures and sound. Their layers are those of `transformers`."""

import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel
from transformers.initialization import no_init_weights

from appliance.config.model import ModelInfo
from appliance.models.weight_table import WeightTable
from appliance.protocol.request import MediaItem

_PREFIX = re.compile(r"^(model\.)?((vision_tower\.)+(vision_model\.)?)?")
_TILES_AT_ONCE = 8


class _Llava(nn.Module):
    """With a `layout` of tiles, the first is the whole picture and the others its parts."""

    def __init__(self, config: Any) -> None:
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        super().__init__()
        self._config, hidden = config, config.text_config.hidden_size
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self._projector = "multi_modal_projector"
        projector: nn.Module = LlavaMultiModalProjector(config)
        if kind := getattr(config, "mm_projector_type", None):  # The original layout.
            self._projector, projector = (
                "mm_projector",
                nn.Linear(config.vision_config.hidden_size, hidden),
            )
            if kind != "linear":
                norms = [[nn.LayerNorm(hidden)] * kind.endswith("Norm") for _ in range(2)]
                second = nn.GELU(), nn.Linear(hidden, hidden)
                projector = nn.Sequential(projector, *norms[0], *second, *norms[1])
        self.add_module(self._projector, projector)
        if getattr(config, "image_grid_pinpoints", None):
            self.image_newline = nn.Parameter(torch.empty(hidden))

    def forward(self, tiles: Tensor, layout: tuple[int, ...]) -> Tensor:
        layers = self._config.vision_feature_layer
        first = int(self._config.vision_feature_select_strategy == "default")
        states = self.vision_tower(tiles, output_hidden_states=True).hidden_states
        taken = [states[i][:, first:] for i in (layers if isinstance(layers, list) else [layers])]
        features: Tensor = self.get_submodule(self._projector)(torch.cat(taken, 2))
        if not layout:
            return features[0]
        rows, side, top, left = layout  # The last two are padding, in patches.
        grid = features[1:].unflatten(0, (rows, -1)).unflatten(2, (side, side)).transpose(1, 2)
        grid = grid.flatten(2, 3).flatten(0, 1)
        grid = grid[top : len(grid) - top, left : grid.shape[1] - left]
        lines = torch.cat([grid, self.image_newline.expand(len(grid), 1, -1)], 1)
        return torch.cat([features[0], lines.flatten(0, 1)])


class _SmolVlm(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        super().__init__()
        self.vision_model = AutoModel.from_config(config.vision_config)
        self.connector = Idefics3Connector(config)

    def forward(self, tiles: Tensor, layout: tuple[int, ...]) -> Tensor:
        states = (self.vision_model(some).last_hidden_state for some in tiles.split(_TILES_AT_ONCE))
        return torch.cat([*map(self.connector, states)]).flatten(0, 1)


class _QwenVl(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as modeling

        super().__init__()
        self.visual = modeling.Qwen2_5_VisionTransformerPretrainedModel._from_config(
            config.vision_config
        )

    def forward(self, frames: Tensor, layout: tuple[int, ...]) -> Tensor:
        config = self.visual.config
        time, merge, patch = (
            config.temporal_patch_size,
            config.spatial_merge_size,
            config.patch_size,
        )
        frames = frames.expand(max(len(frames), time), -1, -1, -1)  # A picture is a still clip.
        grid = len(frames) // time, frames.shape[2] // patch, frames.shape[3] // patch
        cut = frames.reshape(grid[0], time, 3, grid[1] // merge, merge, patch, -1, merge, patch)
        patches = cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).flatten(5).flatten(0, 4)
        features: Tensor = self.visual(
            patches, torch.tensor([grid], device=frames.device)
        ).pooler_output
        return features


class _QwenAudio(nn.Module):
    """`layout` is how many of the encoder's positions hold sound."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.audio_tower = AutoModel.from_config(config.audio_config)
        linear = nn.Linear(config.audio_config.d_model, config.text_config.hidden_size)
        self.multi_modal_projector = nn.ModuleDict({"linear": linear})

    def forward(self, spectrum: Tensor, layout: tuple[int, ...]) -> Tensor:
        (length,), positions = layout, spectrum.shape[1] // 2
        mask = spectrum.new_zeros(1, 1, 1, positions)
        mask[..., length:] = -torch.inf
        states = self.audio_tower(
            spectrum[None], mask.expand(1, 1, positions, -1)
        ).last_hidden_state
        features: Tensor = self.multi_modal_projector["linear"](states[0, : length // 2])
        return features


class Tower(WeightTable):
    def __init__(self, model: ModelInfo, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        assert model.media
        kinds = {"llava": _Llava, "smolvlm": _SmolVlm, "qwen_vl": _QwenVl, "qwen_audio": _QwenAudio}
        config = AutoConfig.for_model(**deepcopy(model.config))
        with device, no_init_weights():
            self._module = kinds[model.media.kind](config).eval().requires_grad_(False)
        for name, parameter in self._module.named_parameters():
            parameter.data = self.named(_plain(name), *parameter.shape)
        self._roots = tuple({name.split(".")[0] for name in self.tensors})
        colours = model.media.mean, model.media.std
        self._mean, self._deviation = torch.tensor(colours, device=device)[..., None, None]
        self._heartbeat: Callable[[], None] = lambda: None
        for module in self._module.modules():
            for layer in module if isinstance(module, nn.ModuleList) else ():
                layer.register_forward_hook(lambda *_: self._heartbeat())

    def table_name(self, name: str) -> str | None:
        return own if (own := _plain(name)).startswith(self._roots) else None

    def encode(self, item: MediaItem, heartbeat: Callable[[], None]) -> Tensor:
        """[positions, hidden]"""
        data = torch.frombuffer(bytearray(item.data), dtype=getattr(torch, item.dtype))
        values = data.view(item.shape).to(self._mean.device)
        if not values.is_floating_point():
            values = (values - self._mean) / self._deviation
        self._heartbeat = heartbeat
        features: Tensor = self._module(values.to(self.dtype), item.layout)
        return features


class VisionCheckpoint(WeightTable):
    """Takes a tower's layers out of the table, to be read from a checkpoint of their own."""

    def __init__(self, tower: Tower) -> None:
        super().__init__(tower.dtype, tower.device)
        names = [name for name in tower.tensors if name.startswith("vision_tower.")]
        self.tensors |= {name: tower.tensors.pop(name) for name in names}

    def table_name(self, name: str) -> str | None:
        return own if (own := _plain(f"vision_tower.{name}")) in self.tensors else None


def _plain(name: str) -> str:
    return _PREFIX.sub(lambda found: "vision_tower." if found[2] else "", name)
