"""Batches: files of requests, answered with spare capacity."""
