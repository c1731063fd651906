"""All that logprobs need of a row of logits, in one pass over it."""

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import LOGIT_GROUP, SoftmaxStats
from appliance.protocol.plan import cdiv


def softmax_stats(
    logits: Tensor, rows: Tensor, temperatures: Tensor, sampled_ids: int
) -> SoftmaxStats:
    num_rows = len(rows)
    stats = SoftmaxStats(
        maxes=logits.new_empty(num_rows, 1),
        log_sums=logits.new_empty(num_rows, 1),
        group_maxes=logits.new_empty(num_rows, cdiv(sampled_ids, LOGIT_GROUP)),
    )
    _softmax_stats_kernel[(num_rows,)](
        logits,
        rows,
        temperatures,
        *stats,
        logits.stride(0),
        VOCAB_SIZE=logits.shape[1],
        SAMPLED_IDS=sampled_ids,
        GROUP=LOGIT_GROUP,
        BLOCK_G=64,
        num_warps=16,
    )
    return stats


@triton.jit
def _softmax_stats_kernel(
    logits_ptr,
    rows_ptr,
    temperatures_ptr,
    maxes_ptr,
    log_sums_ptr,
    group_maxes_ptr,
    stride_logits,
    VOCAB_SIZE: tl.constexpr,
    SAMPLED_IDS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_G: tl.constexpr,
):
    """Runs an online softmax over a row, with a maximum and a sum for each of BLOCK_G groups.

    Grid: (positions,)

    logits:             [rows, VOCAB_SIZE]
    rows, temperatures: [positions]

    The other tensors are those of `SoftmaxStats`, and are written.
    """
    NUM_SAMPLED_GROUPS: tl.constexpr = (SAMPLED_IDS + GROUP - 1) // GROUP
    position = tl.program_id(0)
    logits_ptr += tl.load(rows_ptr + position).to(tl.int64) * stride_logits
    group_maxes_ptr += position * NUM_SAMPLED_GROUPS
    scale = tl.maximum(1 / tl.load(temperatures_ptr + position), 1e-37)  # -inf times 0 is NaN.
    m_i = tl.full([BLOCK_G], -3e38, tl.float32)
    l_i = tl.zeros([BLOCK_G], tl.float32)
    for start in tl.range(0, (VOCAB_SIZE + GROUP - 1) // GROUP, BLOCK_G, num_stages=3):
        groups = start + tl.arange(0, BLOCK_G)
        ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        logits = tl.load(logits_ptr + ids, mask=ids < VOCAB_SIZE, other=-float("inf"))
        group_maxes = tl.max(logits, axis=1)
        m_new = tl.maximum(m_i, group_maxes)
        masses = tl.exp((logits - m_new[:, None]) * scale)
        l_i = l_i * tl.exp((m_i - m_new) * scale) + tl.sum(masses, axis=1)
        m_i = m_new
        if SAMPLED_IDS < VOCAB_SIZE:
            group_maxes = tl.max(tl.where(ids < SAMPLED_IDS, logits, -float("inf")), axis=1)
        tl.store(group_maxes_ptr + groups, group_maxes, mask=groups < NUM_SAMPLED_GROUPS)
    row_max = tl.max(m_i)
    tl.store(maxes_ptr + position, row_max)
    tl.store(log_sums_ptr + position, tl.log(tl.sum(l_i * tl.exp((m_i - row_max) * scale))))
