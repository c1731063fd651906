"""Compiles FlashInfer's prefill attention for Hopper ahead of time. It needs no GPU."""

import os
import shutil

os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"  # Read when it is imported.

import torch
from flashinfer.jit import gen_batch_prefill_module

for head_dim in 64, 128:
    module = gen_batch_prefill_module(
        backend="fa3",
        dtype_q=torch.bfloat16,
        dtype_kv=torch.bfloat16,
        dtype_o=torch.bfloat16,
        dtype_idx=torch.int32,
        head_dim_qk=head_dim,
        head_dim_vo=head_dim,
        pos_encoding_mode=0,
        use_sliding_window=False,
        use_logits_soft_cap=False,
        use_fp16_qk_reduction=False,
    )
    module.build(verbose=False)
    module.aot_path.parent.mkdir(parents=True, exist_ok=True)
    print(shutil.copy(module.jit_library_path, module.aot_path))
