"""A step's floor: the bytes that it must read, and the arithmetic that it must do."""

from itertools import chain
from typing import NamedTuple

from appliance.config.cache_groups import attention_groups
from appliance.config.layout import all_gemms, num_dense_weights, num_expert_weights
from appliance.config.linear import LinearModule
from appliance.config.model import DecoderSpec, ModelSpec
from appliance.config.quantization import ANY_EXPERT, WeightFormat
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import Plan, cdiv


class LayerWeights(NamedTuple):
    """Totals over some of the matrices of a decoder's layers."""

    num_weights: int
    num_bytes: float  # With scales and zero points.
    num_w8a8_weights: int  # Those that multiply 8-bit activations.


def layer_weights(spec: DecoderSpec, item_bytes: int, *, of_experts: bool) -> LayerWeights:
    """Counts the routed experts, or all else. A weight that is not quantized has `item_bytes`."""
    num_copies = spec.moe.num_experts if spec.moe and of_experts else 1
    num_weights = 0
    num_bytes = 0.0
    num_w8a8_weights = 0
    for module in chain(*all_gemms(spec)):
        if (ANY_EXPERT in module.name) != of_experts:
            continue
        format_ = spec.quantization.format_of(module.name) if spec.quantization else None
        size = num_copies * module.input_size * module.output_size
        num_weights += size
        if format_:
            num_bytes += size * format_.bits / 8 + num_copies * _scale_bytes(module, format_)
            num_w8a8_weights += size if format_.activations else 0
        else:
            num_bytes += size * item_bytes
    return LayerWeights(num_weights, num_bytes, num_w8a8_weights)


def _scale_bytes(module: LinearModule, format_: WeightFormat) -> float:
    """The bytes of a module's scales and zero points, as checkpoints store them."""
    num_groups = cdiv(module.input_size, format_.group_size or module.input_size)
    num_scales = num_groups * cdiv(module.output_size, format_.block_rows)
    if format_.code_type in ("mxfp4", "nvfp4"):
        return num_scales
    if format_.code_type in ("fp8", "int8"):
        return 4 * num_scales
    zero_point_bytes = 0 if format_.omits_zero_points else format_.bits / 8
    return (2 + zero_point_bytes) * num_scales


class _AttentionCost(NamedTuple):
    """Layers with the same attention."""

    num_layers: int
    window: int  # 0 is all tokens.
    pair_flops: int  # Of one query and one key, over all heads.
    token_values: int = 0  # Of one token's KV in one layer.


class StepCost:
    """Counts the weights once, each row's KV, and its recurrent state, which is read and written.

    Tokens are taken to choose experts at random.
    """

    def __init__(self, spec: ModelSpec, info: EngineInfo) -> None:
        self._num_ranks = info.ranks
        self._dense_weights = num_dense_weights(spec)
        self._expert_weights = num_expert_weights(spec)
        self._item_bytes = 4 if info.dtype == "float32" else 2
        self._dense_item_bytes: float = self._item_bytes
        self._expert_item_bytes: float = self._item_bytes
        self._expert_share = 0.0  # Of the experts, that one token takes.
        self._head_weights = 0
        self._kv_value_bytes = 0.0  # With the copies that several ranks hold.
        self._state_bytes = 0  # Of one sequence, on all ranks.
        if info.state_bytes:
            num_states = info.max_running_requests + info.max_snapshots
            self._state_bytes = info.state_bytes * info.ranks // num_states
        self._attentions = [_AttentionCost(spec.num_layers, 0, 4 * spec.hidden_size)]
        if isinstance(spec, DecoderSpec):
            self._describe_decoder(spec, info)

    def of(self, plan: Plan, num_tokens: int) -> tuple[int, int]:
        """The bytes and the floating-point operations, for each rank."""
        used_experts = 1 - (1 - self._expert_share) ** num_tokens
        num_bytes = self._dense_weights * self._dense_item_bytes
        num_bytes += self._expert_weights * used_experts * self._expert_item_bytes
        num_bytes += self._head_weights * self._item_bytes
        num_bytes += 2 * self._state_bytes * (len(plan.slots) - plan.num_draft_tokens)
        token_weights = self._dense_weights + self._expert_weights * self._expert_share
        flops = 2 * (num_tokens * token_weights + len(plan.slots) * self._head_weights)
        for attention in self._attentions:
            num_kv_tokens, num_pairs = _attended(plan, attention.window)
            num_values = attention.num_layers * num_kv_tokens * attention.token_values
            num_bytes += num_values * self._kv_value_bytes
            flops += attention.num_layers * num_pairs * attention.pair_flops
        return int(num_bytes / self._num_ranks), int(flops / self._num_ranks)

    def _describe_decoder(self, spec: DecoderSpec, info: EngineInfo) -> None:
        self._head_weights = spec.vocab_size * spec.hidden_size
        if spec.moe:
            self._expert_share = spec.moe.top_k / spec.moe.num_experts
        if spec.quantization:
            self._describe_formats(spec)
        self._attentions = []
        num_values = 0  # In all pools.
        for group in attention_groups(spec):
            attention = group.attention
            pool_tokens = info.group_tokens.get(group.name, info.max_total_tokens)
            num_values += len(group.layers) * pool_tokens * group.token_values
            if num_layers := len(group.layers) + len(group.readers):
                flops = 2 * attention.num_heads * (attention.head_dim + attention.value_dim)
                self._attentions.append(
                    _AttentionCost(num_layers, attention.window, flops, group.token_values)
                )
        self._kv_value_bytes = info.kv_bytes * info.ranks / num_values

    def _describe_formats(self, spec: DecoderSpec) -> None:
        """Finds the mean bytes of a weight, since each module may have its own format."""
        dense = layer_weights(spec, self._item_bytes, of_experts=False)
        self._dense_item_bytes = dense.num_bytes / self._dense_weights
        if spec.moe:
            experts = layer_weights(spec, self._item_bytes, of_experts=True)
            self._expert_item_bytes = experts.num_bytes / self._expert_weights


def _attended(plan: Plan, window: int) -> tuple[int, int]:
    """Returns one layer's number of tokens whose KV is read, and of query-key pairs."""
    first_prefill = plan.num_single_token_rows
    visible = plan.seq_lens[:first_prefill]
    if window:
        visible = [min(seq_len, window) for seq_len in visible]
    num_pairs = num_kv_tokens = sum(visible)
    for row, drafts in plan.draft_tokens.items():  # Drafts share their sequence's KV.
        num_kv_tokens -= sum(visible[row : row + len(drafts)])
    if not window:
        for prefix in plan.prefixes:
            num_draft_rows = sum(len(plan.draft_tokens.get(row, ())) for row in prefix.rows)
            num_kv_tokens -= prefix.length * (len(prefix.rows) - num_draft_rows - 1)
    prefills = zip(plan.query_lens[first_prefill:], plan.seq_lens[first_prefill:], strict=True)
    for query_len, seq_len in prefills:
        reach = window or seq_len
        num_kv_tokens += min(seq_len, reach + query_len - 1)
        num_pairs += _causal_pairs(seq_len, reach) - _causal_pairs(seq_len - query_len, reach)
    return num_kv_tokens, num_pairs


def _causal_pairs(length: int, window: int) -> int:
    num_inside = min(length, window)
    return num_inside * (num_inside + 1) // 2 + (length - num_inside) * window
