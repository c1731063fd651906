"""The tower of SmolVLM and Idefics3."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

_TILES_AT_ONCE = 8


class SmolVlmTower(nn.Module):
    """Encodes each tile by itself."""

    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        super().__init__()
        self.vision_model = AutoModel.from_config(config.vision_config)
        self.connector = Idefics3Connector(config)
        self.sample_shape = 1, 3, config.vision_config.image_size, config.vision_config.image_size

    def forward(self, tiles: Tensor, layout: tuple[int, ...]) -> Tensor:
        features = [
            self.connector(self.vision_model(batch).last_hidden_state)
            for batch in tiles.split(_TILES_AT_ONCE)
        ]
        return torch.cat(features).flatten(0, 1)
