"""LoRA adapters in host memory and on the device."""
