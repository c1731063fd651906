"""The tower of LLaVA, LLaVA-NeXT and Yi-VL."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel


class LlavaTower(nn.Module):
    """LLaVA's tower. With a `layout`, the first tile is the whole image, and the rest its parts."""

    def __init__(self, config: Any) -> None:
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        super().__init__()
        self._config = config
        self.sample_shape = 1, 3, config.vision_config.image_size, config.vision_config.image_size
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
