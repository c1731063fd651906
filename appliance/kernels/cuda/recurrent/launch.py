"""Launches the recurrent kernels. Their tiles were timed on Hopper, with Qwen3.5's heads."""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from appliance.config.recurrent import GatedDeltaSpec, Mamba2Spec, RecurrentSpec
from appliance.kernels.cuda.pdl import supports_pdl
from appliance.kernels.cuda.recurrent.conv import Conv, conv_decode_kernel, conv_prefill_kernel
from appliance.kernels.cuda.recurrent.rows import Rows
from appliance.kernels.cuda.recurrent.scan import Scan
from appliance.kernels.cuda.recurrent.scan_decode import scan_decode_kernel
from appliance.kernels.cuda.recurrent.scan_prefill import (
    TileTerms,
    scan_rows_kernel,
    scan_tiles_kernel,
)
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.cuda.target import HOPPER, major_capability
from appliance.kernels.recurrent import (
    TILE_TOKENS,
    Columns,
    LayerState,
    ScanInputs,
    ScanWeights,
    StateBatch,
    Tile,
    has_activation,
    input_offsets,
)
from appliance.kernels.upload import upload
from appliance.protocol.plan import PAGE_SIZE, cdiv

_ALIGNMENT = 4  # In int32s.
_VECTOR_SIZE = 8  # The elements of a thread's widest load.
_MIN_DOT_SIZE = 16
# In a mixed step, the rows that a grid takes at once. A program with no row ends at once.
_DECODE_PROGRAMS = 32
_PREFILL_PROGRAMS = 4
_SPARE_TILES = 4  # Rows end inside tiles, and so do snapshots.


class _Tuning(NamedTuple):
    """The launch options of one kernel."""

    block: int  # A program's channels, or its values of one head.
    num_warps: int


_CONV_DECODE = _Tuning(256, 2)
_CONV_PREFILL = _Tuning(32, 4)
_SCAN_DECODE = _Tuning(8, 1)
_SCAN_ROWS = _Tuning(32, 4)
# For keys of more than 128. With the tiles above, Triton 3.6 gave them wrong results on Hopper.
_WIDE_SCAN_ROWS = _Tuning(64, 8)


class TritonRecurrence:
    """The GPU's `Recurrence`. Its kernels read the numbers of rows and tiles on the device."""

    def __init__(self, spec: RecurrentSpec, batch: StateBatch) -> None:
        self._spec = spec
        self._is_mixed = False
        max_rows = len(batch.ends)
        max_tiles = 2 * (len(batch.positions) // PAGE_SIZE + max_rows)
        self._tiles_start = cdiv(_ALIGNMENT + max_rows + 1, _ALIGNMENT) * _ALIGNMENT
        # Graphs hold its address. It has `Rows.counts`, `.first_tiles` and `.tiles`.
        self._table = batch.ends.new_zeros(self._tiles_start + max_tiles * len(Tile._fields))
        self._mixed_rows = Rows(
            slots=batch.slots,
            ends=batch.ends,
            positions=batch.positions,
            locations=batch.locations,
            pages=batch.pages,
            num_pending=batch.num_pending,
            counts=self._table,
            first_tiles=self._table[_ALIGNMENT:],
            tiles=self._table[self._tiles_start :],
            stride_pages=batch.pages.stride(0),
            first_slot_state=batch.first_slot_state,
            MAX_DRAFTS=tl.constexpr(batch.max_drafts),
            BLOCK_RUN=tl.constexpr(next_power_of_2(1 + batch.max_drafts)),
        )
        self._decode_rows = self._mixed_rows._replace(counts=None)
        self._outputs: dict[int, Tensor] = {}  # By width.

    def plan(self, num_decode_rows: int, tiles: list[Tile], *, is_mixed: bool) -> None:
        self._is_mixed = is_mixed
        if not is_mixed:
            return
        first_tiles = [index for index, tile in enumerate(tiles) if tile.row_offset == 0]
        on_host = np.zeros(self._tiles_start + len(tiles) * len(Tile._fields), np.int32)
        on_host[:3] = num_decode_rows, len(first_tiles), len(tiles)
        on_host[_ALIGNMENT:][: len(first_tiles) + 1] = [*first_tiles, len(tiles)]
        on_host[self._tiles_start :] = np.ravel(tiles)
        self._table[: len(on_host)].copy_(upload(on_host, self._table.device))

    def conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: LayerState,
        columns: Columns | None = None,
    ) -> Tensor:  # fmt: skip
        num_tokens = len(x)
        channels = len(weight)
        ring_size = state.conv.shape[1]
        conv = Conv(
            x=x,
            columns=columns.indices if columns else None,
            weight=weight,
            bias=bias,
            rings=state.conv,
            out=self._output(x, channels),
            RUN=tl.constexpr(math.gcd(columns.run, _VECTOR_SIZE) if columns else _VECTOR_SIZE),
            STRIDE_X=tl.constexpr(x.stride(0)),
            STRIDE_STATE=tl.constexpr(state.conv.stride(0)),
            CHANNELS=tl.constexpr(channels),
            WIDTH=tl.constexpr(weight.shape[2]),
            RING=tl.constexpr(ring_size),
            BLOCK_RING=tl.constexpr(next_power_of_2(ring_size)),
            HAS_SILU=tl.constexpr(has_activation(self._spec)),
        )
        rows, num_programs = self._decode_launch(num_tokens)
        conv_decode_kernel[(num_programs, cdiv(channels, _CONV_DECODE.block))](
            conv,
            rows,
            BLOCK_C=_CONV_DECODE.block,
            num_warps=_CONV_DECODE.num_warps,
            launch_pdl=supports_pdl(),
        )
        if self._is_mixed:
            conv_prefill_kernel[(_tile_programs(num_tokens), cdiv(channels, _CONV_PREFILL.block))](
                conv,
                rows,
                BLOCK_T=TILE_TOKENS,
                BLOCK_C=_CONV_PREFILL.block,
                num_warps=_CONV_PREFILL.num_warps,
                launch_pdl=supports_pdl(),
            )
        return conv.out

    def scan(self, inputs: ScanInputs, weights: ScanWeights, state: LayerState) -> Tensor:
        spec = self._spec
        assert isinstance(spec, GatedDeltaSpec | Mamba2Spec)
        out = self._output(inputs.mixed, spec.scan.value_size)
        scan = _scan_argument(spec, inputs, weights, state, out)
        num_tokens = len(inputs.mixed)
        num_heads = spec.scan.num_heads
        value_dim = spec.scan.value_dim
        if self._is_mixed:  # It is bound by latency, and so leaves the memory to the decode rows.
            self._scan_prefill_rows(spec, scan)
        rows, num_programs = self._decode_launch(num_tokens)
        scan_decode_kernel[(num_programs, num_heads, cdiv(value_dim, _SCAN_DECODE.block))](
            scan,
            rows,
            BLOCK_V=_SCAN_DECODE.block,
            IS_CONCURRENT=self._is_mixed,
            num_warps=_SCAN_DECODE.num_warps,
            launch_pdl=supports_pdl(),
        )
        return scan.out

    def _scan_prefill_rows(self, spec: GatedDeltaSpec | Mamba2Spec, scan: Scan) -> None:
        rows = self._mixed_rows
        num_tokens = len(scan.out)
        num_heads = spec.scan.num_heads
        value_dim = spec.scan.value_dim
        scores = scan.out.new_empty(num_tokens, num_heads, TILE_TOKENS)
        terms = TileTerms(
            factors=scores.new_empty(num_tokens, num_heads, 4, dtype=torch.float32),
            scores=scores,
            solutions=torch.empty_like(scores) if isinstance(spec, GatedDeltaSpec) else None,
        )
        scan_tiles_kernel[(_tile_programs(num_tokens), num_heads)](
            scan, rows, terms, num_stages=1, launch_pdl=supports_pdl()
        )
        tuning = _SCAN_ROWS if spec.scan.key_dim <= 128 else _WIDE_SCAN_ROWS
        has_room = major_capability() == HOPPER and spec.scan.key_dim <= 128
        scan_rows_kernel[(_PREFILL_PROGRAMS, num_heads, cdiv(value_dim, tuning.block))](
            scan,
            rows,
            terms,
            BLOCK_V=tuning.block,
            num_warps=tuning.num_warps,
            STAGES=3 if has_room else 1,
            launch_pdl=supports_pdl(),
        )

    def _output(self, like: Tensor, width: int) -> Tensor:
        """The kernels skip padding, where fresh memory could hold NaN. So all layers share this."""
        if width not in self._outputs:
            self._outputs[width] = like.new_zeros(len(self._mixed_rows.positions), width)
        return self._outputs[width][: len(like)]

    def _decode_launch(self, num_tokens: int) -> tuple[Rows, int]:
        """Returns the step's rows, and the size of a decode kernel's first axis."""
        if self._is_mixed:
            return self._mixed_rows, min(num_tokens, _DECODE_PROGRAMS)
        return self._decode_rows, num_tokens


def _tile_programs(num_tokens: int) -> int:
    return num_tokens // TILE_TOKENS + _SPARE_TILES


def _scan_argument(
    spec: GatedDeltaSpec | Mamba2Spec,
    inputs: ScanInputs,
    weights: ScanWeights,
    state: LayerState,
    out: Tensor,
) -> Scan:
    shape = spec.scan
    offsets = input_offsets(spec)
    strengths = inputs.decays if inputs.strengths is None else inputs.strengths
    assert state.matrix is not None
    limits = 0.0, math.inf
    if isinstance(spec, Mamba2Spec):
        limits = float(spec.min_time_step), float(spec.max_time_step or math.inf)
    return Scan(
        mixed=inputs.mixed,
        decays=inputs.decays,
        strengths=strengths,
        log_rates=weights.log_rates,
        step_bias=weights.step_bias,
        skip=weights.skip,
        matrices=state.matrix,
        drafts=state.drafts,
        out=out,
        STRIDE_GATES=tl.constexpr(inputs.decays.stride(0)),
        STRIDE_PART=tl.constexpr(inputs.decays.stride(-2)),
        HEADS_PER_PART=tl.constexpr(inputs.decays.shape[-1]),
        STRIDE_STATE=tl.constexpr(state.matrix.stride(0)),
        IS_DELTA=tl.constexpr(isinstance(spec, GatedDeltaSpec)),
        NUM_HEADS=tl.constexpr(shape.num_heads),
        HEADS_PER_KEY=tl.constexpr(shape.num_heads // shape.num_key_heads),
        KEY_DIM=tl.constexpr(shape.key_dim),
        VALUE_DIM=tl.constexpr(shape.value_dim),
        INPUT_SIZE=tl.constexpr(shape.input_size),
        QUERIES=tl.constexpr(offsets.queries),
        KEYS=tl.constexpr(offsets.keys),
        VALUES=tl.constexpr(offsets.values),
        QUERY_SCALE=tl.constexpr(shape.key_dim**-0.5),
        MIN_TIME_STEP=tl.constexpr(limits[0]),
        MAX_TIME_STEP=tl.constexpr(limits[1]),
        BLOCK_K=tl.constexpr(max(next_power_of_2(shape.key_dim), _MIN_DOT_SIZE)),
    )
