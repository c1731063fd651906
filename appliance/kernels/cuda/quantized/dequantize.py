"""Triton functions that load a block of a quantized weight, and convert it to 16 bits.

The 4-bit formats would be bound by this conversion, not by memory, if it went value by value. So
it works on pairs of 16-bit floats in one register, which it builds from the codes' bits.
"""

import triton
import triton.language as tl

# In bfloat16, an E2M1 code's bits are read as they are, which gives its value times 2^-126. Its
# scale makes up for all of that but 2^-32, since it would overflow.
_FP4_SCALE_EXPONENT = tl.constexpr(126 - 32)


@triton.jit
def load_block(weight, expert, rows, start_k, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr):
    """Returns [rows, BLOCK_K] of the weight, short of the factors that `row_factors` gives.

    Columns past the row's end hold finite values.
    """
    ROW_BYTES: tl.constexpr = weight.K * weight.BITS // 8
    row_ptrs = weight.codes + (rows + expert * weight.N).to(tl.int64)[:, None] * ROW_BYTES
    if weight.IS_SHUFFLED:
        word_ptrs = row_ptrs.to(tl.pointer_type(tl.int32))
        words = load_columns(word_ptrs, start_k // 8, weight.K // 8, BLOCK_K // 8)
        if _converts_pairs(weight.CODE_TYPE, weight.IS_SHUFFLED, DTYPE):
            values = _convert_pairs(words, weight, expert, rows, start_k, DTYPE)
        else:
            halves = tl.join(words, words >> 16)
            codes = _unshuffle(halves, halves >> 4, halves >> 8, halves >> 12) & 15
            values = _convert_values(codes, weight, expert, rows, start_k).to(DTYPE)
    else:
        if weight.BITS == 4:
            packed = load_columns(row_ptrs, start_k // 2, ROW_BYTES, BLOCK_K // 2)
            codes = tl.interleave(packed & 15, packed >> 4)
        else:
            codes = load_columns(row_ptrs, start_k, ROW_BYTES, BLOCK_K)
        values = _convert_values(codes, weight, expert, rows, start_k).to(DTYPE)
    return values


@triton.jit
def row_factors(weight, expert, rows, DTYPE: tl.constexpr):
    """Returns what each row of `load_block` must still be multiplied by, in float32."""
    factors = tl.full(rows.shape, 1, tl.float32)
    if weight.GROUP_SIZE == 0:
        factors = tl.load(weight.scales + expert * weight.N + rows).to(tl.float32)
    if weight.row_scales is not None:
        factors = tl.load(weight.row_scales + expert * weight.N + rows)
    if weight.zeros is None and _converts_pairs(weight.CODE_TYPE, weight.IS_SHUFFLED, DTYPE):
        factors *= 2.0 ** (126 - _FP4_SCALE_EXPONENT)
    return factors


@triton.jit
def load_columns(row_ptrs, start, LENGTH: tl.constexpr, BLOCK: tl.constexpr):
    """Loads [rows, BLOCK] from column `start` on, with zeros past LENGTH."""
    columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)[None, :]
    if LENGTH % BLOCK:
        values = tl.load(row_ptrs + columns, mask=columns < LENGTH, other=0.0)
    else:
        values = tl.load(row_ptrs + columns)
    return values


@triton.constexpr_function
def _converts_pairs(code_type, is_shuffled, dtype):
    """Whether the fast conversion applies. Float16 has too few exponents for E2M1's."""
    return is_shuffled and (dtype == tl.bfloat16 or (dtype == tl.float16 and code_type == "uint4"))


@triton.jit
def _load_by_group(
    ptr, weight, expert, rows, start_k, BLOCK_K: tl.constexpr, NUM_COLUMNS: tl.constexpr
):
    """Loads a block's scales or zero points, and repeats each to fill [rows, NUM_COLUMNS]."""
    GROUP_SIZE: tl.constexpr = weight.GROUP_SIZE if weight.GROUP_SIZE else weight.K
    NUM_GROUPS: tl.constexpr = (weight.K + GROUP_SIZE - 1) // GROUP_SIZE
    # The largest power of two that divides both sizes: so many columns are surely in one group.
    # With one run in a block, Triton would move the converted values through shared memory.
    SIZES: tl.constexpr = weight.GROUP_SIZE | BLOCK_K // 2
    RUN: tl.constexpr = SIZES & -SIZES
    DTYPE: tl.constexpr = ptr.dtype.element_ty
    PER_WORD: tl.constexpr = 32 // DTYPE.primitive_bitwidth
    groups = (start_k + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN) // GROUP_SIZE
    if weight.K % BLOCK_K:
        groups = tl.minimum(groups, NUM_GROUPS - 1)
    groups += expert * NUM_GROUPS
    if PER_WORD > 1 and weight.N % PER_WORD == 0:
        # Triton pipelines no load of fewer than four bytes, so this takes the word around a value.
        word_ptrs = ptr.to(tl.pointer_type(tl.int32)) + groups * (weight.N // PER_WORD)
        words = tl.load(word_ptrs + rows[:, None] // PER_WORD)
        bits = words >> (rows[:, None] % PER_WORD * DTYPE.primitive_bitwidth)
        values = bits.to(tl.uint8 if PER_WORD == 4 else tl.uint16).to(DTYPE, bitcast=True)
    else:
        values = tl.load(ptr + groups * weight.N + rows[:, None])
    repeated = values[:, :, None].broadcast_to(
        rows.shape[0], BLOCK_K // RUN, NUM_COLUMNS * RUN // BLOCK_K
    )
    return repeated.reshape(rows.shape[0], NUM_COLUMNS)


@triton.jit
def _convert_values(codes, weight, expert, rows, start_k):
    """Converts [rows, columns] of codes to float32, one by one."""
    BLOCK_K: tl.constexpr = codes.shape[1]
    if weight.CODE_TYPE == "fp8":
        values = _from_e4m3(codes)
    elif (
        weight.BITS == 4 and weight.zeros is None
    ):  # 0, 0.5, 1, 1.5, 2, 3, 4 and 6, then their negatives.
        index = (codes & 7).to(tl.float32)
        magnitudes = tl.maximum(tl.maximum(index / 2, index - 2), 2 * index - 8)
        values = tl.where(codes < 8, magnitudes, -magnitudes)
    else:
        values = codes.to(tl.float32)
    if weight.zeros is not None:
        values -= _load_by_group(weight.zeros, weight, expert, rows, start_k, BLOCK_K, BLOCK_K)
    if weight.GROUP_SIZE:
        scales = _load_by_group(weight.scales, weight, expert, rows, start_k, BLOCK_K, BLOCK_K)
        if weight.CODE_TYPE == "mxfp4":  # E8M0 is a float32's exponent.
            scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        elif weight.CODE_TYPE == "nvfp4":
            scales = _from_e4m3(scales)
        values *= scales.to(tl.float32)
    return values


@triton.jit
def _from_e4m3(codes):
    """Converts bytes to float32. Before Ada, their bits are read as a float16 of 2^-8 the value."""
    if tl.target_info.cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@triton.jit
def _convert_pairs(words, weight, expert, rows, start_k, DTYPE: tl.constexpr):
    """Converts [rows, words] of shuffled codes, two at a time."""
    NUM_WORDS: tl.constexpr = words.shape[1]
    BLOCK_K: tl.constexpr = 8 * NUM_WORDS
    zeros = None
    if weight.zeros is not None:
        zeros = _load_by_group(weight.zeros, weight, expert, rows, start_k, BLOCK_K, NUM_WORDS)
    if weight.GROUP_SIZE == 16:  # A word's last two pairs belong to the next group.
        scales = _load_by_group(
            weight.scales, weight, expert, rows, start_k, BLOCK_K, 2 * NUM_WORDS
        )
        scales = scales.reshape(rows.shape[0], NUM_WORDS // 4, 2, 4).permute(0, 1, 3, 2)
        early_scales, late_scales = scales.reshape(rows.shape[0], NUM_WORDS, 2).split()
    else:
        early_scales = _load_by_group(
            weight.scales, weight, expert, rows, start_k, BLOCK_K, NUM_WORDS
        )
        late_scales = early_scales
    return _unshuffle(
        _convert_pair(words, 0, zeros, early_scales, weight, DTYPE),
        _convert_pair(words, 1, zeros, early_scales, weight, DTYPE),
        _convert_pair(words, 2, zeros, late_scales, weight, DTYPE),
        _convert_pair(words, 3, zeros, late_scales, weight, DTYPE),
    ).to(DTYPE, bitcast=True)


@triton.jit
def _convert_pair(words, NIBBLE: tl.constexpr, zeros, scales, weight, DTYPE: tl.constexpr):
    """Converts one nibble in each half of the words. Returns the floats' bits: [rows, words, 2]."""
    if zeros is not None:
        # With these bits, a float's value is a power of two plus the integer in its lowest bits.
        OFFSET: tl.constexpr = 0x43004300 if tl.bfloat16 == DTYPE else 0x64006400
        pairs = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000f000f, $2, 0xea;",  # ($1 & mask) | $2, in one instruction.
            "=r,r,r", [words >> (4 * NIBBLE), OFFSET], tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
        pairs = _subtract_pairs(pairs, zeros.to(tl.int32) * 0x10001 + OFFSET, DTYPE)
    else:
        # The product holds two copies of each code: one has its sign at bit 15, and the other its
        # exponent and mantissa at bits 8 to 6.
        SHIFT: tl.constexpr = NIBBLE % 2 * 4
        codes = (words >> (NIBBLE // 2 * 8)) & (0x000F000F << SHIFT)
        pairs = (codes * (0x1040 >> SHIFT)) & ~0x7E3F7E3F
    if weight.GROUP_SIZE:
        pairs = multiply_pairs(pairs, _scale_bits(scales, weight, DTYPE), DTYPE)
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), is_pure=True, pack=1
    )
    return tl.join(low, high)


@triton.jit
def _unshuffle(pair_0, pair_1, pair_2, pair_3):
    """Puts each word's four pairs, given as [rows, words, 2], in the order of their columns."""
    NUM_ROWS: tl.constexpr = pair_0.shape[0]
    NUM_WORDS: tl.constexpr = pair_0.shape[1]
    joined = tl.join(tl.join(pair_0, pair_1), tl.join(pair_2, pair_3))
    # By row, run, thread, half of the pair, low bit of the pair's number, and high bit.
    joined = joined.reshape(NUM_ROWS, NUM_WORDS // 4, 4, 2, 2, 2)
    return joined.permute(0, 1, 5, 4, 2, 3).reshape(NUM_ROWS, NUM_WORDS * 8)


@triton.jit
def _scale_bits(scales, weight, DTYPE: tl.constexpr):
    """Returns stored scales as `_convert_pairs` multiplies by them: twice in a register."""
    if weight.CODE_TYPE == "mxfp4":
        bits = (scales.to(tl.int32) + _FP4_SCALE_EXPONENT) << 7
    elif weight.CODE_TYPE == "nvfp4":
        bits = (_from_e4m3(scales) * 2.0**_FP4_SCALE_EXPONENT).to(tl.uint32, bitcast=True) >> 16
    else:
        bits = scales.to(DTYPE).to(tl.uint16, bitcast=True)
    return bits.to(tl.int32) * 0x10001


@triton.jit
def _subtract_pairs(a, b, DTYPE: tl.constexpr):
    INSTRUCTION: tl.constexpr = (  # Ampere's only arithmetic in bfloat16 is the fused multiply-add.
        "{ .reg .b32 m; mov.b32 m, 0xbf80bf80; fma.rn.bf16x2 $0, $2, m, $1; }"
        if tl.bfloat16 == DTYPE
        else "sub.f16x2 $0, $1, $2;"
    )
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r,r", [a, b], tl.int32, is_pure=True, pack=1)


@triton.jit
def multiply_pairs(a, b, DTYPE: tl.constexpr):
    INSTRUCTION: tl.constexpr = (
        "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
        if tl.bfloat16 == DTYPE
        else "mul.f16x2 $0, $1, $2;"
    )
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r,r", [a, b], tl.int32, is_pure=True, pack=1)
