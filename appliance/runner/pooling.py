"""Pooling: from a prompt's hidden states to one vector."""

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
