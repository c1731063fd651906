"""The kernels of recurrent layers: the convolution, the scan and the gated norm."""
