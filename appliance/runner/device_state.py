"""What a rank keeps on its device between steps, and how a plan changes it."""

from collections.abc import Sequence

from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.kernels.buffers import reallocate
from appliance.kernels.upload import upload
from appliance.kv_cache.offload.host_pages import HostPages
from appliance.protocol.plan import FULL_ATTENTION, PageCopy, Plan
from appliance.runner.buffers import StepBuffers
from appliance.runner.kv_pools import KVPools
from appliance.runner.lora.device_adapters import DeviceAdapters
from appliance.runner.recurrent_states import RecurrentStates

_PAGES_PER_COPY = 32  # A copy passes through a buffer of this many pages, in all layers.


class DeviceState:
    """The slots, the KV pages, the recurrent states and the adapters of one rank."""

    def __init__(
        self,
        buffers: StepBuffers,
        kv: KVPools,
        adapters: DeviceAdapters,
        *,
        recurrent: RecurrentStates | None,
        extra_pools: Sequence[Tensor],
        config: RunnerConfig,
    ) -> None:
        """`extra_pools` go by the full-attention group's pages, on all DP-attention ranks.

        They hold a draft model's KV, and the routed experts.
        """
        self.buffers = buffers
        self.kv = kv
        self.recurrent = recurrent
        self.adapters = adapters
        self._extra_pools = extra_pools = [*extra_pools, *kv.index_pools]
        self.host_pages = None
        if config.host_pages:
            pools = [*enumerate(kv.pools), *((FULL_ATTENTION, pool) for pool in extra_pools)]
            self.host_pages = HostPages(
                pools,
                config.host_pages,
                recurrent.pool if recurrent else None,
                config.host_pages_per_snapshot,
            )

    @property
    def scratch(self) -> list[Tensor]:
        """The tensors whose values need not outlast a release of memory."""
        states = [self.recurrent.pool] if self.recurrent else []
        return [*self._extra_pools, *self.kv.pools, *states, self.adapters.arena]

    def resize_pools(self, num_pages: Sequence[int]) -> None:
        """Gives each cache group's pools new, empty pages. No graph may hold the old ones."""
        pools = [*enumerate(self.kv.pools), *((FULL_ATTENTION, each) for each in self._extra_pools)]
        shapes = [
            (pool, (*pool.shape[:2], num_pages[group] + 1, *pool.shape[3:]))
            for group, pool in pools
        ]
        if self.recurrent:
            shapes.append((self.recurrent.pool, self.recurrent.pool_shape(num_pages[-1])))
        reallocate(shapes)
        self.kv.follow_pools()
        if self.recurrent:
            self.recurrent.follow_pool()

    def apply(self, plan: Plan, padding: list[int]) -> Tensor:
        """Makes the changes that precede the plan's rows, and returns their layout."""
        self.adapters.admit(plan.admissions)
        if self.host_pages:
            self.host_pages.wait_for_saves_of(plan.grants)
        _copy_pages(self._extra_pools, FULL_ATTENTION, plan.copies)
        if self.buffers.dp_attention:
            plan = self.buffers.dp_attention.with_local_pages(plan)
        for group, pool in enumerate(self.kv.pools):
            _copy_pages([pool], group, plan.copies)
        if self.host_pages and plan.restores:
            self.host_pages.restore(plan.restores)
        if self.recurrent:
            self.recurrent.load(plan.state_loads)
        return self.buffers.slot_table.apply(plan, padding)


def _copy_pages(pools: Sequence[Tensor], group: int, copies: list[PageCopy]) -> None:
    """Keeps the plan's order: a page may be a source first, and then be evicted to be a target."""
    if not (pools and copies):
        return
    pairs = [(copy.source, copy.target) for copy in copies if copy.group == group]
    for start in range(0, len(pairs), _PAGES_PER_COPY):
        sources, targets = upload(pairs[start : start + _PAGES_PER_COPY], pools[0].device).T
        for pool in pools:
            pool[:, :, targets] = pool[:, :, sources]
