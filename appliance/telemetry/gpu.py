"""The GPU's own readings, through NVML. It needs no CUDA context, and so no GPU memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pynvml


class GpuReader:
    def __init__(self) -> None:
        self._card: Any = None

    def read(self, uuid: str) -> Iterator[tuple[str, str, float]]:
        """(name, meaning, value) of each reading that this card and driver offer."""
        try:
            if self._card is None:
                pynvml.nvmlInit()
                self._card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError:
            return
        card = self._card
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(card)
            yield "memory_used_bytes", "In use, by any process.", memory.used
            yield "memory_total_bytes", "Installed.", memory.total
        with contextlib.suppress(pynvml.NVMLError):
            yield "power_watts", "Power drawn.", pynvml.nvmlDeviceGetPowerUsage(card) / 1000
        with contextlib.suppress(pynvml.NVMLError):
            celsius = pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU)
            yield "temperature_celsius", "Of the chip.", celsius
