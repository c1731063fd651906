"""The least that a step must read and compute: its weights once, and each row's KV."""

from appliance.config.layout import num_dense_weights, num_expert_weights
from appliance.config.model import EncoderSpec, ModelSpec
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import Plan


class StepCost:
    """Tokens are taken to choose their experts at random."""

    def __init__(self, spec: ModelSpec, info: EngineInfo) -> None:
        self._dense = num_dense_weights(spec)
        self._routed = num_expert_weights(spec)
        if isinstance(spec, EncoderSpec):
            self._share, self._head, quantization = 0.0, 0, None
            self._pair_flops = 4 * spec.hidden_size
            self._groups = [(spec.num_layers, 0), (0, 0)]
        else:
            attention, moe, quantization = spec.layers[0].mixer, spec.moe, spec.quantization
            self._share = moe.top_k / moe.num_experts if moe else 0.0
            self._head = spec.vocab_size * spec.hidden_size
            self._pair_flops = 2 * attention.num_heads * (attention.head_dim + attention.value_dim)
            num_windowed = sum(1 for layer in spec.layers if layer.mixer.window)
            self._groups = [(spec.num_layers - num_windowed, 0), (num_windowed, spec.window)]
        (full, _), (windowed, _) = self._groups
        cells = full * info.max_total_tokens + windowed * info.window_tokens
        self._token_bytes = info.kv_bytes * info.ranks // cells  # In one layer, on all ranks.
        self._ranks = info.ranks
        self._item_bytes = 4 if info.dtype == "float32" else 2
        self._routed_bytes = quantization.bits / 8 if quantization else self._item_bytes
        is_plain = quantization and quantization.method == "mxfp4"
        self._dense_bytes = self._item_bytes if is_plain else self._routed_bytes

    def of(self, plan: Plan, tokens: int) -> tuple[int, int]:
        """Bytes and floating-point operations, for each rank."""
        touched = self._routed * (1 - (1 - self._share) ** tokens)
        size = self._dense * self._dense_bytes + touched * self._routed_bytes
        size += self._head * self._item_bytes
        products = tokens * (self._dense + self._routed * self._share)
        flops = 2 * (products + len(plan.slots) * self._head)
        for layers, window in self._groups:
            if layers:
                context, pairs = _attended(plan, window)
                size += layers * context * self._token_bytes
                flops += layers * pairs * self._pair_flops
        return int(size / self._ranks), int(flops / self._ranks)


def _attended(plan: Plan, window: int) -> tuple[int, int]:
    """In one layer: the tokens whose KV is read, and the pairs of a query and a key."""
    short, ends = plan.short_rows, plan.ends
    seen = [min(end, window) for end in ends[:short]] if window else ends[:short]
    pairs = context = sum(seen)
    for row, chain in plan.chains.items():  # Drafts share their sequence's KV.
        context -= sum(seen[row : row + len(chain)])
    for length, rows in () if window else plan.prefixes:
        context -= length * (len(rows) - sum(len(plan.chains.get(row, ())) for row in rows) - 1)
    for count, end in zip(plan.counts[short:], ends[short:], strict=True):
        most = window or end
        context += min(end, most + count - 1)
        pairs += _pairs(end, most) - _pairs(end - count, most)
    return context, pairs


def _pairs(length: int, window: int) -> int:
    inside = min(length, window)
    return inside * (inside + 1) // 2 + (length - inside) * window
