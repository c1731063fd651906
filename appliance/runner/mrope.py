"""M-RoPE, in which rotary positions follow an image's rows and columns, and a video's time."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from appliance.kernels.upload import upload
from appliance.protocol.plan import Plan


class MRopeDeltas:
    """Fills the buffer of [3, tokens] that the model adds to each pass's positions."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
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
        deltas = np.zeros((3, plan.num_tokens), np.int32)
        start = 0
        for slot, query_len, end in zip(plan.slots, plan.query_lens, plan.seq_lens, strict=True):
            if slot in self._by_slot:  # All positions of the output take the last delta.
                slot_deltas = self._by_slot[slot].take(
                    range(end - query_len, end), axis=1, mode="clip"
                )
                deltas[:, start : start + query_len] = slot_deltas
            start += query_len
        self._buffer[:, :start] = upload(deltas, self._buffer.device)
        self._is_zero = False
