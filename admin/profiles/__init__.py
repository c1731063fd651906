"""Profiling sessions."""
