"""M-RoPE, in which rotary positions follow an image's rows and columns, and a video's time."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from appliance.kernels.upload import upload
from appliance.protocol.plan import Plan


class MRopeDeltas:
    """Fills `ForwardBuffers.mrope_deltas`, which the model adds to each pass's positions."""

    def __init__(self, buffer: Tensor, index_block_size: int) -> None:
        self._buffer = buffer
        self._block_size = index_block_size
        self._by_slot: dict[int, NDArray[np.int32]] = {}
        self._is_zero = True

    def fill(self, plan: Plan) -> None:
        for admission in plan.admissions:
            self._by_slot.pop(admission.slot, None)
            if data := admission.request.mrope_deltas:
                self._by_slot[admission.slot] = np.frombuffer(data, np.int32).reshape(3, -1)
        if self._by_slot.keys().isdisjoint(plan.slots):
            if not self._is_zero:
                self._buffer.zero_()
            self._is_zero = True
            return
        deltas = np.zeros((len(self._buffer), plan.num_tokens), np.int32)
        start = 0
        for slot, query_len, end in zip(plan.slots, plan.query_lens, plan.seq_lens, strict=True):
            if slot in self._by_slot:
                positions = np.arange(end - query_len, end)
                deltas[:, start : start + query_len] = self._deltas_at(slot, positions)
            start += query_len
        self._buffer[:, :start] = upload(deltas, self._buffer.device)
        self._is_zero = False

    def _deltas_at(self, slot: int, positions: NDArray[np.int64]) -> NDArray[np.int32]:
        """All positions of the output take the last delta."""
        wanted = [positions]
        if self._block_size:
            wanted.append(positions - positions % self._block_size)
        return np.concatenate([self._by_slot[slot].take(at, axis=1, mode="clip") for at in wanted])
