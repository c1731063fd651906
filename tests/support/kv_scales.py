"""Checkpoints whose keys and values are far beyond E4M3's range, and a cache that rounds them."""

import warnings

import torch
from transformers import DynamicCache

from appliance.kernels.interface import FP8
from tests.support.families import edit_tensors

_GAIN = 1024  # A power of two, so that the model's outputs stay exactly as they were.
_GAINS = {
    "q_proj.weight": 1 / _GAIN,
    "q_proj.bias": 1 / _GAIN,
    "k_proj.weight": _GAIN,
    "k_proj.bias": _GAIN,
    "v_proj.weight": _GAIN,
    "v_proj.bias": _GAIN,
    "o_proj.weight": 1 / _GAIN,
}


def enlarge_kv(folder):
    """Multiplies a checkpoint's keys and values, and divides its queries and outputs."""

    def change(tensors):
        for name, tensor in tensors.items():
            tensor.mul_(_GAINS.get(name.partition("self_attn.")[2], 1))

    edit_tensors(folder, change)
    return folder


def random_scales(num_layers, num_heads):
    """Returns [layers, 2, heads, 1, 1], all different, and large enough for `enlarge_kv`."""
    generator = torch.Generator().manual_seed(0)
    return 20 + 40 * torch.rand(num_layers, 2, num_heads, 1, 1, generator=generator)


def add_scales(folder, scales, names=("k_scale", "v_scale")):
    """Stores the scales under these names in each layer. One for a whole tensor has no shape."""
    added = {
        f"model.layers.{layer}.self_attn.{name}": by_head.squeeze().clone()
        for layer, pair in enumerate(scales)
        for name, by_head in zip(names, pair, strict=False)
    }
    edit_tensors(folder, lambda tensors: tensors.update(added))
    return folder


class RoundingCache(DynamicCache):
    """A cache for `transformers` that rounds through scales, and counts what it clips."""

    def __init__(self, scales, dtype=FP8):
        super().__init__()
        self._scales = scales
        self._fp8 = dtype
        self.num_clipped = 0

    def update(self, keys, values, layer, *args, **options):
        key_scales, value_scales = self._scales[layer].to(keys.device)
        rounded = self._round(keys, key_scales), self._round(values, value_scales)
        return super().update(*rounded, layer, *args, **options)

    def _round(self, x, scales):
        x = x / scales
        largest = torch.finfo(self._fp8).max
        # A value that is clipped would have rounded to a larger number, in a wider format.
        self.num_clipped += int(((x / 256).to(self._fp8).float().abs() * 256 > largest).sum())
        return x.clamp(-largest, largest).to(self._fp8).float() * scales


@torch.no_grad()
def rounded_logprobs(reference, tokens, cache):
    """Returns the logprob of each token but the first, with the KV passed through `cache`."""
    ids = torch.tensor([tokens], device=reference.model.device)
    with warnings.catch_warnings(action="ignore"):  # Newer releases rename the argument.
        logits = reference.model(ids, past_key_values=cache).logits[0, :-1]
    return logits.log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].cpu()
