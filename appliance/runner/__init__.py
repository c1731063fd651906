"""Runs the scheduler's plans on the device."""
