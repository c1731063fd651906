"""Alerts for tenants that near or reach a budget."""
