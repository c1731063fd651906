"""An engine as a whole."""

from dataclasses import dataclass

from appliance.distributed.expert_balancer import ExpertBalancer
from appliance.distributed.worker_links import Workers
from appliance.engine.loop import EngineLoop
from appliance.engine.metrics import EngineMetrics
from appliance.engine.monitor import Monitor
from appliance.engine.pools import Pools
from appliance.engine.profiler import Profiler
from appliance.grammar.store import GrammarStore
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.offload.offloader import KVOffloader
from appliance.kv_cache.transfer.decode import KVReceiver
from appliance.kv_cache.transfer.prefill import BootstrapServer
from appliance.protocol.messages import EngineInfo
from appliance.runner.lora.adapter_store import AdapterStore
from appliance.runner.sleep import ReleasableMemory
from appliance.runner.steps import Runner
from appliance.scheduler.scheduler import Scheduler
from appliance.weight_sync.registry import WeightRegistry


@dataclass(frozen=True, kw_only=True)
class Engine:
    """All the parts of rank 0, as `build_engine` has connected them.

    The loop runs the steps. The server feeds it, and applies commands to the other parts.
    """

    pools: Pools
    loop: EngineLoop
    scheduler: Scheduler
    runner: Runner
    workers: Workers
    registry: WeightRegistry
    memory: ReleasableMemory
    adapter_store: AdapterStore
    grammars: GrammarStore
    profiler: Profiler
    metrics: EngineMetrics
    monitor: Monitor

    # These exist only if their feature is on.
    kv_events: KVCacheEvents | None
    offloader: KVOffloader | None
    kv_receiver: KVReceiver | None  # Of a decode worker.
    bootstrap_server: BootstrapServer | None  # Of a prefill worker.
    expert_balancer: ExpertBalancer | None

    @property
    def info(self) -> EngineInfo:
        return self.pools.info
