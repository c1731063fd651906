"""Chooses between the CUDA kernels and the reference kernels."""

import logging
from importlib.util import find_spec

import torch

from appliance.config.engine import EngineConfig
from appliance.config.errors import StartError
from appliance.config.layout import layer_modules
from appliance.config.model import AttentionSpec, DecoderSpec, EncoderSpec
from appliance.engine.device import decoder_specs, is_before_ampere
from appliance.kernels import reference
from appliance.kernels.interface import Kernels
from appliance.weight_sync.staging import StagingKernel

log = logging.getLogger(__name__)
_HOPPER = 9


def choose_kernels(config: EngineConfig, dtype: torch.dtype, device: torch.device) -> Kernels:
    """The CUDA kernels on a GPU and for a model that they support, and otherwise the reference."""
    wants_cuda = device.type == "cuda"
    attentions = [each for spec in decoder_specs(config) for each in spec.attention_groups]
    in_encoder = config.model.spec.attentions if isinstance(config.model.spec, EncoderSpec) else ()
    uses_cuda = (
        wants_cuda
        and dtype != torch.float32
        and all(_is_supported(attention) for attention in attentions)
        and all(attention.head_dim <= 256 for attention in in_encoder)
        and _has_supported_scan(config.model.decoder)
        and not is_before_ampere(device)
    )
    if config.is_deterministic:
        _check_deterministic(config, uses_cuda=uses_cuda)
    if uses_cuda:
        return _cuda_kernels(is_deterministic=config.is_deterministic)
    if wants_cuda:
        log.warning(
            "The fast kernels need Ampere or later, a 16-bit dtype and heads of 16 to 512 "
            "dimensions: using the reference kernels, which are much slower"
        )
    return reference


def choose_staging_kernel(kernels: Kernels) -> StagingKernel | None:
    """The kernel that stages a weight update in one launch, if these kernels have one."""
    if kernels is reference:
        return None
    from appliance.kernels.cuda.staging import stage_weights

    return stage_weights


def has_mla(spec: DecoderSpec | None) -> bool:
    return spec is not None and any(attention.mla for attention in spec.attention_groups)


def _check_deterministic(config: EngineConfig, *, uses_cuda: bool) -> None:
    spec = config.model.decoder
    pooling = config.model.pooling
    layers = [layer_modules(spec, index) for index in range(spec.num_layers)] if spec else []
    widths = [module.input_size for modules in layers for module in modules.values()]
    unsupported = {
        "latent attention": has_mla(spec),
        "recurrent layers": spec and spec.recurrent,
        "quantized weights": spec and spec.quantization and spec.quantization.modules,
        "the Transformers backend": config.model.uses_transformers_backend,
        "widths that are no multiples of 8": any(width % 8 for width in widths),
        "another GPU than Hopper": uses_cuda and torch.cuda.get_device_capability()[0] != _HOPPER,
        "mean pooling": pooling and pooling.mode.startswith("mean"),
        "--tp-size": config.parallel.tp_size > 1,
        "the CPU, float32 or an encoder": not (uses_cuda and spec),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise StartError(f"--enable-deterministic-inference does not work with {feature}")


def _cuda_kernels(*, is_deterministic: bool) -> Kernels:
    if not (find_spec("triton") and find_spec("flashinfer")):
        raise StartError(
            'the GPU needs Triton and FlashInfer: install the extra, as in pip install ".[cuda]", '
            "or pass --device cpu"
        )
    from appliance.kernels import cuda
    from appliance.kernels.cuda.batch_invariant import batch_invariant_kernels

    return batch_invariant_kernels() if is_deterministic else cuda


def _has_supported_scan(spec: DecoderSpec | None) -> bool:
    scan = spec.recurrent.scan if spec and spec.recurrent else None
    return not scan or scan.key_dim <= 256


def _is_supported(attention: AttentionSpec) -> bool:
    if attention.indexer and max(attention.indexer.head_dim, attention.head_dim) > 256:
        return False
    if not attention.mla:
        return 16 <= attention.head_dim <= 512
    rotary_dim = attention.head_dim - attention.value_dim
    return 16 <= attention.value_dim <= 512 and rotary_dim in (16, 32, 64)
