"""The forward pass over a prepared batch: launched kernel by kernel, or replayed from graphs."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from appliance.kernels.interface import Attention, Batch
from appliance.models.decoder import Decoder
from appliance.protocol.plan import Plan
from appliance.telemetry.progress import progress

_ROW_BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 32))
_TOKEN_BUCKETS = (
    16,
    32,
    64,
    96,
    *range(128, 512, 64),
    *range(512, 2048, 128),
    *range(2048, 8193, 256),
)
# A step with more matrix work than this keeps an H100 busy for longer than its launches take.
_LAUNCH_BOUND_FLOPS = 12e12


def row_buckets(limit: int) -> list[int]:
    return [size for size in _ROW_BUCKETS if size < limit] + [limit]


def token_buckets(limit: int, parameters: int) -> list[int]:
    limit = min(limit, max(int(_LAUNCH_BOUND_FLOPS / (2 * parameters)), 2048))
    return [size for size in _TOKEN_BUCKETS if size <= limit]


@dataclass(frozen=True, slots=True)
class _Recording:
    graphs: list[torch.cuda.CUDAGraph]  # Layer i's attention runs between graphs i and i + 1.
    hidden: Tensor


class ForwardPasses:
    """A step of short rows replays one graph; one with long rows, the graphs between attentions."""

    def __init__(self, decoder: Decoder, attention: Attention, batch: Batch, kv: Tensor) -> None:
        self._decoder = decoder
        self._attention = attention
        self._batch = batch
        self._kv = kv
        self._whole: dict[int, _Recording] = {}
        self._segmented: dict[int, _Recording] = {}
        self._rows: list[int] = []
        self._tokens: list[int] = []

    def padding(self, plan: Plan) -> list[int]:
        """The token counts of the rows that fill the plan up to a recorded size."""
        tokens = sum(plan.counts)
        sizes = self._tokens if plan.long_pages else self._rows
        at = bisect_left(sizes, tokens)
        missing = sizes[at] - tokens if at < len(sizes) else 0
        return [missing] if plan.long_pages and missing else [1] * missing

    def is_graphed(self, plan: Plan, tokens: int) -> bool:
        return tokens in self._segmented or (not plan.long_pages and tokens in self._whole)

    def run(self, plan: Plan, tokens: int, pulse: Callable[[], None]) -> Tensor:
        """Hidden states of the padded batch. They are valid until the next call."""
        if not plan.long_pages and (recording := self._whole.get(tokens)):
            recording.graphs[0].replay()
            return recording.hidden
        short = plan.short_rows
        self._attention.plan(short, plan.counts[short:], plan.ends[short:], plan.long_pages)
        if recording := self._segmented.get(tokens):
            for layer, graph in enumerate(recording.graphs[:-1]):
                graph.replay()
                self._attend(layer)
            recording.graphs[-1].replay()
            return recording.hidden

        def attend(layer: int) -> None:
            pulse()  # A step on the CPU can outlast the watchdog.
            self._attend(layer)

        return self._forward(tokens, attend)

    def capture(self, rows: list[int], tokens: list[int]) -> None:
        """Records a pass for each size. The batch must be as it was made: all padding."""
        jobs = [(size, False) for size in rows] + [(size, True) for size in tokens]
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # Largest first, so that the others fit in the memory that it took.
            for size, segmented in progress(sorted(jobs, reverse=True), "Capturing CUDA graphs"):
                recordings = self._segmented if segmented else self._whole
                recordings[size] = self._record(size, segmented, pool)
        torch.cuda.synchronize()
        self._rows, self._tokens = rows, tokens

    def _record(self, size: int, segmented: bool, pool: "torch.cuda._POOL_HANDLE") -> _Recording:
        graphs: list[torch.cuda.CUDAGraph] = []

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pool)

        def cut(_layer: int) -> None:
            graphs[-1].capture_end()
            begin()

        self._attention.plan(0 if segmented else size, [], [], [])
        self._forward(size, self._attend)  # Kernels compile and load here, outside the capture.
        begin()
        hidden = self._forward(size, cut if segmented else self._attend)
        graphs[-1].capture_end()
        return _Recording(graphs, hidden)

    def _forward(self, tokens: int, attend: Callable[[int], None]) -> Tensor:
        embeddings = self._decoder.embed(self._batch.ids[:tokens])
        return self._decoder.forward(embeddings, self._batch, self._kv, attend)

    def _attend(self, layer: int) -> None:
        self._attention.run(self._kv[layer])
