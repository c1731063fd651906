"""The kernels for quantized weights: W8A8, and weight-only in 8 and 4 bits."""
