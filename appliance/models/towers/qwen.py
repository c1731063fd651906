"""The towers of Qwen's models."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel


class QwenVlTower(nn.Module):
    """The tower of Qwen2.5-VL and its successors. DeepStack's features widen its output."""

    def __init__(self, config: Any) -> None:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
            Qwen2_5_VisionTransformerPretrainedModel,
        )

        super().__init__()
        if config.model_type == "qwen2_5_vl":  # `AutoModel` does not know it.
            self.visual = Qwen2_5_VisionTransformerPretrainedModel._from_config(
                config.vision_config
            )
        else:
            self.visual = AutoModel.from_config(config.vision_config)
        side = 16 * config.vision_config.patch_size * config.vision_config.spatial_merge_size
        self.sample_shape = 1, 3, side, side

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
        # On the host, since each layer reads them, and would otherwise wait for the GPU.
        frame_starts = torch.arange(times + 1) * rows * columns
        output = self.visual(patches, grid, cu_seqlens=frame_starts)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], 1)


class QwenAudioTower(nn.Module):
    """Qwen2-Audio's tower. Any `layout` is the number of its positions that are not padding."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.audio_tower = AutoModel.from_config(config.audio_config)
        linear = nn.Linear(config.audio_config.d_model, config.text_config.hidden_size)
        self.multi_modal_projector = nn.ModuleDict({"linear": linear})
        audio = config.audio_config
        self.sample_shape = audio.num_mel_bins, 2 * audio.max_source_positions

    def forward(self, spectrogram: Tensor, layout: tuple[int, ...]) -> Tensor:
        num_positions = spectrogram.shape[1] // 2
        (length,) = layout or (num_positions,)
        mask = spectrogram.new_zeros(1, 1, 1, num_positions)
        mask[..., length:] = -torch.inf
        mask = mask.expand(1, 1, num_positions, -1)
        states = self.audio_tower(spectrogram[None], mask).last_hidden_state
        features: Tensor = self.multi_modal_projector["linear"](states[0, : length // 2])
        return features
