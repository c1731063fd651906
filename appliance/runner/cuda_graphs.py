"""CUDA graphs: captures forward passes, and replays them."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.kernels.interface import AttentionGraphKey, Lora
from appliance.protocol.plan import Plan
from appliance.runner.embeddings import InputEmbeddings
from appliance.runner.forward_pass import ForwardPass
from appliance.runner.graph_sizes import GraphSizes
from appliance.telemetry.progress import progress

_USES_BEFORE_FULL_GRAPH = 8  # Capturing one costs a short stall.
_MAX_KEYED_GRAPHS = 96  # Of those with an attention key. The oldest gives way.
_CAPTURE_BYTES = 128 << 20  # What the driver may need for a graph.


class _Shape(NamedTuple):
    """All that two steps must have in common to replay the same graphs."""

    num_tokens: int
    is_piecewise: bool  # Attention runs outside the graphs.
    has_lora: bool = False
    attention_key: AttentionGraphKey = ()
    num_kept_rows: int = 0


class _Capture(NamedTuple):
    """A recorded forward pass."""

    graphs: list[torch.cuda.CUDAGraph]
    layers: list[int]  # If piecewise, the one that attends after each graph but the last.
    hidden: Tensor


class GraphRunner:
    """Runs a forward pass from graphs if its shape has any, and otherwise kernel by kernel.

    A decode step replays one full graph. A step with prefills replays the piecewise graphs between
    attentions, and gets a full one if its shape recurs. Only the plain shapes are captured at the
    start. Those with adapters or shared prefixes are captured when they are first needed.
    """

    def __init__(self, forward_pass: ForwardPass) -> None:
        self.sizes = GraphSizes(decode=[], prefill=[])  # With none, as on the CPU, it only runs.
        self._forward_pass = forward_pass
        self._kv = forward_pass.kv
        self._captures: dict[_Shape, _Capture] = {}
        self._num_uses: Counter[_Shape] = Counter()
        self._stream: torch.cuda.Stream | None = None
        self._memory_pool: torch.cuda._POOL_HANDLE | None = None

    def run(
        self,
        plan: Plan,
        num_tokens: int,
        *,
        lora: Lora | None = None,
        input_embeds: InputEmbeddings | None = None,
        heartbeat: Callable[[], None] = lambda: None,
        local_plan: Plan | None = None,
    ) -> Tensor:
        """Returns the hidden states of the padded batch, or of each row's last token.

        They are valid until the next call. With DP attention, `local_plan` has this rank's rows.
        """
        attended = local_plan or plan
        is_piecewise = bool(plan.prefill_pages) or num_tokens not in self.sizes.decode
        num_decode_rows = attended.num_single_token_rows if is_piecewise else num_tokens
        attention_key = self._forward_pass.plan(attended, num_decode_rows, is_mixed=is_piecewise)
        full = _Shape(
            num_tokens=num_tokens,
            is_piecewise=False,
            has_lora=lora is not None,
            attention_key=attention_key or (),
            num_kept_rows=self._forward_pass.num_kept_rows(plan, num_tokens),
        )
        # All ranks must capture alike, which with DP attention they could not.
        can_use_full_graph = bool(not local_plan and plan.prefill_pages and attention_key)
        shape = full
        if is_piecewise and not (can_use_full_graph and full in self._captures):
            shape = full._replace(is_piecewise=True, attention_key=())

        # Graphs begin from token ids.
        capture = None if input_embeds else self._captures.get(shape)
        if capture:
            self._replay(capture)
            if can_use_full_graph and shape.is_piecewise:
                self._count_use(full, lora)
            return capture.hidden

        def attend(layer: int) -> None:
            heartbeat()  # A step on the CPU can outlast the watchdog.
            self._kv.attend(layer)

        hidden = self._forward_pass.run(
            num_tokens, shape.num_kept_rows, lora=lora, attend=attend, input_embeds=input_embeds
        )
        if self.sizes.has_graph(plan, num_tokens) and not input_embeds:
            with torch.cuda.stream(self._stream):  # Capturing runs nothing, and so waits for none.
                self._capture(shape, lora)
        return hidden

    def capture_all(self, sizes: GraphSizes) -> None:
        """Captures a pass for each size. The batch must be as it was made: all padding."""
        # Torch deals out the same few streams of each priority in turn. On one that a trainer's
        # thread also had, that thread's work would be captured.
        self._stream = torch.cuda.Stream(priority=-1)
        self._capture_sizes(sizes)
        self.sizes = sizes

    def free(self) -> None:
        """Frees the graphs, whose addresses are about to change."""
        self._captures.clear()
        self._num_uses.clear()

    def recapture(self) -> None:
        """Follows `free`. The largest are captured now, and the others when they are needed."""
        if not (self.sizes.decode or self.sizes.prefill):
            return
        self._kv.clear_batch()
        self._capture_sizes(GraphSizes(self.sizes.decode[-1:], self.sizes.prefill[-1:]))

    def _replay(self, capture: _Capture) -> None:
        for graph, layer in zip(capture.graphs, capture.layers, strict=False):
            graph.replay()
            self._kv.attend(layer)
        capture.graphs[-1].replay()

    def _count_use(self, full: _Shape, lora: Lora | None) -> None:
        """Captures a full graph for a shape that keeps running piecewise."""
        self._num_uses[full] += 1
        if self._num_uses[full] == _USES_BEFORE_FULL_GRAPH:
            with torch.cuda.stream(self._stream):
                self._capture(full, lora)

    def _capture_sizes(self, sizes: GraphSizes) -> None:
        shapes = [_Shape(size, is_piecewise=False) for size in sizes.decode]
        for size in sizes.prefill:
            num_kept_rows = self._forward_pass.num_kept_rows_of_size(size)
            shapes.append(_Shape(size, is_piecewise=True, num_kept_rows=num_kept_rows))
        self._memory_pool = torch.cuda.graph_pool_handle()
        largest = {shape.is_piecewise: shape for shape in sorted(shapes)}
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()
            # Largest first, so that the others fit in the memory that it took.
            for shape in progress(sorted(shapes, reverse=True), "Capturing CUDA graphs"):
                num_decode_rows = 0 if shape.is_piecewise else shape.num_tokens
                self._forward_pass.plan(Plan(), num_decode_rows, is_mixed=shape.is_piecewise)
                if shape in largest.values():
                    self._forward_pass.run(
                        shape.num_tokens, shape.num_kept_rows, lora=None, attend=self._kv.attend
                    )
                self._capture(shape, None)
        torch.cuda.synchronize()

    def _capture(self, shape: _Shape, lora: Lora | None) -> None:
        """Kernels may compile and load meanwhile, but nothing may be set up that outlives a pass.

        So cuBLAS must have its handle, and a pass at least as large must have run.
        """
        if torch.cuda.mem_get_info()[0] < _CAPTURE_BYTES:
            torch.cuda.empty_cache()  # The driver cannot take what torch keeps in reserve.
        graphs: list[torch.cuda.CUDAGraph] = []
        layers: list[int] = []

        def begin_graph() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            # Other threads may pin memory meanwhile.
            graphs[-1].capture_begin(self._memory_pool, capture_error_mode="thread_local")

        def cut_at_attention(layer: int) -> None:
            layers.append(layer)
            graphs[-1].capture_end()
            begin_graph()

        begin_graph()
        attend = cut_at_attention if shape.is_piecewise else self._kv.attend
        hidden = self._forward_pass.run(
            shape.num_tokens, shape.num_kept_rows, lora=lora, attend=attend
        )
        graphs[-1].capture_end()
        self._captures[shape] = _Capture(graphs, layers, hidden)

        keyed = [each for each in self._captures if each.attention_key]
        for oldest in keyed[:-_MAX_KEYED_GRAPHS]:
            del self._captures[oldest], self._num_uses[oldest]
