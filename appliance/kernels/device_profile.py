"""The sizes and break-even points of a GPU, by which kernels, graphs and step sizes are chosen."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceProfile:
    """The numbers of one model of GPU that the engine's speed depends on.

    Tile shapes stay beside their kernels. Of the H100's values, a "tuned" one was set while the
    kernels were timed on that card, and an "estimated" one has no measurement on record.
    """

    # The hardware.

    num_sms: int
    """Streaming multiprocessors, from the data sheet. GEMM tiles are sized to give each work."""

    # Linear layers: our GEMV, one of our GEMMs, or cuBLAS.

    gemv_max_rows: int
    """Up to this many rows take the GEMV, which fuses the norm before it. Tuned."""

    gemv_max_in_features: int
    """The GEMV's widest input, since a program holds whole rows of the weight. Estimated."""

    gemv_max_elements_of_two_rows: int
    """With a larger weight, the small GEMM takes two rows, where there is one. Tuned."""

    gemv_max_products: int
    """With few outputs, the GEMV takes more rows, up to so many multiplications. Tuned."""

    small_gemm_max_rows: int
    """Up to this many rows, the small GEMM beats our other one. Tuned."""

    small_gemm_min_out_features: int
    """With fewer outputs, its tiles leave too many SMs idle. Tuned."""

    gemm_max_rows: int
    """Up to this many rows, one tile's worth, our GEMM beats cuBLAS. Tuned."""

    gemm_min_out_features: int
    """Fewer outputs fill the SMs only with split-K, which cuBLAS has and our GEMM lacks. Tuned."""

    gemm_short_in_features: int
    """With no more inputs, an early start gains more than split-K, as in a router. Tuned."""

    gemm_shared_memory_elements: int
    """The 16-bit elements that a GEMM's pipeline stages may hold in shared memory.

    From CUDA's limit for a block, less a margin. The compile tests check that they fit.
    """

    gated_gemm_min_rows: int
    """From this many rows on, our GEMM with its fused activation beats cuBLAS's. Tuned."""

    gated_gemm_min_utilization: float
    """With fewer rows it still does, if its tiles keep this share of the SMs busy. Tuned."""

    dequantize_min_rows: int
    """From this many rows on, a weight-only GEMM is faster on a dequantized copy. Tuned."""

    scaled_mm_min_rows: int
    """From this many rows on, cuBLAS beats our GEMM in FP8. Tuned."""

    # Attention: our kernels or FlashInfer.

    triton_prefill_max_tokens: int
    """Up to this many prefill tokens, our kernels run them with the decodes in one graph. Tuned."""

    prefill_split_min_keys: int
    """After more keys than these, such a prefill may split its KV. Estimated."""

    flashinfer_plan_overlap_layers: int
    """Layers that run on Triton while FlashInfer plans, which takes the host about 1 ms. Tuned."""

    flashinfer_plan_overlap_max_pairs: int
    """With more query-key pairs in a layer, over all heads, the overlap does not pay. Tuned."""

    shared_prefix_min_saved_tokens: int
    """The KV reads that shared prefixes must save, to pay for two more launches a layer. Tuned."""

    # The size of a step.

    launch_bound_flops: float
    """A step with more GEMM work outlasts its kernel launches, and needs no graph. Estimated."""

    memory_bound_rows: int
    """A GEMM of this many rows waits for its weights, and costs little more than one. Estimated."""

    max_draft_rows: int
    """Past this many rows in a step, a draft token costs what it is worth. Estimated."""


H100 = DeviceProfile(
    num_sms=132,
    gemv_max_rows=2,
    gemv_max_in_features=16384,
    gemv_max_elements_of_two_rows=8 << 20,
    gemv_max_products=16 << 20,
    small_gemm_max_rows=32,
    small_gemm_min_out_features=1024,
    gemm_max_rows=128,
    gemm_min_out_features=1024,
    gemm_short_in_features=3072,
    gemm_shared_memory_elements=100 << 10,  # 200 KiB, of the 227 that a block can have.
    gated_gemm_min_rows=896,
    gated_gemm_min_utilization=0.95,
    dequantize_min_rows=384,
    scaled_mm_min_rows=129,
    triton_prefill_max_tokens=512,
    prefill_split_min_keys=2048,
    flashinfer_plan_overlap_layers=2,
    flashinfer_plan_overlap_max_pairs=2 * 10**8,
    shared_prefix_min_saved_tokens=8192,
    launch_bound_flops=12e12,
    memory_bound_rows=128,
    max_draft_rows=256,
)


def device_profile(device: torch.device) -> DeviceProfile:
    """Returns the profile to use on `device`.

    Only the H100 has been measured, so every device gets its numbers. Linear layers call this at
    each launch, so a look-up by the card's name must be cached.
    """
    return H100
