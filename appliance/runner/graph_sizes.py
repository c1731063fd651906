"""The sizes of step for which CUDA graphs are captured. Other steps are padded up to them."""

from bisect import bisect_left
from typing import NamedTuple

from appliance.protocol.plan import Plan

_DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 32))
_SMALL_PREFILL_SIZES = (16, 32, 64, 96, *range(128, 384, 64), *range(384, 2048, 128))
_PREFILL_SIZES = (*_SMALL_PREFILL_SIZES, *range(2048, 8193, 256))
_ALWAYS_GRAPHED_TOKENS = 2048


class GraphSizes(NamedTuple):
    """Numbers of tokens, each list ascending."""

    decode: list[int]  # For steps whose rows all have one token.
    prefill: list[int]  # For all others.

    def padding(self, plan: Plan) -> list[int]:
        """The token counts of the rows that fill the plan up to a captured size."""
        num_tokens = plan.num_tokens
        sizes = self.prefill if plan.prefill_pages else self.decode
        at = bisect_left(sizes, num_tokens)
        num_missing = sizes[at] - num_tokens if at < len(sizes) else 0
        return [num_missing] if plan.prefill_pages and num_missing else [1] * num_missing

    def has_graph(self, plan: Plan, num_tokens: int) -> bool:
        """Whether the plan, padded to `num_tokens`, can run from graphs."""
        return num_tokens in self.prefill or (not plan.prefill_pages and num_tokens in self.decode)


def decode_graph_sizes(max_rows: int) -> list[int]:
    return [size for size in _DECODE_SIZES if size < max_rows] + [max_rows]


def prefill_graph_sizes(
    max_tokens: int, active_weight_bytes: int, launch_bound_flops: float
) -> list[int]:
    """Larger steps than these keep the GPU busy for longer than their launches take.

    `active_weight_bytes` are those that one token is multiplied by. A weight takes two FLOPs, so a
    byte takes one. In FP8 it takes two, but at twice the rate.
    """
    launch_bound_tokens = int(launch_bound_flops / active_weight_bytes)
    limit = min(max_tokens, max(launch_bound_tokens, _ALWAYS_GRAPHED_TOKENS))
    return [size for size in _PREFILL_SIZES if size <= limit]
