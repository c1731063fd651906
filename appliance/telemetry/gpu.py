"""The GPU's memory, power and temperature, through NVML, which takes no GPU memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pynvml

from appliance.telemetry.metrics import Reading


class GpuReader:
    """A reader of one GPU's sensors. NVML needs no CUDA context, and starts on first use."""

    def __init__(self) -> None:
        self._handle: Any = None

    def read(self, uuid: str) -> Iterator[Reading]:
        """Yields each reading that this GPU and its driver offer."""
        try:
            if self._handle is None:
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError:
            return
        handle = self._handle
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            yield Reading("memory_used_bytes", "GPU memory in use, by any process.", memory.used)
            yield Reading("memory_total_bytes", "Total GPU memory.", memory.total)
        with contextlib.suppress(pynvml.NVMLError):
            milliwatts = pynvml.nvmlDeviceGetPowerUsage(handle)
            yield Reading("power_watts", "GPU power draw.", milliwatts / 1000)
        with contextlib.suppress(pynvml.NVMLError):
            celsius = pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)
            yield Reading("temperature_celsius", "GPU temperature.", celsius)
