"""The tower of Mistral 3."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel


class PixtralTower(nn.Module):
    """Pixtral's encoder, and a projector that merges neighbouring patches."""

    def __init__(self, config: Any) -> None:
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.multi_modal_projector = Mistral3MultiModalProjector(config)
        layers = config.vision_feature_layer
        self._layers = layers if isinstance(layers, list) else [layers]
        side = 2 * config.vision_config.patch_size * config.spatial_merge_size
        self.sample_shape = 1, 3, side, side

    def forward(self, image: Tensor, layout: tuple[int, ...]) -> Tensor:
        states = self.vision_tower(image, output_hidden_states=True).hidden_states
        selected = torch.cat([states[layer][0] for layer in self._layers], 1)
        features: Tensor = self.multi_modal_projector(selected, torch.tensor([image.shape[2:]]))
        return features
