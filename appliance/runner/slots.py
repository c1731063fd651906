"""The running sequences' state on the device, and the one upload a step that keeps it current."""

import hashlib
import struct
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from appliance.config.errors import StartError
from appliance.kernels.buffers import zeros
from appliance.kernels.interface import PADDING_SLOT, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Admission, Plan, pages_for

_INTEGER_FIELDS = (
    *("computed", "filled", "seed_low", "seed_high"),
    *("output_start", "repetition_start", "top_k"),
)
_FLOAT_FIELDS = (
    *("temperature", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)
_FIELDS = np.dtype(
    [(name, "<u4") for name in _INTEGER_FIELDS] + [(name, "<f4") for name in _FLOAT_FIELDS]
)
_NUM_FIELDS = len(_INTEGER_FIELDS) + len(_FLOAT_FIELDS)


class SlotTable:
    """Each slot's sampling fields, page tables and tokens, in one tensor of 32-bit words.

    So any change to them is a list of (address, word), which one kernel applies.
    """

    def __init__(
        self, *, num_slots: int, max_length: int, num_groups: int, device: torch.device
    ) -> None:
        self._token_stride = max_length + 1
        self._page_stride = pages_for(max_length)
        self._group_stride = num_slots * self._page_stride
        sizes = [
            _NUM_FIELDS * num_slots,
            num_groups * self._group_stride,
            num_slots * self._token_stride,
        ]
        if sum(sizes) >= 2**31:
            raise StartError(
                f"{num_slots:,} requests of {max_length:,} tokens are more than the slot table "
                "holds: lower --max-running-requests or --context-length"
            )
        self._words = zeros((sum(sizes),), torch.int32, device)
        self._field_addresses = np.arange(_NUM_FIELDS) * num_slots
        self._pages_address = sizes[0]
        self._tokens_address = sizes[0] + sizes[1]

        fields, pages, tokens = self._words.split_with_sizes(sizes)
        integers, floats = fields.view(_NUM_FIELDS, num_slots).tensor_split([len(_INTEGER_FIELDS)])
        page_tables = pages.view(num_groups, num_slots, -1)
        self.slots = Slots(
            tokens=tokens.view(num_slots, -1),
            pages=page_tables[0],
            **dict(zip(_INTEGER_FIELDS, integers, strict=True)),
            **dict(zip(_FLOAT_FIELDS, floats.view(torch.float32), strict=True)),
        )
        # `prepare_inputs` runs for each cache group and advances `computed`, so each has a copy.
        self.by_group = [self.slots] + [
            replace(self.slots, pages=table, computed=self.slots.computed.clone())
            for table in page_tables[1:]
        ]

    def apply(self, plan: Plan, padding: list[int]) -> torch.Tensor:
        """Applies the plan's admissions and grants, and returns its layout on the device."""
        layout = row_layout(plan, padding)
        if not plan.grants:  # Every admission has a grant.
            return upload(layout, self._words.device)

        page_addresses: list[int] = []
        pages: list[int] = []
        for slot, group, first, granted in plan.grants:
            table = self._pages_address + group * self._group_stride + slot * self._page_stride
            page_addresses += range(table + first, table + first + len(granted))
            pages += granted
        addresses: list[list[int] | NDArray[np.integer]] = [page_addresses]
        words: list[list[int] | NDArray[np.integer]] = [pages]
        for admission in plan.admissions:
            start = self._tokens_address + admission.slot * self._token_stride
            addresses.append(np.arange(start, start + len(admission.tokens)))
            words.append(_as_array(admission.tokens))
            addresses.append(self._field_addresses + admission.slot)
            words.append(_field_words(admission))
        uploaded = upload(np.concatenate([layout, *addresses, *words]), self._words.device)
        device_addresses, device_words = uploaded[len(layout) :].chunk(2)
        self._words[device_addresses] = device_words
        return uploaded


def row_layout(plan: Plan, padding: list[int]) -> list[int]:
    """The input of `prepare_inputs`: each row's slot, and then the offsets of the rows' tokens.

    `padding` has the token count of each row to be added after the plan's.
    """
    slots = plan.slots + [PADDING_SLOT] * len(padding)
    for row, drafts in plan.draft_tokens.items():  # `DraftRows` fills these in.
        slots[row + 1 : row + 1 + len(drafts)] = [PADDING_SLOT] * len(drafts)
    return [*slots, *accumulate(plan.query_lens + padding, initial=0)]


def _as_array(words: list[int]) -> NDArray[np.int32]:
    """Four times as fast as `np.array`."""
    return np.frombuffer(struct.pack(f"{len(words)}i", *words), np.int32)


def _field_words(admission: Admission) -> NDArray[np.int32]:
    # The sampler's own hash needs random words: with a high word of 0, token 0 would always win.
    key = hashlib.blake2b(admission.seed.to_bytes(8), digest_size=8).digest()
    seed_high, seed_low = divmod(int.from_bytes(key), 2**32)
    request = admission.request
    sampling = request.sampling
    values = (
        admission.num_computed_tokens,
        len(admission.tokens),
        seed_low,
        seed_high,
        len(request.prompt),
        len(request.prompt) if request.embeddings else 0,  # Such a prompt has no tokens.
        sampling.top_k,
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.repetition_penalty,
        sampling.frequency_penalty,
        sampling.presence_penalty,
    )
    return np.array([values], dtype=_FIELDS).view(np.int32)
