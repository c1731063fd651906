"""Passes a step's tensors from rank 0 to the others, along the pipeline stages, and back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from appliance.distributed.communicator import Communicator
from appliance.kernels.buffers import PagedBatch
from appliance.kernels.interface import as_bytes


class PipelineLink:
    """One rank's input and output of a step: its batch and its hidden states, in one message."""

    def __init__(
        self,
        communicator: Communicator,
        by_group: Sequence[PagedBatch],
        *,
        inputs: Tensor,
        token_inputs: Sequence[Tensor],
        layer_outputs: Sequence[Tensor],
    ) -> None:
        """Rank 0 fills `token_inputs`, and each stage adds its layers' part to `layer_outputs`.

        Both go by token, like `inputs`.
        """
        batch = by_group[0].batch
        self.inputs = inputs  # The hidden states from which this rank's layers begin.
        self._communicator = communicator
        self._by_row = [batch.slots, batch.ends, batch.last]
        self._by_token = [batch.ids, batch.positions]
        self._by_token += [group.batch.locations for group in by_group]
        self._token_inputs = token_inputs
        if communicator.parallel.pp_size > 1:
            self._by_token += layer_outputs

    def broadcast(self, num_rows: int, num_tokens: int) -> None:
        """Sends rank 0's batch and inputs to the other ranks of its stage."""
        if self._communicator.parallel.tp_size > 1:
            self._communicator.broadcast(torch.cat(self._parts(num_rows, num_tokens, self.inputs)))

    def receive(self, num_rows: int, num_tokens: int) -> None:
        """Fills a worker rank's batch and inputs, from rank 0 or from the previous stage."""
        communicator = self._communicator
        receive = communicator.receive if communicator.parallel.pp_rank else communicator.broadcast
        self._fill(self._parts(num_rows, num_tokens, self.inputs), receive)

    def send_on(self, num_rows: int, num_tokens: int, hidden: Tensor) -> Callable[[], Tensor]:
        """Sends the step to the next stage.

        On rank 0, the returned function waits for the final hidden states, and puts this step's
        batch back.
        """
        if self._communicator.parallel.pp_size == 1:
            return lambda: hidden
        self._communicator.send(torch.cat(self._parts(num_rows, num_tokens, hidden)))

        def finish() -> Tensor:
            parts = self._parts(num_rows, num_tokens, self.inputs)
            # Its token inputs are dropped. Those who fill them count on what they wrote last.
            first_input = len(parts) - len(self._token_inputs)
            parts[first_input:] = map(torch.empty_like, parts[first_input:])
            self._fill(parts, self._communicator.receive)
            return self.inputs[:num_tokens]

        return finish

    def _parts(self, num_rows: int, num_tokens: int, hidden: Tensor) -> list[Tensor]:
        """Views of the message's parts, as bytes."""
        parts = [tensor[:num_rows] for tensor in self._by_row]
        parts += [tensor[:num_tokens] for tensor in (*self._by_token, hidden, *self._token_inputs)]
        return [as_bytes(part) for part in parts]

    def _fill(self, parts: list[Tensor], receive: Callable[[Tensor], None]) -> None:
        sizes = [len(part) for part in parts]
        message = parts[0].new_empty(sum(sizes))
        receive(message)
        for part, piece in zip(parts, message.split_with_sizes(sizes), strict=True):
            part.copy_(piece)
