"""Servers under load: what a stage shows, the simulator, and capacity. Pure."""
