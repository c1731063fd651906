"""The Transformers backend: runs a decoder of `transformers`, with our kernels in it."""
