"""Pooling: from a prompt's hidden states to one vector."""

import torch
from torch import Tensor

from appliance.config.model import PoolingMode


def pool(hidden: Tensor, mode: PoolingMode) -> Tensor:
    """Pools a prompt, or a chunk of one. A mean is left as a sum, for the frontend to finish."""
    match mode:
        case "cls":
            return hidden[0]
        case "lasttoken":
            return hidden[-1]
        case "max":
            return hidden.amax(0)
    return hidden.float().sum(0)


def pool_prompts(hidden: Tensor, offsets: Tensor, mode: PoolingMode) -> Tensor:
    """Pools all tokens of several whole prompts, each of which runs from one offset to the next."""
    reduction = "max" if mode == "max" else "sum"
    pooled = torch.segment_reduce(hidden.float(), reduction, offsets=offsets, unsafe=True)
    if mode == "max":
        return pooled
    lengths = offsets.diff()[:, None]
    return pooled / (lengths if mode == "mean" else lengths.sqrt())
