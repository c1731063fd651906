"""Compares a W8A8 engine with a reference, at each GEMM.

Float noise tips a few values over a rounding boundary, and each of those tips more in the layers
after it, until two correct programs differ almost as much as either does from weight-only. No
tolerance on logprobs survives that. So the engine's rounded inputs are compared with the
reference's at every GEMM, where a few may differ, and the engine then goes on with the reference's.
"""

import pytest
import torch

from appliance.kernels.reference import moe, quantized
from tests.support.engine import generate

MAX_TIPPED = 3  # Values in one token's input. Another scale or no rounding changes nearly all.


def logprobs_following(rows, engine, request):
    """Returns an engine's logprobs, as it checks and then takes the recorded `rows` as inputs."""
    recorded = {width: torch.cat(parts) for width, parts in rows.items()}
    round_input = quantized.round_input

    def follow(x, weight, expert):
        if not weight.quantizes_input:
            return x
        ours = round_input(x, weight, expert)
        candidates = recorded[x.shape[1]]
        theirs = candidates[torch.cdist(ours.double(), candidates.double()).argmin(1)]
        assert (~ours.isclose(theirs, rtol=1e-4, atol=0)).sum(1).max() <= MAX_TIPPED
        return theirs

    with pytest.MonkeyPatch.context() as patch:
        for module in quantized, moe:
            patch.setattr(module, "round_input", follow)
        (reply,) = generate(engine, [request])
    return reply.logprobs
