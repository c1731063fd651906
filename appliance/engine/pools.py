"""An engine's pools of KV pages and snapshots, whose sizes change when models share a device."""

from collections.abc import Callable

from appliance.engine.memory_plan import MemoryPlan
from appliance.engine.pool_scaling import PoolScaling
from appliance.protocol.memory import MemoryNeeds
from appliance.protocol.messages import EngineInfo
from appliance.runner.steps import Runner
from appliance.scheduler.scheduler import Scheduler


class Pools:
    """The pools' present size, and the engine's limits that follow from it.

    Only a sleeping engine's pools change: it has no sequence on its device, and no CUDA graph.
    """

    def __init__(
        self,
        plan: MemoryPlan,
        scaling: PoolScaling,
        needs: MemoryNeeds,
        describe: Callable[[MemoryPlan], EngineInfo],
        *,
        runner: Runner,
        scheduler: Scheduler,
    ) -> None:
        self.needs = needs
        self.scaling = scaling
        self.device_bytes = plan.device_bytes
        self.num_bytes = scaling.bytes_of(plan.runner.pools)
        self.info = describe(plan)
        self._plan = plan
        self._describe = describe
        self._runner = runner
        self._scheduler = scheduler

    @property
    def is_resizable(self) -> bool:
        return self.needs.min_pools < self.needs.max_pools

    def empty(self) -> None:
        """Frees the pools' memory. The limits stay, for the requests that come meanwhile."""
        if self.is_resizable:
            self._runner.resize_pools([0] * len(self.scaling.first))

    def resize(self, num_bytes: int) -> None:
        if not self.is_resizable:
            return
        pools = self.scaling.pools_in(num_bytes)
        self._runner.resize_pools([pool.num_pages for pool in pools])
        plan = self._plan.with_pools(pools)
        self._scheduler.resize(pools, plan.runner.max_length)
        self.num_bytes = num_bytes
        self.info = self._describe(plan)
