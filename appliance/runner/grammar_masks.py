"""Removes from the logits what a grammar forbids."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from appliance.kernels.upload import upload
from appliance.protocol.plan import cdiv


class GrammarMasks:
    """A bit for each allowed token, for some of a step's rows. The host fills `words`."""

    def __init__(self, rows: list[int], vocab_size: int, device: torch.device) -> None:
        self._rows = rows
        self._vocab_size = vocab_size
        shape = (len(rows), cdiv(vocab_size, 32))
        self._on_host = torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.words: NDArray[np.int32] = self._on_host.numpy()

    def apply(self, logits: Tensor) -> None:
        device = logits.device
        mask_bytes = self._on_host.to(device, non_blocking=True).view(torch.uint8)
        bits = upload(1 << np.arange(8), device, np.uint8)
        is_forbidden = ((mask_bytes[:, :, None] & bits) == 0).flatten(1)[:, : self._vocab_size]
        is_forbidden = pad(is_forbidden, (0, logits.shape[1] - self._vocab_size), value=True)
        if len(self._rows) == len(logits):
            logits.masked_fill_(is_forbidden, -torch.inf)
        else:
            rows = upload(self._rows, device)
            logits[rows] = logits[rows].masked_fill_(is_forbidden, -torch.inf)
