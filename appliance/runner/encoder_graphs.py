"""CUDA graphs of an encoder's forward pass, one for each size of step."""

from bisect import bisect_left

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from appliance.kernels.buffers import zeros
from appliance.kernels.upload import upload
from appliance.models.encoders.base import Encoder, PackedPrompts
from appliance.telemetry.progress import progress


class EncoderGraphs:
    """Pads a step up to a captured size, with prompts of one token each."""

    def __init__(self, encoder: Encoder, sizes: list[int], device: torch.device) -> None:
        """`sizes` are numbers of tokens, ascending."""
        self.max_tokens = sizes[-1]
        self._encoder = encoder
        self._sizes = sizes
        self._inputs = zeros((len(PackedPrompts._fields), self.max_tokens), torch.int32, device)
        # All graphs write here, so that each may reuse all the memory of the others.
        self._hidden: Tensor | None = None
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, inputs: NDArray[np.int32]) -> Tensor:
        """Takes the rows of `PackedPrompts`. The hidden states are valid until the next call."""
        assert self._hidden is not None
        size = self._sizes[bisect_left(self._sizes, inputs.shape[1])]
        self._fill(inputs, size)
        self._graphs[size].replay()
        return self._hidden[: inputs.shape[1]]

    def capture(self) -> None:
        self._fill(np.empty((len(self._inputs), 0), np.int32), self.max_tokens)
        self._hidden = self._encoder.forward(PackedPrompts(*self._inputs))
        memory_pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            for size in progress(self._sizes[::-1], "Capturing CUDA graphs"):
                prompts = PackedPrompts(*self._inputs[:, :size])
                self._encoder.forward(prompts)  # Kernels load now, which no capture allows.
                graph = self._graphs[size] = torch.cuda.CUDAGraph()
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                self._hidden[:size] = self._encoder.forward(prompts)
                graph.capture_end()
        torch.cuda.synchronize()

    def free(self) -> None:
        self._graphs.clear()
        self._hidden = None

    def _fill(self, inputs: NDArray[np.int32], size: int) -> None:
        starts = np.arange(inputs.shape[1], size)
        padding = np.vstack([np.zeros((3, len(starts)), np.int32), starts, starts + 1])
        self._inputs[:, :size] = upload(np.hstack([inputs, padding]), self._inputs.device)
