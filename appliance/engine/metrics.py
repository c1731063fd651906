"""The Prometheus series that an engine's parts write."""

from appliance.config.telemetry import TelemetryConfig
from appliance.telemetry.metrics import (
    STEP_KINDS,
    AdapterMetrics,
    DraftMetrics,
    StepMetrics,
    WeightMetrics,
    clipped_kv_counter,
    engine_labels,
    expert_move_counter,
    flashinfer_failure_counter,
    offload_page_counters,
    preemption_counter,
)


class EngineMetrics:
    """One engine's series. They are made before its other parts, each of which gets its own."""

    def __init__(self, config: TelemetryConfig, replica: int) -> None:
        self.labels = engine_labels(config, replica)
        self.steps = {kind: StepMetrics(self.labels, kind) for kind in STEP_KINDS}
        self.preemptions = preemption_counter(self.labels)
        self.drafts = DraftMetrics(config.model_name)
        self.adapters = AdapterMetrics(config.model_name)
        self.weights = WeightMetrics(config.model_name)
        self.offload_pages = offload_page_counters(config.model_name)
        self.expert_moves = expert_move_counter(config.model_name)
        self.clipped_kv = clipped_kv_counter(config.model_name)
        flashinfer_failure_counter()  # The kernels count. This shows the series from the start.
