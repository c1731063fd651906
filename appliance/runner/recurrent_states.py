"""A hybrid model's recurrent states on the device: one for each slot, and the snapshots."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import torch

from appliance.config.cache_groups import RecurrentStateSpec, aligned_size
from appliance.kernels.buffers import PagedBatch, zeros
from appliance.kernels.interface import Kernels
from appliance.kernels.recurrent import TILE_TOKENS, LayerState, StateBatch, Tile
from appliance.protocol.plan import Plan, StateLoad


class RecurrentStates:
    """The states of one pipeline stage's recurrent layers, and the kernels that advance them.

    A state is one row of `pool`, over all those layers, so that a single copy moves it.
    """

    def __init__(
        self, spec: RecurrentStateSpec, kernels: Kernels, group: PagedBatch, stage_layers: range
    ) -> None:
        slots, batch, num_pages = group
        num_slots = len(slots.pages)
        device = batch.ends.device
        self._batch = StateBatch(
            slots=batch.slots,
            ends=batch.ends,
            positions=batch.positions,
            locations=batch.locations,
            pages=slots.pages,
            num_pending=torch.zeros_like(batch.ends),
            first_slot_state=num_pages + 1,
            max_drafts=spec.max_drafts,
        )
        self._spec = spec
        self._kernels = kernels
        # The tokens that each slot's matrices have seen. Rows that change none write the last.
        self._lengths = batch.ends.new_zeros(num_slots + 1)

        self._layers = layers = spec.layers_in(stage_layers)
        self._sizes = [aligned_size(each) for layer in layers for each in spec.layer_shapes(layer)]
        self.pool = zeros(self.pool_shape(num_pages), torch.float32, device)
        self.layer_states: dict[int, LayerState] = {}
        self.follow_pool()

    def pool_shape(self, num_pages: int) -> tuple[int, int]:
        """The null page comes first, then the snapshots, and then the slots."""
        return 1 + num_pages + len(self._batch.pages), sum(self._sizes)

    def follow_pool(self) -> None:
        """Makes the layers' views and the kernels' arguments for the pool as it is now."""
        spec = self._spec
        first_slot_state = len(self.pool) - len(self._batch.pages)
        self._batch = replace(self._batch, first_slot_state=first_slot_state)
        self.recurrence = self._kernels.recurrence(spec.mixer, self._batch)
        parts = iter(self.pool.split_with_sizes(self._sizes, dim=1))
        for layer in self._layers:
            tensors = [
                next(parts)[:, : math.prod(shape)].unflatten(1, shape)
                for shape in spec.layer_shapes(layer)
            ]
            ngram_conv = tensors.pop() if layer in spec.ngram_layers else None
            self.layer_states[layer] = LayerState(*tensors)._replace(ngram_conv=ngram_conv)

    def load(self, loads: list[StateLoad]) -> None:
        for slot, page, length in loads:
            self.pool[self._batch.first_slot_state + slot] = self.pool[page]
            self._lengths[slot].fill_(length)

    def plan(self, plan: Plan, num_decode_rows: int, *, is_mixed: bool) -> None:
        """Prepares a step whose batch is on the device. `num_decode_rows` may include padding."""
        if self._batch.max_drafts and plan.slots:
            self._count_pending(len(plan.slots))
        self.recurrence.plan(num_decode_rows, prefill_tiles(plan), is_mixed=is_mixed)

    def _count_pending(self, num_rows: int) -> None:
        """Finds the drafts that were accepted in each row's last step. Only the device knows."""
        slots = self._batch.slots[:num_rows]
        ends = self._batch.ends[:num_rows]
        num_pending = ends - 1 - self._lengths[slots]
        torch.clamp(num_pending, 0, self._batch.max_drafts, out=self._batch.num_pending[:num_rows])
        changes_nothing = ends == 0
        changes_nothing[1:] |= slots[1:] == slots[:-1]  # A draft token's row.
        self._lengths[slots.masked_fill(changes_nothing, -1)] = ends


def prefill_tiles(plan: Plan) -> list[Tile]:
    """Cuts the rows of more than one token into tiles, and at each snapshot."""
    cuts = defaultdict(list)
    for row, length in plan.snapshots:
        cuts[row].append(length - plan.seq_lens[row] + plan.query_lens[row])
    tiles = []
    first_token = plan.num_single_token_rows
    for row in range(plan.num_single_token_rows, len(plan.slots)):
        row_length = plan.query_lens[row]
        for start, stop in pairwise([0, *cuts[row], row_length]):
            for offset in range(start, stop, TILE_TOKENS):
                num_left = stop - offset
                num_tokens = min(TILE_TOKENS, num_left)
                tiles.append(
                    Tile(row, first_token + offset, num_tokens, offset, row_length, num_left)
                )
        first_token += row_length
    return tiles
