"""Runtimes that were not measured, from a physical model of the stack."""
