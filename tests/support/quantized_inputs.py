"""References for W8A8, in which a GEMM's input is rounded to 8 bits."""

import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

FP8 = torch.float8_e4m3fn


class RecordedInputs(TorchFunctionMode):
    """Keeps the input of each of a model's GEMMs in `rows`, by width, after any `rounding`."""

    def __init__(self, rounding=lambda x, weight: x):
        super().__init__()
        self.rows = {}
        self._rounding = rounding

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear:
            x = self._rounding(*args[:2])
            self.rows.setdefault(x.shape[-1], []).append(x.flatten(0, -2))
            args = x, *args[1:]
        return function(*args, **kwargs or {})


def input_rounding(packed, plain, group_size=0, bound=torch.inf):
    """Returns a `rounding` for the model in `plain`, by the codes and input scales in `packed`."""
    stored = load_file(packed / "model.safetensors")
    # A matrix is known by its first row, since `transformers` stacks the experts.
    names = {
        tuple(weight[0].tolist()): name.removesuffix(".weight")
        for name, weight in load_file(plain / "model.safetensors").items()
        if name in stored and stored[name].itemsize == 1
    }
    static_scales = {}
    for name, scale in stored.items():
        if name.endswith(".input_scale"):
            static_scales.setdefault(_gemm_of(name), []).append(float(scale))

    def rounding(x, weight):
        name = names.get(tuple(weight[0].tolist()))
        if not name:
            return x
        dtype = stored[f"{name}.weight"].dtype
        scale = max(static_scales.get(_gemm_of(name), [0]))
        groups = x.clamp(-bound, bound).split(group_size or x.shape[-1], dim=-1)
        return torch.cat([_round(group, dtype, scale) for group in groups], dim=-1)

    return rounding


def _gemm_of(name):
    return re.sub(r"\.([qkv]|gate|up)_proj", ".first", name).removesuffix(".input_scale")


def _round(x, dtype, static_scale):
    low, high = (-448, 448) if dtype == FP8 else (-128, 127)
    scale = static_scale or x.abs().amax(-1, keepdim=True) / high
    scaled = (x / scale).clamp(low, high)
    return (scaled.to(FP8).float() if dtype == FP8 else scaled.round()) * scale
