"""KV offloading: pages of the prefix cache in host memory and on disk."""
