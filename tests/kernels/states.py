"""Random device state for the kernels to work on, and the comparison of their results."""

from itertools import accumulate

import torch

from appliance.config.model import AttentionSpec
from appliance.kernels.interface import (
    PADDING_SLOT,
    Batch,
    Lora,
    Slots,
)
from appliance.protocol.plan import NO_ADAPTER, PAGE_SIZE, cdiv, pages_for

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # The interpreter is right only in float32.
# Each is query heads, KV heads and head_dim.
HEAD_SHAPES = (
    [(32, 8, 128), (16, 8, 128), (9, 3, 64), (4, 4, 256)] if ON_GPU else [(9, 3, 64), (2, 2, 16)]
)


def gpu_only(*cases):
    """Returns test cases that are too large for Triton's interpreter, if there is a GPU."""
    return list(cases) if ON_GPU else []


def randn(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def int32_tensor(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_near(actual, expected, bound=None):
    """Bounds the relative error of each row."""
    error = (actual.float() - expected.float()).norm(dim=-1)
    relative_error = error / (expected.float().norm(dim=-1) + 1e-9)
    assert relative_error.max() < (bound or (1.5e-2 if ON_GPU else 1e-5))


def _randint(*shape, low=0, high=1):
    return torch.randint(low, high, shape, dtype=torch.int32, device=DEVICE)


class StepState:
    """The slots, batch and KV cache of one step. Equal arguments give equal states.

    `rows` are (length after the step, tokens in the step), and `padding` is the tokens of each
    padding row. Slots and pages are shuffled.
    """

    def __init__(self, rows, shape=(2, 2, 16), padding=(), dtype=DTYPE, **spec_options):
        torch.manual_seed(0)
        num_heads, num_kv_heads, head_dim = shape
        self.spec = spec = AttentionSpec(*shape, **spec_options)
        self._rows = rows
        seq_lens, query_lens = zip(*rows, strict=True)
        num_slots = len(rows)
        num_tokens = sum(query_lens) + sum(padding)
        self.num_rows = len(rows) + len(padding)

        row_slots = torch.randperm(num_slots).tolist()
        page_counts = [pages_for(seq_len) for seq_len in seq_lens]
        num_pages = sum(page_counts) + 1  # With the null page.
        row_pages = (torch.randperm(num_pages - 1) + 1).split(page_counts)
        self.slots = Slots(
            tokens=_randint(num_slots, max(seq_lens) + 1, high=300),
            pages=_randint(num_slots, max(page_counts)),
            computed=_randint(num_slots),
            filled=_randint(num_slots),
            seed_low=_randint(num_slots, low=-(2**31), high=2**31 - 1),
            seed_high=_randint(num_slots, low=-(2**31), high=2**31 - 1),
            output_start=_randint(num_slots),
            repetition_start=_randint(num_slots),
            top_k=_randint(num_slots),
            temperature=torch.zeros(num_slots, device=DEVICE),
            top_p=torch.zeros(num_slots, device=DEVICE),
            min_p=torch.zeros(num_slots, device=DEVICE),
            repetition_penalty=torch.ones(num_slots, device=DEVICE),
            frequency_penalty=torch.zeros(num_slots, device=DEVICE),
            presence_penalty=torch.zeros(num_slots, device=DEVICE),
        )
        self._is_kv_used = torch.zeros(num_pages, PAGE_SIZE, dtype=torch.bool)
        for slot, (seq_len, query_len), pages in zip(row_slots, rows, row_pages, strict=True):
            self.slots.pages[slot, : len(pages)] = pages
            self.slots.computed[slot] = seq_len - query_len
            is_used = torch.arange(len(pages) * PAGE_SIZE) < seq_len
            self._is_kv_used[pages] = is_used.view(-1, PAGE_SIZE)
        token_offsets = accumulate([0, *query_lens, *padding])
        self._layout = int32_tensor([*row_slots, *[PADDING_SLOT] * len(padding), *token_offsets])

        def stale(length):
            """Returns a buffer that holds what `prepare_inputs` must overwrite."""
            return _randint(length, low=7, high=8)

        output_shape = (num_tokens, num_heads, spec.value_dim)
        self.batch = Batch(
            slots=stale(self.num_rows),
            ends=stale(self.num_rows),
            last=stale(self.num_rows),
            ids=stale(num_tokens),
            positions=stale(num_tokens),
            locations=stale(num_tokens),
            queries=randn(num_tokens, num_heads, head_dim, dtype=dtype),
            attended=torch.full(output_shape, torch.nan, dtype=dtype, device=DEVICE),
        )
        self.kv = randn(spec.kv_parts, num_pages, PAGE_SIZE, num_kv_heads, head_dim, dtype=dtype)
        self.sinks = randn(num_heads, dtype=dtype) * 3 if spec.has_sinks else None

    def prepare_inputs(self, kernels):
        kernels.prepare_inputs(self._layout, self.num_rows, self.slots, self.batch)

    def attend(self, kernels, window=0, prefixes=(), num_layers=1):
        """Returns each layer's output. Only a step of decode rows alone may have padding."""
        query_lens = [query_len for _, query_len in self._rows if query_len > 1]
        seq_lens = [seq_len for seq_len, query_len in self._rows if query_len > 1]
        num_decode_rows = len(self._rows) - len(query_lens) if query_lens else self.num_rows
        tables = self.slots.pages[self.batch.slots[num_decode_rows:]].tolist()
        pages = [table[: pages_for(length)] for table, length in zip(tables, seq_lens, strict=True)]
        attention = kernels.attention(self.slots, self.batch, self.spec, window, self.kv.dtype)
        attention.plan(
            num_decode_rows,
            query_lens,
            seq_lens,
            pages,
            list(prefixes),
            looks_ahead=self.batch.lookahead is not None,
        )
        outputs = []
        for _ in range(num_layers):
            self.batch.attended.fill_(torch.nan)
            attention.run(self.kv, self.sinks)
            outputs.append(self.batch.attended.clone())
        return torch.stack(outputs)

    def share_prefixes(self, prefixes):
        """Gives the rows of each group the prefix pages of its first."""
        for length, rows in prefixes:
            first, *others = self.batch.slots[rows].tolist()
            prefix_pages = slice(length // PAGE_SIZE)
            self.slots.pages[others, prefix_pages] = self.slots.pages[first, prefix_pages].clone()

    def poison_kv_behind(self, window):
        """Writes NaN to the pages that a sliding window has left behind."""
        for slot, (seq_len, query_len) in zip(self.batch.slots.tolist(), self._rows, strict=False):
            num_freed_pages = max(seq_len - query_len + 1 - window, 0) // PAGE_SIZE
            self.kv[:, self.slots.pages[slot, :num_freed_pages]] = torch.nan

    def poison_unused_kv(self):
        """Writes NaN to the KV locations that no sequence has."""
        self.kv[:, ~self._is_kv_used] = torch.nan


def two_states(*args, **options):
    """Returns two equal states: for the kernel under test, and for its reference."""
    return StepState(*args, **options), StepState(*args, **options)


def random_lora(token_adapters, in_features, widths, ranks, tile_size, dtype=DTYPE):
    """`token_adapters` has each token's adapter or None. `ranks` has each adapter's, by module.

    The modules of these `widths` are numbered from 1.
    """
    torch.manual_seed(0)
    table = torch.zeros(len(ranks), len(widths) + 2, 2, dtype=torch.int64)
    arena_size = 16
    for adapter, adapter_ranks in enumerate(ranks):
        for module, (width, rank) in enumerate(zip(widths, adapter_ranks, strict=False), 1):
            table[adapter, module] = torch.tensor([arena_size, rank])
            arena_size += cdiv(rank * (in_features + width), 16) * 16
    order = []
    tiles = []
    for adapter in *range(len(ranks)), None:
        tokens = [token for token, own in enumerate(token_adapters) if own == adapter]
        slot = NO_ADAPTER if adapter is None else adapter
        for start in range(0, len(tokens), tile_size):
            tiles.append([slot, len(order) + start, min(tile_size, len(tokens) - start)])
        order += tokens
    empty_tile = [0, 0, 0]
    return Lora(
        arena=randn(arena_size, dtype=dtype) / 8,
        table=table.to(DEVICE),
        max_rank=40,
        order=int32_tensor(order),
        tiles=int32_tensor([*tiles, empty_tile]),
        tile_size=tile_size,
    )
