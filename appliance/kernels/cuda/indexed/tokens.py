"""How the kernels of indexed attention find a token's sequence."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from appliance.protocol.plan import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)


class Tokens(NamedTuple):
    """A step's tokens, as one argument of a Triton kernel. A launch takes some of them."""

    rows: Tensor  # The row of each token.
    slots: Tensor  # This and the next two are `Batch`'s.
    ends: Tensor
    positions: Tensor
    pages: Tensor  # [slots, max pages]
    stride_pages: int
    BLOCK_SIZE: tl.constexpr  # This and the next are `IndexerSpec`'s.
    NUM_BLOCKS: tl.constexpr


@triton.jit
def find_sequence(tokens, token):
    """Returns a token's page table, and the tokens up to it and with it. Padding has none."""
    row = tl.load(tokens.rows + token)
    table = tokens.pages + tl.load(tokens.slots + row).to(tl.int64) * tokens.stride_pages
    is_real = tl.load(tokens.ends + row) > 0
    return table, tl.where(is_real, tl.load(tokens.positions + token) + 1, 0)


@triton.jit
def locate(table, positions, mask):
    pages = tl.load(table + positions // _PAGE, mask=mask, other=0)
    return pages.to(tl.int64) * _PAGE + positions % _PAGE
