"""Dollars and energy, of one request or of a workload."""
