"""Launches our paged attention kernels: their tiles, their KV splits, and their order."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.hopper_prefill import HopperPrefill
from appliance.kernels.cuda.paged_attention import merge_attention_kernel, paged_attention_kernel
from appliance.kernels.cuda.pdl import supports_pdl
from appliance.kernels.cuda.prefill_merge import merge_prefill_parts
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.cuda.target import DATACENTER_BLACKWELL, HOPPER, major_capability
from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import PAGE_SIZE, cdiv

# The last two are the kernel's "decode" with other tiles: for the KV that follows shared prefixes,
# and for the room that `HopperPrefill` leaves on an SM.
Mode = Literal["decode", "prefill", "shared_prefix", "suffix", "beside_prefill"]
_DECODE_MODES = "decode", "suffix", "beside_prefill"
_MAX_PARTS = 32  # The partial results that the merge takes for a row.
_MAX_BLOCK_H = 16


class _AttentionConfig(NamedTuple):
    """The tile shape and launch options of one mode."""

    block_m: int  # A program's queries: tokens times heads.
    block_n: int  # Keys in each turn of the loop.
    num_warps: int
    num_stages: int  # The page table's loads take every other one.
    min_programs: int  # With fewer, each sequence's KV is split.
    max_registers: int | None = None  # Of a thread.


_CONFIGS: dict[Mode, _AttentionConfig] = {
    "decode": _AttentionConfig(block_m=16, block_n=64, num_warps=2, num_stages=3, min_programs=528),
    "prefill": _AttentionConfig(block_m=64, block_n=64, num_warps=4, num_stages=3, min_programs=0),
    # These two are small enough to share an SM: one multiplies while the other reads.
    "shared_prefix": _AttentionConfig(
        block_m=64, block_n=64, num_warps=4, num_stages=5, min_programs=132
    ),
    "suffix": _AttentionConfig(
        block_m=16, block_n=32, num_warps=1, num_stages=3, min_programs=1056
    ),
    "beside_prefill": _AttentionConfig(
        block_m=16, block_n=64, num_warps=4, num_stages=3, min_programs=1056, max_registers=104
    ),
}
_MLA_CONFIGS: dict[Mode, _AttentionConfig] = {
    "decode": _AttentionConfig(block_m=16, block_n=32, num_warps=4, num_stages=3, min_programs=256),
    "prefill": _AttentionConfig(block_m=64, block_n=64, num_warps=8, num_stages=2, min_programs=0),
}
# Heads of 512 whose values, unlike MLA's, take shared memory beside their keys.
_WIDE_CONFIGS: dict[Mode, _AttentionConfig] = {
    "decode": _AttentionConfig(block_m=16, block_n=32, num_warps=4, num_stages=3, min_programs=256),
    "prefill": _AttentionConfig(block_m=64, block_n=32, num_warps=8, num_stages=2, min_programs=0),
    "shared_prefix": _AttentionConfig(
        block_m=64, block_n=32, num_warps=8, num_stages=2, min_programs=132
    ),
    "suffix": _AttentionConfig(block_m=16, block_n=32, num_warps=4, num_stages=3, min_programs=256),
}
# For heads of 256 on Hopper. These too share an SM, and each loads two blocks ahead.
_HOPPER_256_CONFIGS: dict[Mode, _AttentionConfig] = {
    "shared_prefix": _AttentionConfig(
        block_m=64, block_n=32, num_warps=4, num_stages=5, min_programs=132
    ),
    "suffix": _AttentionConfig(block_m=16, block_n=16, num_warps=2, num_stages=5, min_programs=396),
}


def _choose_config(mode: Mode, spec: AttentionSpec) -> _AttentionConfig:
    """Returns Hopper's tuning, with smaller tiles where those would not fit in shared memory."""
    is_wide_head = spec.value_dim > 256
    configs = _CONFIGS
    if is_wide_head:
        configs = _MLA_CONFIGS if spec.mla else _WIDE_CONFIGS
    config = configs[mode]
    # A B200 has as much shared memory as Hopper, but its matrix instructions need more of it.
    major = major_capability()
    fits_hopper_tiles = major == HOPPER or (major == DATACENTER_BLACKWELL and not is_wide_head)
    if 128 < spec.value_dim <= 256:
        if major == HOPPER and mode in _HOPPER_256_CONFIGS:
            return _HOPPER_256_CONFIGS[mode]
        if mode in _DECODE_MODES and fits_hopper_tiles:
            return config._replace(block_n=32, num_warps=4, min_programs=512)
        return config._replace(
            block_n=64 if fits_hopper_tiles else 32,
            num_warps=4,
            num_stages=2,
            min_programs=min(config.min_programs, 256),
        )
    if fits_hopper_tiles:
        return config
    max_block = 32 if is_wide_head else 64
    max_block_n = 16 if configs is _WIDE_CONFIGS else max_block
    return config._replace(
        block_m=min(config.block_m, max_block),
        block_n=min(config.block_n, max_block_n),
        num_stages=2 if is_wide_head else 3,
    )


class SharedPrefixes(NamedTuple):
    """Groups of decode rows whose common prefix is read once (cascade attention)."""

    lengths: Tensor  # [rows]: the length of the row's shared prefix, or 0.
    rows: Tensor  # The rows that have one, group by group.
    tiles: Tensor  # [tiles, 3]: start in `rows`, prefix length, and number of rows, which may be 0.


class _Output(NamedTuple):
    """Where a launch writes: the batch's output, or parts of it that are merged afterwards."""

    values: Tensor
    lse: Tensor | None = None
    num_parts: int = 1


@dataclass(frozen=True)
class TritonAttention:
    """Attention from `batch.queries` into `batch.attended`, for the layers of one kind."""

    slots: Slots
    batch: Batch
    spec: AttentionSpec
    window: int  # 0 for full attention.
    hopper_prefill: HopperPrefill | None = None  # It takes the prefills, if there is one.

    def tokens_per_tile(self, mode: Mode) -> int:
        if self.hopper_prefill and mode == "prefill":
            return self.hopper_prefill.tokens_per_tile
        return _choose_config(mode, self.spec).block_m // self._block_h(mode)

    def prefill_tiles(self, first_row: int, query_lens: list[int]) -> NDArray[np.int32]:
        """Cuts consecutive rows into tiles of (row, the row's tokens after the tile, tokens)."""
        tile_size = self.tokens_per_tile("prefill")
        flat_tiles: list[int] = []
        for row, query_len in enumerate(query_lens, first_row):
            # Slice assignment, since a loop over the tiles would delay a long prefill's launch.
            row_tiles = [row, 0, tile_size] * cdiv(query_len, tile_size)
            row_tiles[1::3] = range(0, query_len, tile_size)
            row_tiles[-1] = (query_len - 1) % tile_size + 1
            flat_tiles += row_tiles
        return np.array(flat_tiles, np.int32).reshape(-1, 3)

    def prefill(
        self,
        tiles: Tensor,
        kv: Tensor,
        sinks: Tensor | None,
        *,
        num_splits: int = 1,
        is_concurrent: bool = False,
    ) -> None:
        """Attends for `prefill_tiles`. With one split, a token has the same bits in any tile.

        Only `hopper_prefill` splits KV. With `is_concurrent`, the launch runs at the same time as
        the attention launch before it.
        """
        if self.hopper_prefill:
            parts = self.hopper_prefill.run(
                tiles, kv, num_splits=num_splits, is_concurrent=is_concurrent
            )
            if parts:
                merge_prefill_parts(parts, self.batch)
            return
        self._launch(
            "prefill",
            kv,
            _Output(self.batch.attended),
            grid=(1, len(tiles)),
            sinks=sinks,
            tiles=tiles,
            is_concurrent=is_concurrent,
        )

    def decode(
        self,
        num_rows: int,
        kv: Tensor,
        sinks: Tensor | None,
        *,
        shared_prefixes: SharedPrefixes | None = None,
        num_decode_rows: Tensor | None = None,
        prefill_tiles: Tensor | None = None,
        num_prefill_splits: int = 1,
    ) -> None:
        """Attends for the batch's first rows, of a token each, and beside them for `prefill_tiles`.

        If `num_rows` is rounded up, `num_decode_rows` begins with the true count. The launches
        run at the same time, as far as they fit on an SM together, so their order matters.
        """
        mode: Mode = "decode"
        num_prefix_splits = 0
        prefix_lens = self.batch.ends  # A placeholder, which is not read.
        if shared_prefixes:
            mode = "suffix"
            num_prefix_tiles = len(shared_prefixes.tiles)
            num_prefix_splits = self._num_splits("shared_prefix", num_prefix_tiles, _MAX_PARTS // 2)
            prefix_lens = shared_prefixes.lengths
        if self.hopper_prefill and self.hopper_prefill.leaves_room and prefill_tiles is not None:
            mode = "beside_prefill"
        num_splits = self._num_splits(mode, num_rows, _MAX_PARTS - num_prefix_splits)
        output = self._decode_output(num_rows, num_splits + num_prefix_splits)

        if shared_prefixes:
            self._launch(
                "shared_prefix",
                kv,
                output,
                grid=(num_prefix_splits, num_prefix_tiles),
                tiles=shared_prefixes.tiles,
                prefix_rows=shared_prefixes.rows,
                is_concurrent=False,
            )
        is_concurrent = shared_prefixes is not None
        prefill_parts = None
        prefill_follows = prefill_tiles is not None and not (self.hopper_prefill or shared_prefixes)
        if prefill_tiles is not None and not prefill_follows:
            if self.hopper_prefill:
                prefill_parts = self.hopper_prefill.run(
                    prefill_tiles,
                    kv,
                    num_splits=num_prefill_splits,
                    is_concurrent=is_concurrent,
                    has_decodes=True,
                )
            else:
                self.prefill(prefill_tiles, kv, sinks, is_concurrent=is_concurrent)
            is_concurrent = True
        self._launch(
            mode,
            kv,
            output,
            grid=(num_splits, num_rows),
            sinks=sinks,
            num_decode_rows=num_decode_rows,
            prefix_lens=prefix_lens,
            is_concurrent=is_concurrent,
            is_last=not prefill_follows,
        )
        if prefill_tiles is not None and prefill_follows:
            self.prefill(prefill_tiles, kv, sinks, is_concurrent=True)
        if output.num_parts > 1:
            self._merge(output, num_rows, num_splits, prefix_lens, num_decode_rows)
        if prefill_parts:
            merge_prefill_parts(prefill_parts, self.batch)

    def _decode_output(self, num_rows: int, num_parts: int) -> _Output:
        attended = self.batch.attended
        if num_parts == 1:
            return _Output(attended)
        shape = (num_rows, self.spec.num_heads, num_parts)
        values = attended.new_empty((*shape, self.spec.value_dim), dtype=torch.float32)
        return _Output(values, lse=values.new_empty(shape), num_parts=num_parts)

    def _block_h(self, mode: Mode) -> int:
        """Returns a program's query heads. With one token they alone fill the dot's 16 rows."""
        if mode in _DECODE_MODES:
            return _MAX_BLOCK_H
        return min(next_power_of_2(self.spec.num_heads // self.spec.num_kv_heads), _MAX_BLOCK_H)

    def _num_head_blocks(self, mode: Mode) -> int:
        """Returns the programs that one split of a row or tile takes."""
        group_size = self.spec.num_heads // self.spec.num_kv_heads
        return self.spec.num_kv_heads * cdiv(group_size, self._block_h(mode))

    def _num_splits(self, mode: Mode, num_rows_or_tiles: int, max_splits: int) -> int:
        min_programs = _choose_config(mode, self.spec).min_programs
        num_programs = num_rows_or_tiles * self._num_head_blocks(mode)
        return min(max(min_programs // num_programs, 1), max_splits)

    def _launch(
        self,
        mode: Mode,
        kv: Tensor,
        output: _Output,
        *,
        grid: tuple[int, int],
        is_concurrent: bool,
        is_last: bool = False,
        sinks: Tensor | None = None,
        tiles: Tensor | None = None,
        num_decode_rows: Tensor | None = None,
        prefix_rows: Tensor | None = None,
        prefix_lens: Tensor | None = None,
    ) -> None:
        """Launches `paged_attention_kernel`. `grid` is the KV splits, and the rows or tiles."""
        spec = self.spec
        batch = self.batch
        page_table = self.slots.pages
        config = _choose_config(mode, spec)
        block_h = self._block_h(mode)
        k_cache = kv[0]
        v_cache = kv[1] if kv.shape[0] > 1 else None
        sm_scale = spec.scale or 1 / math.sqrt(spec.head_dim)
        paged_attention_kernel[(self._num_head_blocks(mode), *grid)](
            batch.queries,
            k_cache,
            v_cache,
            sinks,
            page_table,
            batch.slots,
            batch.ends,
            batch.last,
            batch.lookahead if mode == "prefill" and spec.max_image_tokens else None,
            tiles,
            num_decode_rows,
            prefix_rows,
            prefix_lens,
            output.values,
            output.lse,
            output.num_parts,
            int(is_concurrent),
            int(is_last),
            page_table.stride(0),
            sm_scale,
            MODE="decode" if mode in _DECODE_MODES else mode,
            SOFTCAP=spec.softcap,
            WINDOW=self.window,
            NUM_KV_HEADS=spec.num_kv_heads,
            GROUP_SIZE=spec.num_heads // spec.num_kv_heads,
            ROPE_DIM=spec.head_dim - spec.value_dim,
            V_DIM=spec.value_dim,
            PAGE_SIZE=PAGE_SIZE,
            BLOCK_H=block_h,
            BLOCK_T=config.block_m // block_h,
            BLOCK_N=config.block_n,
            BLOCK_D=next_power_of_2(spec.value_dim),
            USE_INT64_OFFSETS=k_cache.numel() >= 2**31,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            maxnreg=config.max_registers,
            launch_pdl=supports_pdl(),
        )

    def _merge(
        self,
        output: _Output,
        num_rows: int,
        num_splits: int,
        prefix_lens: Tensor,
        num_decode_rows: Tensor | None,
    ) -> None:
        spec = self.spec
        # Three sizes only, so that few kernels are compiled.
        block_p = max(next_power_of_2(output.num_parts), 4) if output.num_parts <= 8 else _MAX_PARTS
        block_h = math.gcd(spec.num_heads, _MAX_PARTS // block_p)
        merge_attention_kernel[(spec.num_heads // block_h, num_rows)](
            output.values,
            output.lse,
            prefix_lens,
            num_decode_rows,
            self.batch.attended,
            num_splits,
            output.num_parts,
            V_DIM=spec.value_dim,
            BLOCK_H=block_h,
            BLOCK_P=block_p,
            BLOCK_D=next_power_of_2(spec.value_dim),
            launch_pdl=supports_pdl(),
        )
