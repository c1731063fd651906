"""Passes a step's tensors from rank 0 to the others, along the stages, and back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from appliance.distributed.communicator import Communicator
from appliance.kernels.interface import as_bytes
from appliance.runner.kv_pools import Paging


class Relay:
    def __init__(
        self,
        communicator: Communicator,
        pagings: Sequence[Paging],
        inputs: Tensor,
        mrope_deltas: Tensor | None,
        traces: Sequence[Tensor],
    ) -> None:
        """Each stage adds its layers' part to `traces`, which are by token like `inputs`."""
        batch = pagings[0].batch
        self.inputs = inputs
        self._communicator = communicator
        self._by_row = [batch.slots, batch.ends, batch.last]
        self._by_token = [batch.ids, batch.positions, *(p.batch.locations for p in pagings)]
        self._by_token += [] if mrope_deltas is None else mrope_deltas.unbind()
        self._traces = [*traces] if communicator.parallel.pp_size > 1 else []

    def take(self, rows: int, tokens: int) -> None:
        """Before the rank's layers. Rank 0 has filled the batch and the inputs."""
        parts, parallel = self._parts(rows, tokens, self.inputs), self._communicator.parallel
        if parallel.pp_rank:
            self._fill(parts, self._communicator.receive)
        elif parallel.rank:
            self._fill(parts, self._communicator.broadcast)
        elif parallel.tp_size > 1:
            self._communicator.broadcast(torch.cat(parts))

    def pass_on(self, rows: int, tokens: int, states: Tensor) -> Callable[[], Tensor]:
        """On rank 0, the result gives the final states, and puts this step's batch back."""
        if self._communicator.parallel.pp_size == 1:
            return lambda: states
        self._communicator.send(torch.cat(self._parts(rows, tokens, states)))

        def finish() -> Tensor:
            self._fill(self._parts(rows, tokens, self.inputs), self._communicator.receive)
            return self.inputs[:tokens]

        return finish

    def _parts(self, rows: int, tokens: int, states: Tensor) -> list[Tensor]:
        by_token = [part[:tokens] for part in (*self._by_token, *self._traces, states)]
        return [*map(as_bytes, [part[:rows] for part in self._by_row] + by_token)]

    def _fill(self, parts: list[Tensor], receive: Callable[[Tensor], None]) -> None:
        sizes = [*map(len, parts)]
        receive(data := parts[0].new_empty(sum(sizes)))
        for part, piece in zip(parts, data.split_with_sizes(sizes), strict=True):
            part.copy_(piece)
