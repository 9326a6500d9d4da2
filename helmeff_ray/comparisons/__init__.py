"""Runs against each other, and accuracy against efficiency."""
