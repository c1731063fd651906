"""The GPU's attention backend: it plans each step's rows for our kernels or FlashInfer."""

import logging
from time import monotonic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.backoff import Backoff
from appliance.kernels.cuda.flashinfer_prefill import PrefillRows, create_flashinfer_prefill
from appliance.kernels.cuda.hopper_prefill import HopperPrefill, suits_hopper_prefill
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.cuda.triton_attention import SharedPrefixes, TritonAttention
from appliance.kernels.device_profile import device_profile
from appliance.kernels.interface import AttentionGraphKey, Batch, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Prefix, cdiv
from appliance.telemetry.metrics import flashinfer_failure_counter

log = logging.getLogger(__name__)
_ALIGNMENT = 4  # In int32s. Triton compiles again for a pointer that is no multiple of 16 bytes.


class PagedAttention:
    """Attention by our own kernels, with FlashInfer for large prefills that Hopper's cannot take.

    Triton also takes the prefills that FlashInfer does not support, or has just failed to plan.
    """

    def __init__(
        self, slots: Slots, batch: Batch, spec: AttentionSpec, window: int, dtype: torch.dtype
    ) -> None:
        self._batch = batch
        self._device = batch.ends.device
        self._profile = device_profile(self._device)
        hopper_prefill = self._flashinfer = None
        if suits_hopper_prefill(spec, window, dtype):
            hopper_prefill = HopperPrefill(slots, batch, spec)
        else:
            self._flashinfer = create_flashinfer_prefill(batch.queries, spec, window, dtype)
        self._triton = TritonAttention(slots, batch, spec, window, hopper_prefill)
        self._backoff = Backoff()
        self._can_share_prefixes = not (window or spec.mla)

        # Graphs hold the addresses of these two buffers.
        # The rows of the first are `SharedPrefixes.lengths`, `.rows`, and then six for `.tiles`.
        max_rows = cdiv(len(batch.ends), _ALIGNMENT) * _ALIGNMENT
        self._prefix_buffer = batch.ends.new_zeros(8, max_rows)
        # The second has the number of decode rows, and from _ALIGNMENT on, the prefill tiles.
        max_tiles = next_power_of_2(self._profile.triton_prefill_max_tokens)
        self._mixed_buffer = batch.ends.new_zeros(_ALIGNMENT + 3 * max_tiles)

        # The plan of the current step.
        self._prefixes: list[Prefix] = []
        self._shared_prefixes: SharedPrefixes | None = None
        self._num_decode_rows = 0  # Rounded up, if the true count is on the device.
        self._num_decode_rows_on_device: Tensor | None = None
        self._prefill_tiles: Tensor | None = None
        self._num_prefill_splits = 1
        self._last_tiles: Tensor | None = None  # Each row's, in a step that no graph holds.
        self._flashinfer_queries_and_output: tuple[Tensor, Tensor] | None = None
        self._deferred_prefill: PrefillRows | None = None  # For FlashInfer to plan, after a wait.
        self._layers_until_plan = 0

    def plan(
        self,
        num_decode_rows: int,
        counts: list[int],
        ends: list[int],
        pages: list[list[int]],
        prefixes: list[Prefix],
        *,
        looks_ahead: bool = False,
    ) -> AttentionGraphKey | None:
        if self._can_share_prefixes and prefixes != self._prefixes:
            self._shared_prefixes = self._upload_prefixes(prefixes) if prefixes else None
            self._prefixes = prefixes
        prefix_key = (len(self._shared_prefixes.tiles),) if self._shared_prefixes else ()
        self._num_decode_rows = num_decode_rows
        self._num_decode_rows_on_device = None
        self._prefill_tiles = self._last_tiles = None
        self._num_prefill_splits = 1
        self._flashinfer_queries_and_output = None
        self._deferred_prefill = None
        if not counts:
            return prefix_key
        prefill = PrefillRows(query_lens=counts, seq_lens=ends, pages=pages)
        if sum(counts) <= self._profile.triton_prefill_max_tokens:
            return self._plan_small_prefill(prefill) + prefix_key
        if looks_ahead and self._triton.spec.max_image_tokens:
            self._plan_triton_prefill(prefill)
        else:
            self._plan_large_prefill(prefill)
        return None

    def run(self, kv: Tensor, sinks: Tensor | None, *, last_tokens_only: bool = False) -> None:
        if self._deferred_prefill and self._layers_until_plan == 0:
            self._plan_flashinfer_prefill(self._deferred_prefill)
        self._layers_until_plan -= 1
        tiles = self._prefill_tiles
        if last_tokens_only and self._last_tiles is not None:
            tiles = self._last_tiles
        if self._num_decode_rows:
            self._triton.decode(
                self._num_decode_rows,
                kv,
                sinks,
                shared_prefixes=self._shared_prefixes,
                num_decode_rows=self._num_decode_rows_on_device,
                prefill_tiles=tiles,
                num_prefill_splits=self._num_prefill_splits,
            )
        elif tiles is not None:
            self._triton.prefill(tiles, kv, sinks, num_splits=self._num_prefill_splits)
        if self._flashinfer and self._flashinfer_queries_and_output:
            queries, output = self._flashinfer_queries_and_output
            self._flashinfer.run(queries, output, kv)

    def _plan_small_prefill(self, prefill: PrefillRows) -> AttentionGraphKey:
        """Gives the prefill rows to our kernels, in launches that a graph can hold.

        Both grids are rounded up to a power of two, so that graphs are few. The kernels read the
        true sizes on the device.
        """
        tiles = self._tiles(prefill)
        num_tiles = next_power_of_2(len(tiles))
        on_host = np.zeros(_ALIGNMENT + 3 * num_tiles, np.int32)
        on_host[0] = self._num_decode_rows
        on_host[_ALIGNMENT:].reshape(-1, 3)[: len(tiles)] = tiles
        on_device = self._mixed_buffer[: len(on_host)]
        on_device.copy_(upload(on_host, self._device))
        self._num_decode_rows_on_device = on_device
        self._prefill_tiles = on_device[_ALIGNMENT:].view(num_tiles, 3)
        if self._num_decode_rows:
            rounded = next_power_of_2(self._num_decode_rows)
            self._num_decode_rows = min(rounded, len(self._batch.ends))
        hopper_prefill = self._triton.hopper_prefill
        if hopper_prefill and max(prefill.seq_lens) > self._profile.prefill_split_min_keys:
            self._num_prefill_splits = hopper_prefill.num_splits(num_tiles)
        return self._num_decode_rows, num_tiles, self._num_prefill_splits

    def _plan_large_prefill(self, prefill: PrefillRows) -> None:
        if not (self._flashinfer and self._backoff.may_retry(monotonic())):
            self._plan_triton_prefill(prefill)
            return
        num_pairs = prefill.num_query_key_pairs() * self._triton.spec.num_heads
        if num_pairs > self._profile.flashinfer_plan_overlap_max_pairs:
            self._plan_flashinfer_prefill(prefill)
            return
        # Triton takes the first layers, so that the device has work while FlashInfer plans.
        self._deferred_prefill = prefill
        self._layers_until_plan = self._profile.flashinfer_plan_overlap_layers
        self._plan_triton_prefill(prefill)

    def _plan_triton_prefill(self, prefill: PrefillRows) -> None:
        tiles = self._tiles(prefill)
        # Not needed here, but with it the decodes run on the kernels of a small mixed step.
        self._num_decode_rows_on_device = upload([self._num_decode_rows], self._device)
        self._prefill_tiles = upload(tiles, self._device)
        self._last_tiles = upload(tiles[tiles[:, 1] == 0], self._device)

    def _tiles(self, prefill: PrefillRows) -> NDArray[np.int32]:
        """Returns the prefill rows' tiles, those with the most keys first."""
        tiles = self._triton.prefill_tiles(self._num_decode_rows, prefill.query_lens)
        if len(prefill.seq_lens) == 1:
            return tiles
        seq_lens = np.array(prefill.seq_lens)[tiles[:, 0] - self._num_decode_rows]
        return tiles[np.argsort(tiles[:, 1] - seq_lens)]

    def _plan_flashinfer_prefill(self, prefill: PrefillRows) -> None:
        """Gives the prefill rows to FlashInfer, or to Triton if FlashInfer cannot plan them."""
        assert self._flashinfer
        self._deferred_prefill = None
        self._prefill_tiles = self._last_tiles = None
        started_at = monotonic()
        try:
            self._flashinfer.plan(prefill)
        except Exception as error:  # It lacks memory or workspace, or cannot compile for this GPU.
            pause = self._backoff.record_failure(started_at, monotonic())
            flashinfer_failure_counter().inc()
            log.warning(
                "FlashInfer failed, so prefill attention runs on Triton for %d s: %s", pause, error
            )
            self._plan_triton_prefill(prefill)
            return
        if self._backoff.num_failures:
            log.info("Prefill attention runs on FlashInfer again")
        self._backoff.record_success()
        batch = self._batch
        tokens = slice(self._num_decode_rows, self._num_decode_rows + sum(prefill.query_lens))
        self._flashinfer_queries_and_output = batch.queries[tokens], batch.attended[tokens]

    def _upload_prefixes(self, prefixes: list[Prefix]) -> SharedPrefixes:
        """Cuts each group into tiles, and copies the tables to their buffer on the device."""
        tile_size = self._triton.tokens_per_tile("shared_prefix")
        on_host = np.zeros(self._prefix_buffer.shape, np.int32)
        grouped_rows: list[int] = []
        flat_tiles: list[int] = []
        for length, rows in prefixes:
            on_host[0, rows] = length
            for start in range(0, len(rows), tile_size):
                flat_tiles += [len(grouped_rows) + start, length, min(tile_size, len(rows) - start)]
            grouped_rows += rows
        on_host[1, : len(grouped_rows)] = grouped_rows
        on_host[2:].reshape(-1)[: len(flat_tiles)] = flat_tiles
        on_device = self._prefix_buffer
        on_device.copy_(upload(on_host, self._device))
        num_tiles = next_power_of_2(len(flat_tiles) // 3)  # So that graphs are few.
        return SharedPrefixes(
            lengths=on_device[0], rows=on_device[1], tiles=on_device[2:].view(-1, 3)[:num_tiles]
        )
