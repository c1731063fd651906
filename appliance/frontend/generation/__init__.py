"""Requests between their admission and their settlement."""
