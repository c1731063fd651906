"""CUDA graphs: captures forward passes, and replays them."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.kernels.interface import AttentionGraphKey, Lora
from appliance.protocol.graphs import GraphChoice, GraphShape
from appliance.protocol.plan import Plan
from appliance.runner.embeddings import InputEmbeddings
from appliance.runner.forward_pass import ForwardPass
from appliance.runner.graph_sizes import GraphSizes
from appliance.telemetry.progress import progress

_USES_BEFORE_FULL_GRAPH = 8  # Capturing one costs a short stall.
_MAX_KEYED_GRAPHS = 96  # Of those with an attention key. The oldest gives way.
_CAPTURE_BYTES = 128 << 20  # What the driver may need for a graph.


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

    NCCL needs all ranks to capture a collective together, and to replay the same capture. So only
    rank 0 calls `choose`, and the other ranks `follow` its choice. Then all `launch` it.
    """

    def __init__(self, forward_pass: ForwardPass, *, ranks_attend_alike: bool = True) -> None:
        """Unless `ranks_attend_alike`, no full graph holds a prefill's attention."""
        self._ranks_attend_alike = ranks_attend_alike
        self.sizes = GraphSizes(decode=[], prefill=[])  # With none, as on the CPU, it only runs.
        self._forward_pass = forward_pass
        self._kv = forward_pass.kv
        self._captures: dict[GraphShape, _Capture] = {}
        self._num_uses: Counter[GraphShape] = Counter()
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
    ) -> Tensor:
        """Chooses and launches a step that runs on this rank alone."""
        choice = self.choose(
            plan, num_tokens, has_lora=lora is not None, has_input_embeds=bool(input_embeds)
        )
        return self.launch(choice, lora, input_embeds=input_embeds, heartbeat=heartbeat)

    def choose(
        self,
        plan: Plan,
        num_tokens: int,
        *,
        has_lora: bool,
        has_input_embeds: bool = False,
        local_plan: Plan | None = None,
    ) -> GraphChoice:
        """Plans a step's attention, and names the graphs that it replays, captures and evicts.

        With DP attention, `local_plan` has this rank's rows.
        """
        is_piecewise, attention_key = self._plan(plan, num_tokens, local_plan)
        full = GraphShape(
            num_tokens=num_tokens,
            is_piecewise=False,
            has_lora=has_lora,
            attention_key=attention_key or (),
            num_kept_rows=self._forward_pass.num_kept_rows(plan, num_tokens),
        )
        can_use_full_graph = bool(plan.prefill_pages and attention_key and self._ranks_attend_alike)
        shape = full
        if is_piecewise and not (can_use_full_graph and full in self._captures):
            shape = full._replace(is_piecewise=True, attention_key=())

        if has_input_embeds:  # Graphs begin from token ids.
            return GraphChoice(shape, replays=False)
        if shape not in self._captures:
            choice = GraphChoice(shape, replays=False)
            has_graph = self.sizes.has_graph(plan, num_tokens)
            return self._with_capture(choice, shape) if has_graph else choice
        choice = GraphChoice(shape, replays=True)
        if can_use_full_graph and shape.is_piecewise:
            self._num_uses[full] += 1
            if self._num_uses[full] == _USES_BEFORE_FULL_GRAPH:
                return self._with_capture(choice, full)
        return choice

    def follow(self, choice: GraphChoice, plan: Plan, local_plan: Plan | None = None) -> None:
        """Plans a step's attention on a worker rank, and checks that it suits rank 0's choice."""
        _, attention_key = self._plan(plan, choice.shape.num_tokens, local_plan)
        for shape in (choice.shape if choice.replays else None, choice.captures):
            if shape and not shape.is_piecewise and shape.attention_key != (attention_key or ()):
                raise RuntimeError(
                    f"rank 0 named {shape}, but this rank's attention has the key {attention_key}"
                )

    def launch(
        self,
        choice: GraphChoice,
        lora: Lora | None,
        *,
        input_embeds: InputEmbeddings | None = None,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Returns the hidden states of the padded batch, or of each row's last token.

        They are valid until the next call.
        """
        shape = choice.shape
        if choice.replays:
            hidden = self._replay(shape)
        else:

            def attend(layer: int) -> None:
                heartbeat()  # A step on the CPU can outlast the watchdog.
                self._kv.attend(layer)

            hidden = self._forward_pass.run(
                shape.num_tokens,
                shape.num_kept_rows,
                lora=lora,
                attend=attend,
                input_embeds=input_embeds,
            )
        if choice.captures:
            with torch.cuda.stream(self._stream):  # Capturing runs nothing, and so waits for none.
                self._capture(choice.captures, lora)
        if choice.evicts:
            del self._captures[choice.evicts], self._num_uses[choice.evicts]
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

    def _plan(
        self, plan: Plan, num_tokens: int, local_plan: Plan | None
    ) -> tuple[bool, AttentionGraphKey | None]:
        """Returns whether the step is one for the piecewise graphs, and its attention's key."""
        attended = local_plan or plan
        is_piecewise = bool(plan.prefill_pages) or num_tokens not in self.sizes.decode
        num_decode_rows = attended.num_single_token_rows if is_piecewise else num_tokens
        attention_key = self._forward_pass.plan(attended, num_decode_rows, is_mixed=is_piecewise)
        return is_piecewise, attention_key

    def _with_capture(self, choice: GraphChoice, shape: GraphShape) -> GraphChoice:
        keyed = [each for each in (*self._captures, shape) if each.attention_key]
        oldest = keyed[0] if len(keyed) > _MAX_KEYED_GRAPHS else None
        return choice._replace(captures=shape, evicts=oldest)

    def _replay(self, shape: GraphShape) -> Tensor:
        capture = self._captures[shape]
        for graph, layer in zip(capture.graphs, capture.layers, strict=False):
            graph.replay()
            self._kv.attend(layer)
        capture.graphs[-1].replay()
        return capture.hidden

    def _capture_sizes(self, sizes: GraphSizes) -> None:
        shapes = [GraphShape(size, is_piecewise=False) for size in sizes.decode]
        for size in sizes.prefill:
            num_kept_rows = self._forward_pass.num_kept_rows_of_size(size)
            shapes.append(GraphShape(size, is_piecewise=True, num_kept_rows=num_kept_rows))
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

    def _capture(self, shape: GraphShape, lora: Lora | None) -> None:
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
