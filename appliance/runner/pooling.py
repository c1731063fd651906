"""From hidden states to one vector."""

from torch import Tensor

from appliance.config.model import PoolingMode


def pool(states: Tensor, mode: PoolingMode) -> Tensor:
    """Of a prompt, or of a chunk of it. A mean is left as a sum, for the front to finish."""
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.amax(0)
    return states.float().sum(0)
