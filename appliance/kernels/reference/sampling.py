import torch
from torch import Tensor

from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import NO_TOKEN

_WORD = 0xFFFFFFFF


def sample(logits: Tensor, slots: Slots, batch: Batch) -> Tensor:
    slot, ends = batch.slots[: len(logits)], batch.ends[: len(logits)]
    logits = logits.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
    best, tokens = logits.max(dim=1)
    for row in (slots.temperature[slot] > 0).nonzero().flatten().tolist():
        tokens[row] = _draw(logits[row], slots, int(slot[row]), int(ends[row]))
    tokens = torch.where(best.isfinite(), tokens, NO_TOKEN).int()
    stored = ends >= slots.filled[slot]
    slots.tokens[slot[stored], ends[stored]] = tokens[stored].clamp(min=0)
    return tokens


def _draw(logits: Tensor, slots: Slots, slot: int, position: int) -> Tensor:
    """Draws from all tokens, and from the likelier ones again while the draw is not allowed.

    The noise stays the same, so the result is the best of the allowed tokens, with no sort.
    """
    top_k, top_p, min_p = int(slots.top_k[slot]), slots.top_p[slot], slots.min_p[slot]
    scaled = logits / slots.temperature[slot]
    weights = (scaled - scaled.max()).exp()
    total = weights.sum()
    ids = torch.arange(len(logits), device=logits.device)
    noisy = scaled + gumbel(int(slots.seed_low[slot]), int(slots.seed_high[slot]), position, ids)
    while True:
        token = noisy.argmax()
        likelier = scaled > scaled[token]
        count = int(likelier.sum())
        in_top_p = top_p >= 1 or (weights * likelier).sum() < top_p * total
        if not count or ((not top_k or count < top_k) and in_top_p and weights[token] >= min_p):
            return token
        noisy = noisy.masked_fill(~likelier, -torch.inf)


def gumbel(seed_low: int, seed_high: int, position: int, ids: Tensor) -> Tensor:
    inner = _mix(_mix(ids.new_tensor(position + 1)) ^ (seed_low & _WORD))
    outer = _mix(inner ^ (seed_high & _WORD))
    bits = _mix(_mix(ids ^ inner) ^ outer)
    # Winners have small values here, which is where floats are densest.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on 32-bit words held in int64."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD
    return x ^ (x >> 16)
