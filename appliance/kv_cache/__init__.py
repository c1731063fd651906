"""The KV cache: which page holds which tokens, and how pages leave the device and come back."""
