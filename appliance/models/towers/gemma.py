"""The towers of Gemma 3 and Gemma 4."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel


class Gemma3Tower(nn.Module):
    """SigLIP, pooled to a fixed number of tokens."""

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.multi_modal_projector = Gemma3MultiModalProjector(config)
        self.sample_shape = 1, 3, config.vision_config.image_size, config.vision_config.image_size

    def forward(self, image: Tensor, layout: tuple[int, ...]) -> Tensor:
        features: Tensor = self.multi_modal_projector(self.vision_tower(image).last_hidden_state)
        return features[0]


class Gemma4Tower(nn.Module):
    """An encoder for images of any proportions, which pools neighbouring patches."""

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.embed_vision = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)
        self._patch_size = config.vision_config.patch_size
        side = 8 * self._patch_size * config.vision_config.pooling_kernel_size
        self.sample_shape = 1, 3, side, side

    def forward(self, image: Tensor, layout: tuple[int, ...]) -> Tensor:
        states = self.vision_tower(*_patches(image, self._patch_size)).last_hidden_state
        features: Tensor = self.embed_vision(states)
        return features


class Gemma4UnifiedTower(nn.Module):
    """No encoder at all: each large patch is projected to one token."""

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import (
            Gemma4UnifiedVisionEmbedder,
        )

        super().__init__()
        self.embed_vision = Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config)
        self._patch_size = config.vision_config.model_patch_size
        self.sample_shape = 1, 3, 2 * self._patch_size, 2 * self._patch_size

    def forward(self, image: Tensor, layout: tuple[int, ...]) -> Tensor:
        output = self.embed_vision(*_patches(image, self._patch_size), return_dict=True)
        features: Tensor = output.pooler_output
        return features[0]


def _patches(image: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Returns an image's patches, each flat as [y, x, channel], and each one's column and row."""
    grid = image.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 3, 5, 1)
    rows, columns = (torch.arange(size, device=image.device) for size in grid.shape[1:3])
    return grid.flatten(3).flatten(1, 2), torch.cartesian_prod(rows, columns).flip(1)[None]
