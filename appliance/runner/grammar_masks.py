"""Takes from the logits what a grammar forbids."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from appliance.kernels.upload import upload


class TokenMasks:
    """A bit for each token, for some of a step's rows. The host fills `words`."""

    def __init__(self, rows: list[int], tokens: int, device: torch.device) -> None:
        self._rows = rows
        self._tokens = tokens
        shape = len(rows), -(-tokens // 32)
        self._host = torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.words: NDArray[np.int32] = self._host.numpy()

    def apply(self, logits: Tensor) -> None:
        device = logits.device
        octets = self._host.to(device, non_blocking=True).view(torch.uint8)
        bits = upload(1 << np.arange(8), device, np.uint8)
        forbidden = ((octets[:, :, None] & bits) == 0).flatten(1)[:, : self._tokens]
        forbidden = pad(forbidden, (0, logits.shape[1] - self._tokens), value=True)
        if len(self._rows) == len(logits):
            logits.masked_fill_(forbidden, -torch.inf)
        else:
            rows = upload(self._rows, device)
            logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)
