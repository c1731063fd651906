"""The forward pass over a prepared batch: launched kernel by kernel, or replayed from graphs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.kernels.interface import AttentionGraphKey, Lora
from appliance.layers.context import ForwardBuffers, ForwardContext
from appliance.models.interfaces import CausalLM
from appliance.protocol.plan import Plan
from appliance.runner.embeddings import Given
from appliance.runner.kv_pools import KvCache
from appliance.telemetry.progress import progress

_ROW_BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 32))
_TOKEN_BUCKETS = (
    16,
    32,
    64,
    96,
    *range(128, 384, 64),
    *range(384, 2048, 128),
    *range(2048, 8193, 256),
)
# A step with more matrix work than this keeps an H100 busy for longer than its launches take.
_LAUNCH_BOUND_FLOPS = 12e12
_FREE_ROWS = 128  # So many cost little more than one.
_RECURS = 8  # Then a shape with long rows is recorded whole, at the price of a short stall.
_MOST_LATE = 96  # Of those, and of shapes with shared prefixes. The oldest gives way.
_RECORDING_BYTES = 128 << 20  # What the driver may need for a graph.


def row_buckets(limit: int) -> list[int]:
    return [size for size in _ROW_BUCKETS if size < limit] + [limit]


def token_buckets(limit: int, parameters: int) -> list[int]:
    limit = min(limit, max(int(_LAUNCH_BOUND_FLOPS / (2 * parameters)), 2048))
    return [size for size in _TOKEN_BUCKETS if size <= limit]


class _Shape(NamedTuple):
    tokens: int
    segmented: bool
    adapted: bool = False
    launches: AttentionGraphKey = ()
    kept: int = 0


@dataclass(frozen=True, slots=True)
class _Recording:
    graphs: list[torch.cuda.CUDAGraph]  # Layer i's attention runs between graphs i and i + 1.
    hidden: Tensor


class ForwardPasses:
    """A step replays one graph; one with long rows may replay the graphs between attentions.

    Only the plain shapes are recorded at the start. Those with adapters or shared prefixes are
    recorded when they are first needed, and one with long rows is recorded whole if it recurs.
    """

    def __init__(
        self,
        network: CausalLM,
        cache: KvCache,
        inputs: Tensor | None = None,
        trims: bool = False,
        buffers: ForwardBuffers | None = None,
    ) -> None:
        """Passes begin from `inputs`, if there are any, and otherwise from the batch's ids.

        `trims` says that nothing but a plan's spans and taps reads a prompt's last layer.
        """
        self._trims = trims
        self._buffers = buffers or ForwardBuffers()
        self._inputs = inputs
        self._network = network
        self._cache = cache
        self._recordings: dict[_Shape, _Recording] = {}
        self._sightings: Counter[_Shape] = Counter()
        self._rows: list[int] = []
        self._tokens: list[int] = []

    def padding(self, plan: Plan) -> list[int]:
        """The token counts of the rows that fill the plan up to a recorded size."""
        tokens = sum(plan.counts)
        sizes = self._tokens if plan.prefill_pages else self._rows
        at = bisect_left(sizes, tokens)
        missing = sizes[at] - tokens if at < len(sizes) else 0
        return [missing] if plan.prefill_pages and missing else [1] * missing

    def is_graphed(self, plan: Plan, tokens: int) -> bool:
        return tokens in self._tokens or (not plan.prefill_pages and tokens in self._rows)

    def kept(self, plan: Plan, tokens: int) -> int:
        """If not 0, the last layer ends with the last tokens of so many rows."""
        kept = self._kept(tokens) if plan.prefill_pages and not (plan.spans or plan.taps) else 0
        return kept if len(plan.slots) <= kept else 0

    def run(
        self,
        plan: Plan,
        tokens: int,
        lora: Lora | None,
        given: Given | None,
        heartbeat: Callable[[], None],
        own: Plan | None = None,
    ) -> Tensor:
        """Hidden states of the padded batch, or if they are fewer, of each row's last token.

        They are valid until the next call. `own` has the rows that this rank attends for, if it
        does not for all.
        """
        segmented = bool(plan.prefill_pages) or tokens not in self._rows
        own = own or plan
        launches = self._cache.plan(own, own.short_rows if segmented else tokens)
        whole = _Shape(tokens, False, lora is not None, launches or (), self.kept(plan, tokens))
        shape = whole._replace(segmented=True, launches=()) if segmented else whole
        may_join = bool(
            own is plan and plan.prefill_pages and launches
        )  # All ranks must record alike.
        if may_join and whole in self._recordings:
            shape = whole
        if recording := None if given else self._recordings.get(shape):  # Graphs begin from ids.
            for layer, graph in enumerate(recording.graphs[:-1]):
                graph.replay()
                self._cache.attend(layer)
            recording.graphs[-1].replay()
            if may_join and shape.segmented and self._recurs(whole):
                with torch.cuda.stream(self._stream):
                    self._record(whole, lora)
            return recording.hidden

        def attend(layer: int) -> None:
            heartbeat()  # A step on the CPU can outlast the watchdog.
            self._cache.attend(layer)

        hidden = self._forward(shape, lora, attend, given)
        if self.is_graphed(plan, tokens) and not given:
            with torch.cuda.stream(self._stream):  # Recording runs nothing, and so waits for none.
                self._record(shape, lora)
        return hidden

    def embed(self, tokens: int, lora: Lora | None, given: Given | None) -> Tensor:
        embeddings = self._network.embed(self._cache.batch.ids[:tokens], lora)
        if given:
            embeddings[given.indices] = given.vectors.to(embeddings.dtype)
        return embeddings

    def capture(self, rows: list[int], tokens: list[int]) -> None:
        """Records a pass for each size. The batch must be as it was made: all padding."""
        # Torch deals out the same few streams of each priority in turn. On one that a trainer's
        # thread also had, that thread's work would be recorded.
        self._stream = torch.cuda.Stream(priority=-1)
        self._capture(rows, tokens)
        self._rows, self._tokens = rows, tokens

    def forget(self) -> None:
        """Frees the graphs, whose addresses are about to change."""
        self._recordings.clear()
        self._sightings.clear()

    def restart(self) -> None:
        """After `forget`. The largest are recorded now, and the others when they are needed."""
        if self._rows or self._tokens:
            for batch, _ in self._cache.layer_caches:  # All padding again.
                batch.ends.zero_()
                batch.locations.zero_()
            self._capture(self._rows[-1:], self._tokens[-1:])

    def _kept(self, tokens: int) -> int:
        """It depends on the size alone, so that graphs are few."""
        if not self._trims:
            return 0
        kept = min(max(tokens // 16, _FREE_ROWS), len(self._cache.batch.last))
        return kept if tokens > 2 * kept else 0

    def _recurs(self, shape: _Shape) -> bool:
        self._sightings[shape] += 1
        return self._sightings[shape] == _RECURS

    def _capture(self, rows: list[int], tokens: list[int]) -> None:
        shapes = [_Shape(size, False) for size in rows]
        shapes += [_Shape(size, True, kept=self._kept(size)) for size in tokens]
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # Largest first, so that the others fit in the memory that it took.
            for shape in progress(sorted(shapes, reverse=True), "Capturing CUDA graphs"):
                self._cache.plan(Plan(), 0 if shape.segmented else shape.tokens)
                self._forward(shape, None, self._cache.attend)
                self._record(shape, None)
        torch.cuda.synchronize()

    def _record(self, shape: _Shape, lora: Lora | None) -> None:
        """The pass must have run before: kernels compile and load then, which no capture allows."""
        if torch.cuda.mem_get_info()[0] < _RECORDING_BYTES:
            torch.cuda.empty_cache()  # The driver cannot take what torch keeps in reserve.
        graphs: list[torch.cuda.CUDAGraph] = []

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            # Other threads may pin memory meanwhile.
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def cut(_layer: int) -> None:
            graphs[-1].capture_end()
            begin()

        begin()
        hidden = self._forward(shape, lora, cut if shape.segmented else self._cache.attend)
        graphs[-1].capture_end()
        self._recordings[shape] = _Recording(graphs, hidden)
        for late in [shape for shape in self._recordings if shape.launches][:-_MOST_LATE]:
            del self._recordings[late], self._sightings[late]

    def _forward(
        self,
        shape: _Shape,
        lora: Lora | None,
        attend: Callable[[int], None],
        given: Given | None = None,
    ) -> Tensor:
        tokens, cache = shape.tokens, self._cache
        inputs = self.embed(tokens, lora, given) if self._inputs is None else self._inputs[:tokens]
        # Past the rows, `last` is stale.
        kept = cache.batch.last[: shape.kept].clamp(0, tokens - 1) if shape.kept else None
        context = ForwardContext(
            layer_caches=cache.layer_caches,
            attend=attend,
            lora=lora,
            last_token_indices=kept,
            buffers=self._buffers,
        )
        return self._network.forward(inputs, context)
