"""The device's operations, behind one interface.

`reference` implements them in plain torch, and `cuda` in Triton and FlashInfer.
"""
