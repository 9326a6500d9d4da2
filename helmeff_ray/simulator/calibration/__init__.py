"""Fit the simulator to the stages that were measured on a server."""
