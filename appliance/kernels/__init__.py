"""The device's operations, twice: `reference` in torch and `cuda` in Triton and FlashInfer."""
