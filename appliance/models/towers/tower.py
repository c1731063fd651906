"""A model's tower, as the runner and the loader see it."""

import math
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from transformers.initialization import no_init_weights

from appliance.config.media import TowerKind
from appliance.config.model import ModelInfo
from appliance.layers.parameters import Parameters
from appliance.models.files.config_json import config_from_json
from appliance.models.towers import gemma, llava, pixtral, qwen, smolvlm
from appliance.models.weight_table import WeightTable
from appliance.protocol.request import MediaItem

_PREFIX = re.compile(r"^(model\.)?((vision_tower\.)+(vision_model\.)?)?")
# Each builds a module that takes an input and its layout, and has the `sample_shape` of an input.
_TOWERS: Mapping[TowerKind, Callable[[Any], Any]] = MappingProxyType(
    {
        "llava": llava.LlavaTower,
        "smolvlm": smolvlm.SmolVlmTower,
        "qwen_vl": qwen.QwenVlTower,
        "qwen3_vl": qwen.QwenVlTower,
        "qwen_audio": qwen.QwenAudioTower,
        "gemma3": gemma.Gemma3Tower,
        "gemma4": gemma.Gemma4Tower,
        "gemma4_unified": gemma.Gemma4UnifiedTower,
        "pixtral": pixtral.PixtralTower,
    }
)


class Tower(WeightTable):
    """A model's tower with its projector: a `MediaEncoder`, and the table of its parameters."""

    def __init__(self, info: ModelInfo, params: Parameters) -> None:
        super().__init__(params)
        assert info.media
        config = config_from_json(info.config)
        with self.device, no_init_weights():
            self._module = (
                _TOWERS[info.media.kind](config).eval().requires_grad_(requires_grad=False)
            )
        for name, tensor in self._module.state_dict(keep_vars=True).items():
            tensor.data = params.add(_without_wrappers(name), *tensor.shape)
        self._top_modules = tuple({name.split(".")[0] for name in self.tensors})
        statistics = torch.tensor([info.media.mean, info.media.std], device=self.device)
        self._mean, self._std = statistics[..., None, None]

    def table_name(self, name: str) -> str | None:
        name = _without_wrappers(name)
        return name if name.startswith(self._top_modules) else None

    def encode(self, item: MediaItem) -> Tensor:
        """Returns embeddings as [positions, hidden], with any of DeepStack's beside them."""
        data = torch.frombuffer(bytearray(item.data), dtype=getattr(torch, item.dtype))
        values = data.view(item.shape).to(self.device)
        if not values.is_floating_point():  # Pixels come as bytes.
            values = (values - self._mean) / self._std
        features: Tensor = self._module(values.to(self.dtype), item.layout)
        return features

    def sample_item(self) -> MediaItem:
        shape = self._module.sample_shape
        dtype = "uint8" if len(shape) == 4 else "float32"  # Pixels, or a spectrogram.
        num_bytes = math.prod(shape) * getattr(torch, dtype).itemsize
        return MediaItem(digest=b"", data=bytes(num_bytes), dtype=dtype, shape=shape)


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
    name = _PREFIX.sub(lambda found: "vision_tower." if found[2] else "", name)
    return name.replace("vision_embedder.", "embed_vision.").replace("multimodal_embedder.", "")
