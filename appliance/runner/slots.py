"""The sequences' state on the device, and the one upload a step that keeps it current."""

import hashlib
import struct
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from appliance.config.errors import StartError
from appliance.kernels.interface import PADDING_SLOT, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Admission, Plan, pages_for
from appliance.runner.memory import zeros

_RECORD = np.dtype(
    [(name, "<u4") for name in ("computed", "filled", "seed_low", "seed_high", "top_k")]
    + [(name, "<f4") for name in ("temperature", "top_p", "min_p")]
)
_FIELDS = _RECORD.itemsize // 4


class SlotTable:
    """All of `Slots` is one tensor of words, so any change is a list of (address, word)."""

    def __init__(self, slots: int, max_length: int, tables: int, device: torch.device) -> None:
        """Each slot has `tables` page tables: its windowed layers take a second."""
        self._token_stride, self._page_stride = max_length + 1, pages_for(max_length)
        self._table_size = slots * self._page_stride
        sizes = [_FIELDS * slots, tables * self._table_size, slots * self._token_stride]
        if sum(sizes) >= 2**31:
            raise StartError(
                f"{slots:,} requests of {max_length:,} tokens are more than the slot table holds: "
                "lower --max-running-requests or --context-length"
            )
        self._words = zeros((sum(sizes),), torch.int32, device)
        self._field_addresses = np.arange(_FIELDS) * slots
        self._pages_at, self._tokens_at = sizes[0], sizes[0] + sizes[1]
        fields, pages, tokens = self._words.split_with_sizes(sizes)
        whole, fractional = fields.view(_FIELDS, slots).tensor_split([5])
        first, *others = pages.view(tables, slots, -1)
        self.slots = Slots(tokens.view(slots, -1), first, *whole, *fractional.view(torch.float32))
        # `prepare` advances `computed`, so each of these has a copy.
        self.twins = [
            replace(self.slots, pages=table, computed=whole[0].clone()) for table in others
        ]

    def send(self, plan: Plan, padding: list[int]) -> torch.Tensor:
        """Applies the plan's changes, and returns its layout."""
        rows = layout(plan, padding)
        if not plan.grants:  # Every admission has a grant.
            return upload(rows, self._words.device)

        page_addresses: list[int] = []
        pages: list[int] = []
        for slot, first, granted, is_window in plan.grants:
            start = self._pages_at + is_window * self._table_size + slot * self._page_stride + first
            page_addresses += range(start, start + len(granted))
            pages += granted
        addresses: list[list[int] | NDArray[np.integer]] = [page_addresses]
        words: list[list[int] | NDArray[np.integer]] = [pages]
        for admission in plan.admissions:
            start = self._tokens_at + admission.slot * self._token_stride
            addresses.append(np.arange(start, start + len(admission.tokens)))
            addresses.append(self._field_addresses + admission.slot)
            words += [_packed(admission.tokens), _record(admission)]
        sent = upload(np.concatenate([rows, *addresses, *words]), self._words.device)
        where, what = sent[len(rows) :].chunk(2)
        self._words[where] = what
        return sent


def layout(plan: Plan, padding: list[int]) -> list[int]:
    """For `prepare`. `padding` is the token count of each row to be added after the plan's."""
    slots = plan.slots + [PADDING_SLOT] * len(padding)
    for row, chain in plan.chains.items():  # `Chains` fills these in.
        slots[row + 1 : row + 1 + len(chain)] = [PADDING_SLOT] * len(chain)
    return [*slots, *accumulate(plan.counts + padding, initial=0)]


def _packed(words: list[int]) -> NDArray[np.int32]:
    """Four times as fast as `np.array`."""
    return np.frombuffer(struct.pack(f"{len(words)}i", *words), np.int32)


def _record(admission: Admission) -> NDArray[np.int32]:
    # The sampler's own hash needs random words: with a high word of 0, token 0 would always win.
    key = hashlib.blake2b(admission.seed.to_bytes(8), digest_size=8).digest()
    sampling, (high, low) = admission.request.sampling, divmod(int.from_bytes(key), 2**32)
    values = (
        *(admission.computed, len(admission.tokens), low, high, sampling.top_k),
        *(sampling.temperature, sampling.top_p, sampling.min_p),
    )
    return np.array([values], dtype=_RECORD).view(np.int32)
