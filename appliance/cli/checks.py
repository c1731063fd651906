"""The checks of `appliance doctor`.

Each returns what it found, or raises a `StartError` that names the fix.
"""

import os
import shutil
import subprocess
import sysconfig
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from appliance.config.errors import StartError, first_line
from appliance.config.model import Activation
from appliance.config.process_configs import engine_config
from appliance.config.settings import Settings
from appliance.engine.device import DRIVER_FILE, is_before_ampere, start_cuda, wants_gpu
from appliance.engine.memory_plan import plan_memory
from appliance.frontend.startup.model import read_model
from appliance.launch import host
from appliance.models.files.model_info import choose_model
from appliance.models.loader import find_shards
from appliance.runner.memory import GIB

_NOT_NEEDED = "not needed on the CPU"


def driver(settings: Settings) -> str:
    """Checks that an NVIDIA driver answers, and can run this build of torch."""
    if not wants_gpu(settings.device):
        return _NOT_NEEDED
    try:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        raise StartError(
            "no NVIDIA driver answers: install one; in Docker, pass --gpus all"
        ) from None
    if torch.version.cuda and not torch.cuda.is_available():
        raise StartError(f"driver {found} cannot run CUDA {torch.version.cuda}: upgrade it")
    return f"version {found}"


def gpu(settings: Settings) -> str:
    """Checks that CUDA starts on the first GPU to be used."""
    if settings.device != "cpu" and DRIVER_FILE.exists() and not torch.version.cuda:
        raise StartError(f"torch {torch.__version__} has no CUDA: install a CUDA build")
    if not wants_gpu(settings.device):
        return "none is used; the model will run on the CPU"
    start_cuda(settings.base_gpu_id)
    properties = torch.cuda.get_device_properties(settings.base_gpu_id)
    return f"{properties.name}, {properties.total_memory / GIB:.0f} GiB"


def kernels(settings: Settings) -> str:
    """Checks the packages and compilers that the CUDA kernels need, and runs one kernel."""
    if not wants_gpu(settings.device) or settings.dtype == "float32":
        return "the reference kernels"
    device = torch.device("cuda", settings.base_gpu_id)
    is_usable = settings.base_gpu_id < torch.cuda.device_count() and torch.cuda.is_available()
    if is_usable and is_before_ampere(device):
        return "the reference kernels, which are slow: the fast ones need Ampere or later"
    try:
        found = f"Triton {version('triton')}, FlashInfer {version('flashinfer-python')}"
    except PackageNotFoundError as error:
        raise StartError(f'{error.name} is missing: pip install ".[cuda]"') from None
    has_compiler = shutil.which(os.environ.get("CC", "gcc"))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if not (has_compiler and has_headers):
        raise StartError(
            "Triton needs a C compiler and Python's headers: install gcc and python3-dev"
        )
    cuda_home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    if not (shutil.which("nvcc") or Path(cuda_home, "bin/nvcc").exists()):
        raise StartError(
            "FlashInfer compiles with nvcc: install the CUDA toolkit, or set CUDA_HOME"
        )
    if is_usable:
        from appliance.kernels import cuda

        ones = torch.ones(1, 256, dtype=torch.bfloat16, device=device)
        try:
            with torch.cuda.device(device):
                cuda.act_and_mul(ones, Activation()).cpu()
        except Exception as error:  # Compilers fail in many ways.
            raise StartError(
                f"a Triton kernel failed ({first_line(error)}): reinstall it"
            ) from None
    return found


def shared_memory() -> str:
    """Checks that there is enough shared memory."""
    root = host.shared_memory_root()
    host.check_shared_memory(root)
    return f"{shutil.disk_usage(root).free >> 20:,} MiB free in {root}"


def disk(settings: Settings) -> str:
    """Checks that the data folder is writable, and has a GiB free."""
    folder = next(path for path in (settings.data_dir, *settings.data_dir.parents) if path.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise StartError(f"cannot write to {folder}: fix its permissions, or set --data-dir")
    free = shutil.disk_usage(folder).free
    if free < GIB:
        raise StartError(f"{folder} has {free >> 20} MiB free: free a GiB, or set --data-dir")
    return f"{free / GIB:,.0f} GiB free for {settings.data_dir}"


def model(settings: Settings) -> str:
    """Checks that the model is supported and fits in memory. No weights are downloaded."""
    name = choose_model(settings)
    info, _ = read_model(name, settings.model_copy(update={"load_format": "dummy"}))
    if Path(name).expanduser().is_dir() and settings.load_format != "dummy":
        missing = [shard for shard in find_shards(Path(info.folder)) if not shard.exists()]
        if missing:
            raise StartError(f"{missing[0]} is missing: fetch it again")
    sizes = plan_memory(engine_config(settings, info))
    return f"{name} ({info.architectures[0]}): {sizes}"
