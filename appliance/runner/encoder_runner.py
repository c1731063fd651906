"""The runner of an encoder."""

from collections.abc import Callable
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from appliance.config.model import PoolingMode
from appliance.kernels.download import Fence, download
from appliance.kernels.upload import upload
from appliance.models.encoders.base import Encoder, PackedPrompts
from appliance.protocol.plan import AdapterLoad, Plan
from appliance.protocol.request import Request
from appliance.runner.encoder_graphs import EncoderGraphs
from appliance.runner.grammar_masks import GrammarMasks
from appliance.runner.graph_sizes import GraphSizes
from appliance.runner.pooling import pool_prompts
from appliance.runner.steps import ForwardOutput, PendingStep, StepDetails


class EncoderRunner:
    """A `Runner` whose steps take whole prompts, with no KV, adapters or sampling."""

    def __init__(self, encoder: Encoder, pooling: PoolingMode, device: torch.device) -> None:
        # A pool of no layers, so that weight updates are staged in host memory.
        self.kv_pool = torch.empty(0, 1, 1, 1, 1, 1, device=device)
        self.scratch: list[Tensor] = []
        self._encoder = encoder
        self._pooling = pooling
        self._device = device
        self._graphs: EncoderGraphs | None = None

    def load_adapters(self, loads: list[AdapterLoad]) -> None:
        assert not loads

    def encode_media(self, num_tokens: int) -> None:
        raise AssertionError("an encoder's requests have no media")

    def forward(self, plan: Plan, heartbeat: Callable[[], None]) -> Callable[[], ForwardOutput]:
        requests = {admission.slot: admission.request for admission in plan.admissions}
        inputs = _pack([requests[slot] for slot in plan.slots])
        graphs = (
            self._graphs if self._graphs and plan.num_tokens <= self._graphs.max_tokens else None
        )
        heartbeat()
        pooled = self._encode(inputs, plan.query_lens, graphs)
        for function in self._encoder.after_pooling:
            pooled = function(pooled)
        vectors = download(pooled.float())
        details = StepDetails(hidden_states=dict(enumerate(vectors)))
        return lambda: ForwardOutput(
            plan=plan, logits=vectors, details=details, is_graphed=bool(graphs)
        )

    def new_grammar_masks(self, rows: list[int]) -> GrammarMasks:
        raise AssertionError("an encoder's requests have no grammar")

    def sample(self, output: ForwardOutput, masks: GrammarMasks | None) -> PendingStep:
        tokens = torch.zeros(len(output.plan.slots), dtype=torch.int32)  # No request wants any.
        return PendingStep(
            fence=Fence(self._device),
            tokens=tokens,
            details=output.details,
            is_graphed=output.is_graphed,
        )

    def capture_graphs(self, sizes: GraphSizes) -> None:
        if sizes.prefill:
            self._graphs = EncoderGraphs(self._encoder, sizes.prefill, self._device)
            self._graphs.capture()

    def free_graphs(self) -> None:
        if self._graphs:
            self._graphs.free()

    def resize_pools(self, num_pages: list[int]) -> None:
        raise AssertionError("an encoder has no pools")

    def recapture_graphs(self) -> None:
        if self._graphs:
            self._graphs.capture()

    def _encode(
        self, inputs: NDArray[np.int32], lengths: list[int], graphs: EncoderGraphs | None
    ) -> Tensor:
        """Returns each prompt's pooled vector."""
        offsets = upload([0, *accumulate(lengths)], self._device)
        kept = {"cls": offsets[:-1], "lasttoken": offsets[1:] - 1}.get(self._pooling)
        if graphs:
            hidden = graphs.run(inputs)
            hidden = hidden if kept is None else hidden[kept]
        else:
            hidden = self._encoder.forward(PackedPrompts(*upload(inputs, self._device)), kept)
        return hidden if kept is not None else pool_prompts(hidden, offsets, self._pooling)


def _pack(requests: list[Request]) -> NDArray[np.int32]:
    """Returns the rows of `PackedPrompts`."""
    lengths = np.array([len(request.prompt) for request in requests])
    ends = lengths.cumsum().repeat(lengths)
    starts = ends - lengths.repeat(lengths)
    ids = np.fromiter(chain.from_iterable(request.prompt for request in requests), np.int32)
    positions = np.arange(len(ids)) - starts
    token_types = positions >= np.repeat([request.second_segment for request in requests], lengths)
    return np.array([ids, positions, token_types, starts, ends], np.int32)
