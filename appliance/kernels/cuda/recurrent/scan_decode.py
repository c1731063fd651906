"""The scan of decode rows, token by token. A step reads and writes each matrix once."""

import triton
import triton.language as tl

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait
from appliance.kernels.cuda.recurrent.rows import (
    num_decode_rows,
    own_state,
    run_length,
    snapshot_after,
)
from appliance.kernels.cuda.recurrent.scan import (
    gate_offsets,
    head_gates,
    inverse_lengths,
    load_head_weights,
)


@triton.jit
def scan_decode_kernel(scan, rows, BLOCK_V: tl.constexpr, IS_CONCURRENT: tl.constexpr):
    """Replays each row's accepted drafts, takes its certain token, and tries its new drafts.

    With IS_CONCURRENT it runs beside the prefill rows' scan, which has waited for the convolution.

    Grid: (any, heads, blocks of BLOCK_V of a head's values)
    """
    pdl_launch_dependents()
    offs_v = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    offs_k = tl.arange(0, scan.BLOCK_K)[None, :]
    matrix_rows = tl.program_id(1) * scan.VALUE_DIM + offs_v[:, None]
    matrix_ptrs = scan.matrices + matrix_rows * scan.KEY_DIM + offs_k
    mask = (offs_v[:, None] < scan.VALUE_DIM) & (offs_k < scan.KEY_DIM)
    num_rows = num_decode_rows(rows)
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        length = run_length(rows, row, num_rows)
        if length > 0:
            _scan_run(scan, rows, row, length, matrix_ptrs, mask, offs_v, IS_CONCURRENT)
    num_later = 0  # The last program waits in any case, so that the next kernel waits for all.
    for axis in tl.static_range(3):
        num_later += tl.num_programs(axis) - 1 - tl.program_id(axis)
    if num_later == 0:
        pdl_wait()


@triton.jit
def _scan_run(scan, rows, row, length, matrix_ptrs, mask, offs_v, IS_CONCURRENT: tl.constexpr):
    state = own_state(rows, row)
    position = tl.load(rows.positions + row)
    matrix = tl.load(matrix_ptrs + state * scan.STRIDE_STATE, mask=mask & (position > 0), other=0)
    page = snapshot_after(rows, row, position)
    weights = load_head_weights(scan, tl.program_id(1))
    if not IS_CONCURRENT:
        pdl_wait()
    if rows.MAX_DRAFTS:
        num_pending = tl.load(rows.num_pending + row)
        for depth in range(num_pending):
            earlier = position - num_pending + depth
            mixed, decays, strengths = _kept_draft(scan, rows, state, earlier)
            key, value, decay, strength = _load_token(scan, mixed, decays, strengths, offs_v)
            matrix = _update(scan, weights, matrix, key, value, decay, strength)
            _take_snapshot(scan, snapshot_after(rows, row, earlier), matrix, matrix_ptrs, mask)

    matrix, _, _, _, _ = _scan_token(scan, weights, matrix, row, offs_v)
    tl.store(matrix_ptrs + state * scan.STRIDE_STATE, matrix, mask=mask)
    _take_snapshot(scan, page, matrix, matrix_ptrs, mask)

    if rows.MAX_DRAFTS:
        for depth in range(1, length):
            matrix, key, value, decay, strength = _scan_token(
                scan, weights, matrix, row + depth, offs_v
            )
            mixed, decays, strengths = _kept_draft(scan, rows, state, position + depth)
            key_ptrs, mask_k = _key_pointers(scan, mixed + scan.KEYS)
            value_ptrs, mask_v = _value_pointers(scan, mixed + scan.VALUES, offs_v)
            # Programs that share a key or a gate all write the same numbers.
            tl.store(key_ptrs, key, mask=mask_k)
            tl.store(value_ptrs, value, mask=mask_v)
            tl.store(decays, decay)
            tl.store(strengths, strength)


@triton.jit
def _scan_token(scan, weights, matrix, token, offs_v):
    """Takes a token of the batch, and writes its output. Returns the matrix and the inputs."""
    mixed = scan.mixed + token * scan.INPUT_SIZE
    gates = gate_offsets(scan, token, tl.program_id(1))
    key, value, decay, strength = _load_token(
        scan, mixed, scan.decays + gates, scan.strengths + gates, offs_v
    )
    query_ptrs, mask_k = _key_pointers(scan, mixed + scan.QUERIES)
    query = tl.load(query_ptrs, mask=mask_k, other=0).to(tl.float32)
    matrix = _update(scan, weights, matrix, key, value, decay, strength)
    out = tl.sum(matrix * query[None, :], axis=1)
    if scan.IS_DELTA:
        out *= inverse_lengths(query) * scan.QUERY_SCALE
    else:
        out += tl.load(scan.skip + tl.program_id(1)) * value
    out_ptrs, mask_v = _value_pointers(
        scan, scan.out + token * scan.NUM_HEADS * scan.VALUE_DIM, offs_v
    )
    tl.store(out_ptrs, out, mask=mask_v)
    return matrix, key, value, decay, strength


@triton.jit
def _load_token(scan, mixed, decays, strengths, offs_v):
    key_ptrs, mask_k = _key_pointers(scan, mixed + scan.KEYS)
    value_ptrs, mask_v = _value_pointers(scan, mixed + scan.VALUES, offs_v)
    key = tl.load(key_ptrs, mask=mask_k, other=0).to(tl.float32)
    value = tl.load(value_ptrs, mask=mask_v, other=0).to(tl.float32)
    return key, value, tl.load(decays), tl.load(strengths)


@triton.jit
def _update(scan, weights, matrix, key, value, decay, strength):
    log_decay, strength = head_gates(scan, weights, decay, strength)
    matrix *= tl.exp(log_decay)
    if scan.IS_DELTA:
        key *= inverse_lengths(key)
        value -= tl.sum(matrix * key[None, :], axis=1)
    return matrix + (strength * value)[:, None] * key[None, :]


@triton.jit
def _take_snapshot(scan, page, matrix, matrix_ptrs, mask):
    if page > 0:
        tl.store(matrix_ptrs + page * scan.STRIDE_STATE, matrix, mask=mask)


@triton.jit
def _kept_draft(scan, rows, state, position):
    """Returns where a draft's `mixed`, and this head's two gates, wait for the next step."""
    entry = position % (2 * rows.MAX_DRAFTS + 1)
    mixed = scan.drafts + state * scan.STRIDE_STATE + entry * (scan.INPUT_SIZE + 2 * scan.NUM_HEADS)
    decay = mixed + scan.INPUT_SIZE + tl.program_id(1)
    return mixed, decay, decay + scan.NUM_HEADS


@triton.jit
def _key_pointers(scan, first_head):
    offs_k = tl.arange(0, scan.BLOCK_K)
    key_head = tl.program_id(1) // scan.HEADS_PER_KEY
    return first_head + key_head * scan.KEY_DIM + offs_k, offs_k < scan.KEY_DIM


@triton.jit
def _value_pointers(scan, first_head, offs_v):
    return first_head + tl.program_id(1) * scan.VALUE_DIM + offs_v, offs_v < scan.VALUE_DIM
