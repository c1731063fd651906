"""The runner of an encoder."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from appliance.config.model import PoolingMode
from appliance.kernels.download import Fence, download
from appliance.kernels.upload import upload
from appliance.models.encoder import Encoder
from appliance.protocol.plan import AdapterLoad, Plan
from appliance.runner.grammar_masks import GrammarMasks
from appliance.runner.pooling import pool
from appliance.runner.steps import ForwardOutput, PendingStep, StepDetails


class EncoderRunner:
    """A `Runner` whose steps take whole prompts, with no KV, adapters, graphs or sampling."""

    def __init__(self, encoder: Encoder, pooling: PoolingMode, device: torch.device) -> None:
        # A pool of no layers, so that weight updates are staged in host memory.
        self.kv_pool = torch.empty(0, 1, 1, 1, 1, 1, device=device)
        self.scratch: list[Tensor] = []
        self._encoder = encoder
        self._pooling = pooling
        self._device = device

    def load_adapters(self, loads: list[AdapterLoad]) -> None:
        assert not loads

    def forward(self, plan: Plan, heartbeat: Callable[[], None]) -> Callable[[], ForwardOutput]:
        requests = {admission.slot: admission.request for admission in plan.admissions}
        columns = []
        for slot in plan.slots:
            request = requests[slot]
            positions = np.arange(len(request.prompt))
            token_types = positions >= request.second_segment
            columns.append(np.array([request.prompt, positions, token_types]))
        inputs = upload(np.concatenate(columns, axis=1), self._device)
        heartbeat()
        vectors = download(self._encode(inputs, plan.query_lens).float())
        details = StepDetails(hidden_states=dict(enumerate(vectors)))
        return lambda: ForwardOutput(plan=plan, logits=vectors, details=details)

    def new_grammar_masks(self, rows: list[int]) -> GrammarMasks:
        raise AssertionError("an encoder's requests have no grammar")

    def sample(self, output: ForwardOutput, masks: GrammarMasks | None) -> PendingStep:
        tokens = torch.zeros(len(output.plan.slots), dtype=torch.int32)  # No request wants any.
        return PendingStep(fence=Fence(self._device), tokens=tokens, details=output.details)

    def free_graphs(self) -> None:
        """An encoder has none."""

    def recapture_graphs(self) -> None:
        """An encoder has none."""

    def _encode(self, inputs: Tensor, lengths: list[int]) -> Tensor:
        """An embedding, or the classifier's scores, for each prompt."""
        encoder = self._encoder
        if self._pooling == "cls":
            pooled = encoder.forward(inputs, lengths, first_tokens_only=True)
        else:
            hidden = encoder.forward(inputs, lengths, first_tokens_only=False)
            pooled = torch.stack([pool(states, self._pooling) for states in hidden.split(lengths)])
        return encoder.classify(pooled) if encoder.spec.num_labels else pooled
