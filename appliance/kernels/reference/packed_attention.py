"""An encoder's attention in plain torch, with a call for each prompt."""

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import AttentionSpec


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, ends: Tensor, spec: AttentionSpec
) -> Tensor:
    lengths = starts.unique_consecutive(return_counts=True)[1].tolist()
    by_prompt = (heads.transpose(0, 1)[None].split_with_sizes(lengths, 2) for heads in (q, k, v))
    outputs = []
    for length, query, key, value in zip(lengths, *by_prompt, strict=True):
        mask = None
        if 0 < spec.window < length:
            mask = torch.ones(length, length, dtype=torch.bool, device=q.device)
            mask = mask.triu_(1 - spec.window).tril_(spec.window - 1)
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            scale=spec.scale,
            enable_gqa=spec.num_kv_heads < spec.num_heads,
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
