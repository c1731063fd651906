"""The recurrent layers' convolution and scan: token by token for decodes, by tiles for prefills."""

from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.recurrent import GatedDeltaSpec, Mamba2Spec, RecurrentSpec
from appliance.kernels.recurrent import (
    L2_NORM_EPS,
    Columns,
    LayerState,
    ScanInputs,
    ScanWeights,
    StateBatch,
    Tile,
    has_activation,
    input_offsets,
)
from appliance.protocol.plan import NULL_PAGE, PAGE_SIZE


class _Run(NamedTuple):
    """One sequence's tokens in a step: a prefill row, or a decode row and its drafts."""

    slot: int
    first_token: int
    num_tokens: int
    position: int
    num_pending: int = 0
    tiles: tuple[Tile, ...] = ()  # A decode has none.


class _Tokens(NamedTuple):
    """The tokens that are no padding, each with what the convolution needs of its run."""

    indices: Tensor
    states: Tensor
    positions: Tensor
    num_before: Tensor  # In its run.
    num_after: Tensor


class _Heads(NamedTuple):
    """A scan's inputs in float32, by head and then by token."""

    queries: Tensor  # [heads, tokens, key_dim]
    keys: Tensor
    values: Tensor  # [heads, tokens, value_dim]
    log_decays: Tensor  # [heads, tokens, 1]
    strengths: Tensor

    def tokens(self, start: int, count: int) -> "_Heads":
        return _Heads(*(tensor[:, start : start + count] for tensor in self))


class Recurrence:
    """The reference `Recurrence`. It reads the batch on the host, and so has no graphs."""

    def __init__(self, spec: RecurrentSpec, batch: StateBatch) -> None:
        self._spec = spec
        self._batch = batch
        self._runs: list[_Run] = []
        self._tokens = self._list_tokens()

    def plan(self, num_decode_rows: int, tiles: list[Tile], *, is_mixed: bool) -> None:
        batch = self._batch
        slots = batch.slots.tolist()
        ends = batch.ends.tolist()
        num_pending = batch.num_pending.tolist()
        self._runs = []
        real_rows = (row for row in range(num_decode_rows) if ends[row])
        for slot, same_slot in groupby(real_rows, key=slots.__getitem__):
            row, *drafts = same_slot
            self._runs.append(_Run(slot, row, 1 + len(drafts), ends[row] - 1, num_pending[row]))
        for row, same_row in groupby(tiles, key=lambda tile: tile.row):
            own = tuple(same_row)
            length = own[0].row_length
            position = ends[row] - length
            self._runs.append(_Run(slots[row], own[0].first_token, length, position, tiles=own))
        self._tokens = self._list_tokens()

    def conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: LayerState,
        columns: Columns | None = None,
    ) -> Tensor:  # fmt: skip
        indices, states, positions, num_before, num_after = self._tokens
        ring = state.conv
        ring_size = ring.shape[1]
        width = weight.shape[2]
        x = x.index_select(1, columns.indices) if columns else x[:, : len(weight)]
        inputs = x[indices].float()
        total = inputs * weight[:, 0, -1]
        for lag in range(1, width):
            earlier = inputs.roll(lag, 0)
            at = (num_before < lag).nonzero()[:, 0]
            remembered = ring[states[at], (positions[at] - lag) % ring_size]
            earlier[at] = torch.where(positions[at, None] >= lag, remembered, 0)
            total += earlier * weight[:, 0, -1 - lag]

        is_latest = num_after < ring_size
        ring[states[is_latest], positions[is_latest] % ring_size] = inputs[is_latest]
        pages = self._batch.locations[indices] // PAGE_SIZE
        is_saved = (pages != NULL_PAGE) & (positions % PAGE_SIZE > PAGE_SIZE - width)
        ring[pages[is_saved], positions[is_saved] % ring_size] = inputs[is_saved]

        if bias is not None:
            total += bias
        out = x.new_zeros(x.shape)
        out[indices] = (F.silu(total) if has_activation(self._spec) else total).to(x.dtype)
        return out

    def scan(self, inputs: ScanInputs, weights: ScanWeights, state: LayerState) -> Tensor:
        assert state.matrix is not None
        strengths = inputs.decays if inputs.strengths is None else inputs.strengths
        gates = inputs.decays.flatten(1), strengths.flatten(1)
        joined = torch.cat([inputs.mixed, *gates], dim=1).float()
        heads = self._by_head(joined, weights)
        out = torch.zeros_like(heads.values)
        for run in self._runs:
            matrix = state.matrix[self._batch.first_slot_state + run.slot]
            if run.position == 0:
                matrix.zero_()
            if not run.tiles:
                self._decode(run, joined, heads, weights, state, out)
            for tile in run.tiles:
                own = heads.tokens(tile.first_token, tile.num_tokens)
                out.narrow(1, tile.first_token, tile.num_tokens).copy_(self._advance(matrix, own))
                self._save(run.slot, run.position + tile.row_offset + tile.num_tokens, state.matrix)
        if weights.skip is not None:
            out += weights.skip[:, None, None] * heads.values
        by_token: Tensor = out.transpose(0, 1).flatten(1)
        return by_token.to(inputs.mixed.dtype).contiguous()

    def _decode(
        self,
        run: _Run,
        joined: Tensor,
        heads: _Heads,
        weights: ScanWeights,
        state: LayerState,
        out: Tensor,
    ) -> None:
        """Replays the accepted drafts, takes the certain token, and tries the new drafts."""
        assert state.matrix is not None
        index = self._batch.first_slot_state + run.slot
        matrix = state.matrix[index]
        for position in range(run.position - run.num_pending, run.position):
            assert state.drafts is not None
            kept = state.drafts[index, position % state.drafts.shape[1]]
            self._advance(matrix, self._by_head(kept[None], weights))
            self._save(run.slot, position + 1, state.matrix)
        token = run.first_token
        out[:, token : token + 1] = self._advance(matrix, heads.tokens(token, 1))
        self._save(run.slot, run.position + 1, state.matrix)
        if run.num_tokens == 1:
            return
        assert state.drafts is not None
        matrix = matrix.clone()
        for depth in range(1, run.num_tokens):
            token = run.first_token + depth
            out[:, token : token + 1] = self._advance(matrix, heads.tokens(token, 1))
            state.drafts[index, (run.position + depth) % state.drafts.shape[1]] = joined[token]

    def _save(self, slot: int, length: int, matrices: Tensor) -> None:
        """Takes a snapshot of a slot's matrix, if a page is given for this length."""
        if length % PAGE_SIZE == 0:
            page = int(self._batch.pages[slot, length // PAGE_SIZE - 1])
            if page != NULL_PAGE:
                matrices[page] = matrices[self._batch.first_slot_state + slot]

    def _by_head(self, joined: Tensor, weights: ScanWeights) -> _Heads:
        spec = self._spec
        assert isinstance(spec, GatedDeltaSpec | Mamba2Spec)
        scan = spec.scan
        offsets = input_offsets(spec)

        def heads_at(offset: int, num_heads: int, dim: int) -> Tensor:
            heads: Tensor = joined.narrow(1, offset, num_heads * dim).unflatten(1, (num_heads, dim))
            return heads.transpose(0, 1).repeat_interleave(scan.num_heads // num_heads, dim=0)

        queries = heads_at(offsets.queries, scan.num_key_heads, scan.key_dim)
        keys = heads_at(offsets.keys, scan.num_key_heads, scan.key_dim)
        decays, strengths = joined[:, scan.input_size :].chunk(2, dim=1)
        time_steps = F.softplus(decays + weights.step_bias)
        if isinstance(spec, Mamba2Spec):
            strengths = time_steps = time_steps.clamp(spec.min_time_step, spec.max_time_step)
        else:
            strengths = strengths.sigmoid()
            queries = _unit_length(queries) * scan.key_dim**-0.5
            keys = _unit_length(keys)
        return _Heads(
            queries=queries,
            keys=keys,
            values=heads_at(offsets.values, scan.num_heads, scan.value_dim),
            log_decays=(-weights.log_rates.exp() * time_steps).T[:, :, None],
            strengths=strengths.T[:, :, None],
        )

    def _advance(self, matrix: Tensor, heads: _Heads) -> Tensor:
        """Takes some tokens into `matrix` at once, and returns their outputs."""
        queries, keys, values, log_decays, strengths = heads
        since_start = log_decays.cumsum(1)
        between = (since_start - since_start.mT).tril().exp().tril()  # From a token to a later one.
        if isinstance(self._spec, GatedDeltaSpec):
            # Each update depends on the earlier ones, which makes a triangular system.
            recalled = since_start.exp() * (keys @ matrix.mT)
            updates = torch.linalg.solve_triangular(
                strengths * between * (keys @ keys.mT),
                strengths * (values - recalled),
                upper=False,
                unitriangular=True,
            )
        else:
            updates = strengths * values
        out: Tensor = since_start.exp() * (queries @ matrix.mT)
        out += (between * (queries @ keys.mT)) @ updates
        matrix.mul_(since_start[:, -1:].exp())
        matrix.baddbmm_((between[:, -1, :, None] * updates).mT, keys)
        return out

    def _list_tokens(self) -> _Tokens:
        rows = [
            (
                run.first_token + offset,
                self._batch.first_slot_state + run.slot,
                run.position + offset,
                offset,
                run.num_tokens - 1 - offset,
            )
            for run in self._runs
            for offset in range(run.num_tokens)
        ]
        table = torch.tensor(rows, dtype=torch.int64, device=self._batch.ends.device)
        return _Tokens(*table.view(-1, len(_Tokens._fields)).unbind(1))


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)
