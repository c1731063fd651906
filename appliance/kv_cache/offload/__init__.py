"""KV beyond the device: host memory, disk, and the other worker."""
