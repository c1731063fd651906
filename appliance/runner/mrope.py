"""For models whose rotary positions follow a picture's rows and columns, and a clip's time."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from appliance.kernels.upload import upload
from appliance.protocol.plan import Plan


class MRopeDeltas:
    def __init__(self, buffer: Tensor) -> None:
        """The model adds `buffer`, which is [3, tokens], to each pass's positions."""
        self._buffer = buffer
        self._mrope_deltas: dict[int, NDArray[np.int32]] = {}  # By slot.
        self._is_zero = True

    def send(self, plan: Plan) -> None:
        for slot, request, *_ in plan.admissions:
            self._mrope_deltas.pop(slot, None)
            if request.mrope_deltas:
                self._mrope_deltas[slot] = np.frombuffer(request.mrope_deltas, np.int32).reshape(
                    3, -1
                )
        if self._mrope_deltas.keys().isdisjoint(plan.slots):
            if not self._is_zero:
                self._buffer.zero_()
            self._is_zero = True
            return
        step, first = np.zeros((3, sum(plan.counts)), np.int32), 0
        for slot, count, end in zip(plan.slots, plan.counts, plan.ends, strict=True):
            if (own := self._mrope_deltas.get(slot)) is not None:
                step[:, first : first + count] = own.take(range(end - count, end), 1, mode="clip")
            first += count
        self._buffer[:, :first], self._is_zero = upload(step, self._buffer.device), False
