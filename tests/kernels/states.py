"""Random device state for the kernels to work on."""

from dataclasses import replace
from itertools import accumulate

import torch

from appliance.config.model import AttentionSpec
from appliance.kernels.interface import (
    FP8,
    PADDING_SLOT,
    Batch,
    ExpertWeights,
    Lora,
    Quantized,
    Slots,
)
from appliance.protocol.plan import NO_ADAPTER, PAGE_SIZE, pages_for

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # The interpreter is right only in float32.


def noise(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


class State:
    """`rows` are (length after the step, tokens in the step). Equal arguments give equal states."""

    def __init__(self, rows, shape=(2, 2, 16), padding=(), dtype=DTYPE, **options):
        torch.manual_seed(0)
        heads, kv_heads, dim = shape
        self.spec = spec = AttentionSpec(*shape, **options)
        ends, counts = zip(*rows, strict=True)
        count, tokens = len(rows), sum(counts) + sum(padding)

        def whole(*size, low=0, high=1):
            return torch.randint(low, high, size, dtype=torch.int32, device=DEVICE)

        order = torch.randperm(count).tolist()
        needs = [pages_for(end) for end in ends]
        shuffled = (torch.randperm(sum(needs)) + 1).split(needs)
        self.slots = Slots(
            whole(count, max(ends) + 1, high=300),
            whole(count, max(needs)),
            whole(count),
            whole(count),
            whole(count, low=-(2**31), high=2**31 - 1),
            whole(count, low=-(2**31), high=2**31 - 1),
            whole(count),
            *torch.zeros(3, count, device=DEVICE),
        )
        self.used = torch.zeros(sum(needs) + 1, PAGE_SIZE, dtype=torch.bool)
        for slot, (end, size), pages in zip(order, rows, shuffled, strict=True):
            self.slots.pages[slot, : len(pages)] = pages
            self.slots.computed[slot] = end - size
            self.used[pages] = (torch.arange(len(pages) * PAGE_SIZE) < end).view(-1, PAGE_SIZE)
        self.rows = count + len(padding)
        layout = order + [PADDING_SLOT] * len(padding) + [*accumulate([0, *counts, *padding])]
        self.layout = torch.tensor(layout, dtype=torch.int32, device=DEVICE)
        self.batch = Batch(
            *(whole(size, low=7, high=8) for size in [self.rows] * 3 + [tokens] * 3),
            noise(tokens, heads, dim, dtype=dtype),
            torch.full((tokens, heads, spec.value_dim), torch.nan, dtype=dtype, device=DEVICE),
        )
        self.kv = noise(spec.kv_parts, sum(needs) + 1, PAGE_SIZE, kv_heads, dim, dtype=dtype)
        self.sinks = noise(heads, dtype=dtype) * 3 if spec.has_sinks else None
        self._rows = rows

    def prepare(self, kernels):
        kernels.prepare_inputs(self.layout, self.rows, self.slots, self.batch)

    def attend(self, kernels, window=0, prefixes=(), layers=1):
        """Each layer's result. Padding must come last, and only after short rows."""
        long = [row for row in self._rows if row[1] > 1]
        short = len(self._rows) - len(long) if long else self.rows
        tables = self.slots.pages[self.batch.slots[short:]].tolist()
        pages = [table[: pages_for(end)] for table, (end, _) in zip(tables, long, strict=True)]
        attention = kernels.attention(self.slots, self.batch, self.spec, window, self.kv.dtype)
        attention.plan(
            short, [count for _, count in long], [end for end, _ in long], pages, [*prefixes]
        )
        results = []
        for _ in range(layers):
            self.batch.attended.fill_(torch.nan)
            attention.run(self.kv, self.sinks)
            results.append(self.batch.attended.clone())
        return torch.stack(results)

    def share(self, prefixes):
        for length, rows in prefixes:
            first, *others = self.batch.slots[rows].tolist()
            own = slice(length // PAGE_SIZE)
            self.slots.pages[others, own] = self.slots.pages[first, own].clone()

    def poison_behind(self, window):
        for slot, (end, count) in zip(self.batch.slots.tolist(), self._rows, strict=False):
            gone = max(end - count + 1 - window, 0) // PAGE_SIZE
            self.kv[:, self.slots.pages[slot, :gone]] = torch.nan

    def poison_unused_kv(self):
        self.kv[:, ~self.used] = torch.nan


def random_lora(owners, inputs, widths, ranks, tile_size, dtype=DTYPE):
    """`owners` has each token's adapter, or None; `ranks` each adapter's, for modules 1 and on."""
    torch.manual_seed(0)
    table, size = torch.zeros(len(ranks), len(widths) + 2, 2, dtype=torch.int64), 16
    for slot, own in enumerate(ranks):
        for part, (width, rank) in enumerate(zip(widths, own, strict=False)):
            table[slot, part + 1] = torch.tensor([size, rank])
            size += -(-rank * (inputs + width) // 16) * 16
    order, tiles = [], []
    for slot in *range(len(ranks)), NO_ADAPTER:
        wanted = None if slot == NO_ADAPTER else slot
        group = [token for token, owner in enumerate(owners) if owner == wanted]
        for first in range(0, len(group), tile_size):
            tiles.append([slot, len(order) + first, min(tile_size, len(group) - first)])
        order += group
    whole = (
        torch.tensor(v, dtype=torch.int32, device=DEVICE) for v in (order, [*tiles, [0, 0, 0]])
    )
    return Lora(noise(size, dtype=dtype) / 8, table.to(DEVICE), 40, *whole, tile_size)


def random_quantized(outputs, inputs, bits, group, is_reordered=False):
    torch.manual_seed(0)
    groups = outputs, -(-inputs // (group or inputs))
    if bits == 8:
        codes, zeros = (noise(outputs, inputs) * 50).to(FP8).view(torch.uint8), None
    else:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=DEVICE)
        zeros = torch.randint(16, groups, dtype=torch.uint8, device=DEVICE)
    order = torch.randperm(inputs, dtype=torch.int32, device=DEVICE) if is_reordered else None
    scales = noise(*groups, dtype=torch.float32 if bits == 8 else torch.float16)
    return Quantized(codes, scales, zeros, order, inputs, group)


def random_experts(count, hidden, width, form, dtype=DTYPE):
    """`form` is "plain", "biased", "fp8", "int4" or "mxfp4"."""
    parts = []
    for outputs, inputs in (count * 2 * width, hidden), (count * hidden, width):
        if form in ("plain", "biased"):
            weight = noise(outputs, inputs, dtype=dtype) / inputs**0.5
        else:
            weight = random_quantized(outputs, inputs, 8 if form == "fp8" else 4, 32)
            scales = weight.scales / (50 if form == "fp8" else 5) / inputs**0.5
            weight = replace(weight, scales=scales)
            if form == "mxfp4":
                weight = replace(weight, scales=scales.bfloat16(), zeros=None)
        parts += [weight, noise(outputs, dtype=dtype) if form in ("biased", "mxfp4") else None]
    return ExpertWeights(count, width, *parts)
