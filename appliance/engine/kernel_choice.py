"""Chooses the set of kernels."""

import logging
from importlib.util import find_spec

import torch

from appliance.config.engine import EngineConfig
from appliance.config.errors import StartError
from appliance.config.layout import layer_modules
from appliance.config.model import AttentionSpec, DecoderSpec
from appliance.engine.device import is_before_ampere
from appliance.kernels import reference
from appliance.kernels.interface import Kernels
from appliance.weight_sync.staging import Stash

log = logging.getLogger(__name__)


def choose_kernels(config: EngineConfig, dtype: torch.dtype, device: torch.device) -> Kernels:
    on_gpu = device.type == "cuda"
    models = config.model, config.speculation and config.speculation.model
    is_decoder = not config.model.is_encoder
    specs = [m.spec for m in models if m and isinstance(m.spec, DecoderSpec)]
    suits = dtype != torch.float32 and all(
        _suits_cuda(attention) for spec in specs for attention in spec.attention_groups
    )
    suits = suits and not is_before_ampere(device)
    if config.is_deterministic:
        _check_deterministic(config, on_gpu and suits and is_decoder)
    if on_gpu and is_decoder and not suits:
        log.warning(
            "The fast kernels need Ampere or later, a 16-bit dtype and heads of 16 to 256 "
            "dimensions: using the reference kernels, which are much slower"
        )
    return _cuda(config.is_deterministic) if on_gpu and is_decoder and suits else reference


def shares_prefixes(config: EngineConfig, kernels: Kernels, on_gpu: bool) -> bool:
    """Whether attention reads a shared prefix once."""
    is_apart = (
        config.is_deterministic
        or _has_mla(config.model.decoder)
        or config.parallel.attn_dp_size > 1
    )
    return on_gpu and kernels is not reference and not is_apart


def choose_stash(kernels: Kernels, on_gpu: bool) -> Stash | None:
    if kernels is reference or not on_gpu:
        return None
    from appliance.kernels.cuda.staging import stage_weights

    return stage_weights


def _check_deterministic(config: EngineConfig, has_fast_kernels: bool) -> None:
    spec = config.model.decoder
    layers = [layer_modules(spec, index) for index in range(spec.num_layers)] if spec else []
    widths = [module.input_size for modules in layers for module in modules.values()]
    obstacles = {
        "latent attention": _has_mla(spec),
        "quantized weights": spec and spec.quantization,
        "a model that transformers runs": config.model.uses_transformers_backend,
        "widths that are no multiples of 8": any(width % 8 for width in widths),
        "another GPU than Hopper": has_fast_kernels and torch.cuda.get_device_capability()[0] != 9,
        "mean pooling": (pooling := config.model.pooling) and pooling.mode.startswith("mean"),
        "--tp-size": config.parallel.tp_size > 1,
        "the CPU, float32 or an encoder": not has_fast_kernels,
    }
    for unavailable_reason in filter(obstacles.get, obstacles):
        raise StartError(
            f"--enable-deterministic-inference does not work with {unavailable_reason}"
        )


def _cuda(is_deterministic: bool) -> Kernels:
    if not (find_spec("triton") and find_spec("flashinfer")):
        raise StartError(
            'the GPU needs Triton and FlashInfer: install the extra, as in pip install ".[cuda]", '
            "or pass --device cpu"
        )
    from appliance.kernels import cuda
    from appliance.kernels.cuda.batch_invariant import batch_invariant_kernels

    return batch_invariant_kernels() if is_deterministic else cuda


def _has_mla(spec: DecoderSpec | None) -> bool:
    return bool(spec and any(attention.mla for attention in spec.attention_groups))


def _suits_cuda(attention: AttentionSpec) -> bool:
    if not attention.mla:
        return 16 <= attention.head_dim <= 256
    rotary = attention.head_dim - attention.value_dim
    return 16 <= attention.value_dim <= 512 and rotary in (16, 32, 64)
