"""What the layers of one model are built with."""

from dataclasses import dataclass
from functools import cached_property

from appliance.config.layout import adaptable_modules
from appliance.config.model import DecoderSpec
from appliance.distributed.communicator import Communicator
from appliance.kernels.interface import Kernels
from appliance.layers.rope import RopeTables


@dataclass(frozen=True, kw_only=True)
class ModelEnv:
    """The things that all layers of a model share, on one rank."""

    model: DecoderSpec  # With the checkpoint's sizes, and not this rank's.
    kernels: Kernels
    communicator: Communicator
    rope_tables: RopeTables

    @property
    def stage_layers(self) -> range:
        """The layers of this rank's pipeline stage."""
        return self.communicator.parallel.stage_layers(self.model.num_layers)

    @cached_property
    def lora_indices(self) -> dict[str, int]:
        """Each adaptable module's index in the device's table of adapters."""
        return {name: index for index, name in enumerate(adaptable_modules(self.model))}
