"""Chooses the device and the dtypes."""

import os
import warnings
from pathlib import Path

import torch

from appliance.config.engine import EngineConfig
from appliance.config.errors import StartError, first_line
from appliance.config.model import DecoderSpec

DRIVER_FILE = Path("/dev/nvidiactl")


def wants_gpu(device: str) -> bool:
    """Whether `--device` means a GPU. A GPU that CUDA cannot use must not pass for none."""
    if device != "auto":
        return device == "cuda"
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_driver = DRIVER_FILE.exists() and torch.version.cuda is not None
    return torch.cuda.is_available() or (has_driver and not is_hidden)


def start_cuda(gpu_id: int) -> None:
    """Raises the cause if that GPU cannot be used."""
    try:
        with warnings.catch_warnings(action="ignore"):  # They repeat the error.
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        cause = first_line(error).split(". ")[0]
        raise StartError(
            f"CUDA cannot start ({cause}): see `appliance doctor`, or pass --device cpu"
        ) from None
    count = torch.cuda.device_count()
    if gpu_id >= count:
        raise StartError(
            f"GPU {gpu_id} was asked for, but torch sees only {count}: check --tp-size, --dp-size, "
            "--base-gpu-id and CUDA_VISIBLE_DEVICES, and in Compose, GPUS"
        )


def choose_device(config: EngineConfig) -> torch.device:
    """Chooses the rank's device, makes it the process's, and sets torch's threads for it."""
    if not wants_gpu(config.device):
        if config.rendezvous.num_local_ranks > 1:
            torch.set_num_threads(
                max(torch.get_num_threads() // config.rendezvous.num_local_ranks, 1)
            )
        return torch.device("cpu")
    start_cuda(config.gpu_id)
    torch.cuda.set_device(config.gpu_id)
    torch.set_num_threads(1)  # The host's tensors are tiny, and idle workers spin.
    return torch.device("cuda", config.gpu_id)


def is_before_ampere(device: torch.device) -> bool:
    """Whether the device is a GPU that lacks bfloat16, and the instructions of our kernels."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def choose_dtype(config: EngineConfig, device: torch.device) -> torch.dtype:
    """The dtype of the weights and the activations."""
    name = config.dtype
    if name == "auto" and device.type == "cpu":
        name = "float32"  # Most CPUs emulate 16-bit GEMMs, slowly.
    elif name == "auto":
        name = "float16" if config.model.checkpoint_dtype == "float16" else "bfloat16"
    # Float16 is not chosen in its place, since some models overflow it and then write nonsense.
    if name == "bfloat16" and is_before_ampere(device):
        raise StartError(
            f"{torch.cuda.get_device_name(device)} is older than Ampere, and so has no bfloat16 "
            "and none of the fast kernels: use a newer GPU, or pass --dtype float16, which is slow "
            "there and overflows with some models, such as Gemma"
        )
    return {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[name]


def choose_kv_dtype(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The KV cache's dtype, given the model's. Refuses FP8 before Ada."""
    is_fp8 = config.kv_dtype != "auto"
    if is_fp8 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise StartError("FP8 needs a GPU of compute capability 8.9 or more: drop --kv-cache-dtype")
    dtypes = {"auto": dtype, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
    return dtypes[config.kv_dtype]


def decoder_specs(config: EngineConfig) -> list[DecoderSpec]:
    """The decoders that the device must run: the model, unless it is an encoder, and its draft."""
    specs = [config.model.decoder] if config.model.decoder else []
    if config.speculation and config.speculation.model:
        specs.append(config.speculation.model.spec)
    return specs


def has_own_memory(device: torch.device) -> bool:
    """Whether the device's memory is not the host's, as a CPU's and an integrated GPU's are."""
    return device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated
