"""Penalties, the softmax's statistics, and sampling by the Gumbel-max trick with no sort."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from appliance.kernels.interface import LOGIT_GROUP, Batch, Slots, SoftmaxStats
from appliance.protocol.plan import NO_TOKEN

_UINT32_MASK = 0xFFFFFFFF


def penalize(logits: Tensor, slots: Slots, batch: Batch) -> None:
    row_slots = batch.slots[: len(logits)]
    is_penalized = (
        (slots.repetition_penalty != 1)
        | (slots.frequency_penalty != 0)
        | (slots.presence_penalty != 0)
    )
    for row in is_penalized[row_slots].nonzero().flatten().tolist():
        slot = row_slots[row]
        history = slots.tokens[slot, : batch.ends[row]]
        seen = history[slots.repetition_start[slot] :]
        values = logits[row, seen]
        repetition = slots.repetition_penalty[slot]
        logits[row, seen] = torch.where(values > 0, values / repetition, values * repetition)
        output, counts = history[slots.output_start[slot] :].unique(return_counts=True)
        logits[row, output] -= slots.frequency_penalty[slot] * counts
        logits[row, output] -= slots.presence_penalty[slot]


def softmax_stats(
    logits: Tensor, rows: Tensor, temperatures: Tensor, sampled_ids: int
) -> SoftmaxStats:
    logits = logits[rows.flatten()]
    maxes = logits.amax(dim=1, keepdim=True)
    masses = _in_groups((logits - maxes).div_(temperatures)).exp_()
    # A sum over a whole row would be divided among threads by the number of rows.
    log_sums = masses.sum(dim=2).sum(dim=1, keepdim=True).log_()
    return SoftmaxStats(maxes, log_sums, _in_groups(logits[:, :sampled_ids]).amax(dim=2))


def _in_groups(logits: Tensor) -> Tensor:
    padded = pad(logits, (0, -logits.shape[1] % LOGIT_GROUP), value=-torch.inf)
    return padded.view(len(logits), -1, LOGIT_GROUP)


def sample(logits: Tensor, slots: Slots, batch: Batch) -> Tensor:
    row_slots = batch.slots[: len(logits)]
    positions = batch.ends[: len(logits)]
    logits = logits.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
    max_logits, tokens = logits.max(dim=1)
    random_rows = (slots.temperature[row_slots] > 0).nonzero().flatten().tolist()
    for row in random_rows:
        tokens[row] = _sample_row(logits[row], slots, int(row_slots[row]), int(positions[row]))
    tokens = torch.where(max_logits.isfinite(), tokens, NO_TOKEN).int()
    is_new = positions >= slots.filled[row_slots]
    slots.tokens[row_slots[is_new], positions[is_new]] = tokens[is_new].clamp(min=0)
    return tokens


def _sample_row(logits: Tensor, slots: Slots, slot: int, position: int) -> Tensor:
    """Draws from all tokens, and from the likelier ones again while the draw is not allowed.

    The noise stays the same, so the result is the best of the allowed tokens, with no sort.
    """
    top_k = int(slots.top_k[slot])
    top_p = slots.top_p[slot]
    min_p = slots.min_p[slot]
    logits = logits / slots.temperature[slot]
    masses = (logits - logits.max()).exp()  # Probabilities over the largest one.
    total_mass = masses.sum()
    ids = torch.arange(len(logits), device=logits.device)
    noise = gumbel_noise(int(slots.seed_low[slot]), int(slots.seed_high[slot]), position, ids)
    scores = logits + noise
    while True:
        token = scores.argmax()
        is_likelier = logits > logits[token]
        num_likelier = int(is_likelier.sum())
        if not num_likelier:
            return token
        in_top_k = not top_k or num_likelier < top_k
        # Multiplying by the mask leaves the masses of the likelier tokens.
        in_top_p = top_p >= 1 or (masses * is_likelier).sum() < top_p * total_mass
        if in_top_k and in_top_p and masses[token] >= min_p:
            return token
        scores = scores.masked_fill(~is_likelier, -torch.inf)


def gumbel_noise(seed_low: int, seed_high: int, position: int, ids: Tensor) -> Tensor:
    """Returns Gumbel noise that is a hash of (seed, position, token id)."""
    inner_key = _murmur_mix(_murmur_mix(ids.new_tensor(position + 1)) ^ (seed_low & _UINT32_MASK))
    outer_key = _murmur_mix(inner_key ^ (seed_high & _UINT32_MASK))
    bits = _murmur_mix(_murmur_mix(ids ^ inner_key) ^ outer_key)
    # Winners have small values here, which is where floats are densest.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _murmur_mix(x: Tensor) -> Tensor:
    """Returns MurmurHash3's finalizer of 32-bit words that are held in int64."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _UINT32_MASK
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _UINT32_MASK
    return x ^ (x >> 16)
