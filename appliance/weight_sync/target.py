"""What weight sync needs of an engine."""

from dataclasses import dataclass

from torch import Tensor

from appliance.protocol.commands import RefusedError
from appliance.runner.sleep import ReleasableMemory
from appliance.scheduler.scheduler import Scheduler
from appliance.telemetry.metrics import WeightMetrics
from appliance.weight_sync.registry import WeightRegistry


@dataclass(frozen=True, kw_only=True)
class UpdateTarget:
    """The parts of an engine that a weight update works on."""

    registry: WeightRegistry
    scheduler: Scheduler
    kv_pool: Tensor  # An update is staged in pages that it borrows from here.
    memory: ReleasableMemory
    max_request_tokens: int
    metrics: WeightMetrics

    def require_weights(self) -> None:
        """Refuses the command if the weights are not on the device."""
        if "weights" in self.memory.released:
            raise RefusedError("the weights' memory is released: resume it first", "conflict")
