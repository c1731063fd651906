"""Speculative decoding on the device."""
